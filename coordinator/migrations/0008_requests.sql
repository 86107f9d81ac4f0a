-- What a turn asks of people.
CREATE TABLE requests (
    name           TEXT PRIMARY KEY,
    run_id         BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE,
    session_id     BIGINT NOT NULL,
    -- The supervisor's number for it. 0 for a host, which the gateway asks about.
    harness_number BIGINT NOT NULL,
    -- A cairn.v1.Request, as it was opened.
    body           BYTEA NOT NULL,
    -- A cairn.v1.Resolution. NULL while it is open.
    resolution     BYTEA,
    -- The client's id for the answer that won.
    answer_id      TEXT NOT NULL DEFAULT '',
    -- Whether its resolution is among the run's events yet.
    is_settled     BOOLEAN NOT NULL DEFAULT FALSE,
    created_at     BIGINT NOT NULL,
    expires_at     BIGINT NOT NULL
);
CREATE INDEX requests_run ON requests (run_id, is_settled);
CREATE INDEX requests_open ON requests (created_at) WHERE resolution IS NULL;

-- What people send to a turn: steers, an interrupt, and the resolutions of its requests.
CREATE TABLE inputs (
    run_id  BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE,
    number  BIGINT NOT NULL,
    -- Keeps a repeated call from adding a second row.
    name    TEXT NOT NULL,
    -- The cairn.v1.Event that will record it.
    body    BYTEA NOT NULL,
    -- NULL until the lease holder has dealt with it. Then `delivered`, or the reason why it was not.
    outcome TEXT,
    PRIMARY KEY (run_id, number),
    UNIQUE (run_id, name)
);
CREATE INDEX inputs_pending ON inputs (run_id, number) WHERE outcome IS NULL;

-- The runs that are waiting for an answer. Their deadlines move by the time that they wait.
CREATE TABLE waits (
    run_id      BIGINT PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    since       BIGINT NOT NULL,
    -- The epoch of a holder that has had the waiting run for a while. Its crash is not counted against the run.
    quiet_epoch BIGINT
);
