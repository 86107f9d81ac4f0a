CREATE TABLE audit (
    created_at BIGINT NOT NULL,
    -- Rises within one replica, which keeps records of the same millisecond in order.
    id         BIGINT NOT NULL,
    -- These three are '' where there is none.
    author     TEXT NOT NULL,
    token      TEXT NOT NULL,
    owner      TEXT NOT NULL,
    action     TEXT NOT NULL,
    subject    TEXT NOT NULL,
    detail     TEXT NOT NULL,
    PRIMARY KEY (created_at, id)
);

CREATE TABLE webhooks (
    id          BIGINT PRIMARY KEY,
    owner       TEXT NOT NULL,
    name        TEXT NOT NULL,
    url         TEXT NOT NULL,
    secret      BYTEA NOT NULL,
    -- Types of event, separated by spaces. Empty for all.
    events      TEXT NOT NULL,
    all_owners  BOOLEAN NOT NULL,
    is_disabled BOOLEAN NOT NULL DEFAULT FALSE,
    created_at  BIGINT NOT NULL,
    UNIQUE (owner, name)
);
CREATE INDEX webhooks_for_all ON webhooks (id) WHERE all_owners;

-- It has no foreign key, which would fail an event's transaction if the webhook were removed at that moment.
CREATE TABLE deliveries (
    name       TEXT PRIMARY KEY,
    webhook_id BIGINT NOT NULL,
    event      TEXT NOT NULL,
    body       TEXT NOT NULL,
    attempts   BIGINT NOT NULL DEFAULT 0,
    -- When a replica may next try it. NULL once it is delivered or has failed.
    due_at     BIGINT,
    is_done    BOOLEAN NOT NULL DEFAULT FALSE,
    outcome    TEXT NOT NULL DEFAULT '',
    created_at BIGINT NOT NULL
);
CREATE INDEX deliveries_webhook ON deliveries (webhook_id, created_at, name);
CREATE INDEX deliveries_due ON deliveries (webhook_id, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX deliveries_age ON deliveries (created_at);
