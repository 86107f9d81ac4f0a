CREATE INDEX sessions_due_by_owner ON sessions (owner, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE session_titles (
    session_id BIGINT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    title      TEXT NOT NULL
);

CREATE TABLE shares (
    session_id BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    guest      TEXT NOT NULL,
    can_write  BOOLEAN NOT NULL,
    -- For a fork that the guest made: the session that its owner shared, whose share this one follows.
    source_id  BIGINT,
    PRIMARY KEY (session_id, guest)
);
CREATE INDEX shares_guest ON shares (guest, session_id);

-- When a lease was last acquired for each owner. Its lock also keeps replicas from exceeding the owner's limit together.
CREATE TABLE served_owners (
    owner     TEXT PRIMARY KEY,
    served_at BIGINT NOT NULL
);

CREATE TABLE token_expiries (
    token      TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL
);
