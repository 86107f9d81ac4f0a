-- Only for runs that have had more than one lease.
CREATE TABLE takeovers (
    run_id         BIGINT PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    -- The epoch of the last lease that was given up on purpose.
    released_epoch BIGINT NOT NULL DEFAULT 0,
    -- How many replicas died while they had the run, and how many of those while it was on trial.
    crashes        BIGINT NOT NULL DEFAULT 0,
    trial_crashes  BIGINT NOT NULL DEFAULT 0,
    is_on_trial    BOOLEAN NOT NULL DEFAULT FALSE
);
