-- Each commit that a session has pushed, or was about to. Such a commit may be dropped from its branch again.
CREATE TABLE publications (
    session_id     BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    branch         TEXT NOT NULL,
    commit_id      TEXT NOT NULL,
    -- The newest commit in its history that was on the branch without this session having pushed it, or ''.
    foreign_commit TEXT NOT NULL,
    -- The turn that it was made from. NULL for a salvage.
    turn           BIGINT,
    created_at     BIGINT NOT NULL,
    PRIMARY KEY (session_id, branch, commit_id)
);

-- The call that may open a pull request for the session.
CREATE TABLE pull_request_locks (
    session_id BIGINT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    holder     TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);

-- The comments and failed checks that a run's prompt has.
CREATE TABLE review_items (
    session_id BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    item       TEXT NOT NULL,
    run_name   TEXT NOT NULL,
    PRIMARY KEY (session_id, item, run_name)
);
