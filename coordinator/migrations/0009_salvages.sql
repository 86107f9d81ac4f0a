-- The work of failed runs. Until it has expired, the garbage collector keeps it like a checkpoint.
CREATE TABLE salvages (
    run_id         BIGINT PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    session_id     BIGINT NOT NULL,
    -- The session's head when the run failed.
    parent_turn    BIGINT,
    -- The turn that it was recovered as.
    recovered_turn BIGINT,
    expired        BOOLEAN NOT NULL DEFAULT FALSE,
    expires_at     BIGINT NOT NULL,
    digest         BYTEA NOT NULL,
    manifest       BYTEA NOT NULL,
    -- A cairn.v1.Checkpoint.
    summary        BYTEA NOT NULL
);
CREATE INDEX salvages_kept ON salvages (session_id) WHERE NOT expired;
CREATE INDEX salvages_expiring ON salvages (expires_at) WHERE NOT expired;
