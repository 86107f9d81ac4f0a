-- A row is written before its layer is created, and removed after the layer is.
CREATE TABLE layers (
    id         TEXT PRIMARY KEY,
    -- filling, ready or retired. Retired is final.
    state      TEXT NOT NULL,
    place      TEXT NOT NULL,
    -- The replica that fills it.
    replica_id BIGINT NOT NULL,
    secret     TEXT NOT NULL,
    -- The checkpoint that it was filled from: where that is, a hash of its files, and their size on disk.
    lineage_id BIGINT NOT NULL,
    session_id BIGINT NOT NULL,
    digest     BYTEA NOT NULL,
    size       BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    used_at    BIGINT NOT NULL
);
CREATE INDEX layers_lineage ON layers (lineage_id);
