-- The firings whose runs are to be published.
CREATE TABLE firing_publications (
    schedule_id  BIGINT NOT NULL,
    number       BIGINT NOT NULL,
    run_id       BIGINT NOT NULL UNIQUE,
    branch       TEXT NOT NULL,
    pull_request BOOLEAN NOT NULL,
    -- When a replica may next try, if the run has ended. NULL once it is done.
    due_at       BIGINT,
    attempts     BIGINT NOT NULL DEFAULT 0,
    -- A cairn.v1.Publication.
    outcome      BYTEA,
    PRIMARY KEY (schedule_id, number),
    FOREIGN KEY (schedule_id, number) REFERENCES firings ON DELETE CASCADE
);
CREATE INDEX firing_publications_due ON firing_publications (due_at) WHERE due_at IS NOT NULL;
