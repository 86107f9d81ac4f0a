-- For each commit that lands during a collection: the objects that it links to and did not store itself.
CREATE TABLE reuses (
    lineage_id BIGINT NOT NULL REFERENCES lineages ON DELETE CASCADE,
    -- The lineage's version after the commit.
    version    BIGINT NOT NULL,
    -- 32 bytes for each object.
    digests    BYTEA NOT NULL,
    PRIMARY KEY (lineage_id, version)
);
CREATE INDEX lineages_changed ON lineages (id) WHERE version > collected_version;
