CREATE INDEX runs_by_time ON runs (created_at, id);
CREATE INDEX runs_by_owner ON runs (owner, created_at, id);
CREATE INDEX runs_unsuccessful ON runs (state, created_at, id) WHERE state IN ('failed', 'cancelled');
CREATE INDEX runs_running ON runs (owner) WHERE state = 'running';

-- One row for a run's agent, and one for each pair of its metadata.
CREATE TABLE run_labels (
    run_id     BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE,
    -- A hash, since a value may be too long for an index.
    digest     BYTEA NOT NULL,
    -- Copies of the run's, so that an index can give the newest runs with a label.
    owner      TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (run_id, digest)
);
CREATE INDEX run_labels_by_time ON run_labels (digest, created_at, run_id);
CREATE INDEX run_labels_by_owner ON run_labels (digest, owner, created_at, run_id);

-- The names of the one-off jobs that have been finished since a migration.
CREATE TABLE backfills (name TEXT PRIMARY KEY);
