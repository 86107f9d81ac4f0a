-- One schema for SQLite and Postgres. Times are milliseconds since 1970 by the database's clock, and ids are random.

CREATE TABLE deployment (
    singleton    BIGINT PRIMARY KEY CHECK (singleton = 1),
    id           TEXT NOT NULL,
    -- Whether the store has been marked with this id.
    store_marked BOOLEAN NOT NULL
);

CREATE TABLE replicas (
    id         BIGINT PRIMARY KEY,
    -- The Docker daemon that it reaches, or ''.
    place      TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);

CREATE TABLE tokens (
    name        TEXT PRIMARY KEY,
    digest      BYTEA NOT NULL UNIQUE,
    owner       TEXT NOT NULL,
    role        TEXT NOT NULL,
    description TEXT NOT NULL,
    created_at  BIGINT NOT NULL,
    revoked_at  BIGINT
);

CREATE TABLE lineages (
    id                BIGINT PRIMARY KEY,
    -- Rises whenever its set of kept checkpoints changes.
    version           BIGINT NOT NULL DEFAULT 1,
    collected_version BIGINT NOT NULL DEFAULT 0,
    -- Rises whenever one of its objects is found damaged.
    damage            BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE sessions (
    id            BIGINT PRIMARY KEY,
    owner         TEXT NOT NULL,
    name          TEXT NOT NULL,
    agent         TEXT NOT NULL,
    lineage_id    BIGINT NOT NULL REFERENCES lineages,
    head          BIGINT,
    last_turn     BIGINT NOT NULL DEFAULT 0,
    last_position BIGINT NOT NULL DEFAULT 0,
    generation    BIGINT NOT NULL DEFAULT 0,
    epoch         BIGINT NOT NULL DEFAULT 0,
    -- When a replica may next take its lease: at once, after a backoff, or when the lease runs out. NULL if idle.
    due_at        BIGINT,
    -- The lineage's damage count when this session last committed.
    damage_seen   BIGINT NOT NULL DEFAULT 0,
    created_at    BIGINT NOT NULL,
    updated_at    BIGINT NOT NULL,
    UNIQUE (owner, name)
);
CREATE INDEX sessions_due ON sessions (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX sessions_lineage ON sessions (lineage_id);

CREATE TABLE runs (
    id             BIGINT PRIMARY KEY,
    owner          TEXT NOT NULL,
    name           TEXT NOT NULL,
    session_id     BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    position       BIGINT NOT NULL,
    -- queued, running, completed, failed or cancelled.
    state          TEXT NOT NULL,
    attempts       BIGINT NOT NULL DEFAULT 0,
    -- Set once the harness may have the prompt. From then on the run is reattached, never repeated.
    deadline_at    BIGINT,
    -- The cairn.format.v1.RepositoryPin that it works on, set with the deadline.
    repository     BYTEA,
    -- How many events of the supervisor's journal are stored.
    journal_offset BIGINT NOT NULL DEFAULT 0,
    last_event     BIGINT NOT NULL DEFAULT 0,
    event_bytes    BIGINT NOT NULL DEFAULT 0,
    created_at     BIGINT NOT NULL,
    started_at     BIGINT,
    -- A cairn.v1.Run.
    summary        BYTEA NOT NULL,
    UNIQUE (owner, name),
    UNIQUE (session_id, position)
);
CREATE INDEX runs_unfinished ON runs (session_id, position) WHERE state IN ('queued', 'running');

-- The large part of a run, which never changes.
CREATE TABLE submissions (
    run_id BIGINT PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    digest BYTEA NOT NULL,
    -- The agent's settings as JSON.
    agent  TEXT NOT NULL,
    -- A cairn.v1.Submission.
    body   BYTEA NOT NULL
);

CREATE TABLE events (
    run_id   BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE,
    sequence BIGINT NOT NULL,
    -- A cairn.v1.Event.
    body     BYTEA NOT NULL,
    PRIMARY KEY (run_id, sequence)
);

CREATE TABLE checkpoints (
    session_id  BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    turn        BIGINT NOT NULL,
    parent_turn BIGINT,
    expired     BOOLEAN NOT NULL DEFAULT FALSE,
    digest      BYTEA NOT NULL,
    -- A copy of the manifest, so that a warm turn need not read the store.
    manifest    BYTEA NOT NULL,
    -- A cairn.v1.Checkpoint.
    summary     BYTEA NOT NULL,
    PRIMARY KEY (session_id, turn)
);
CREATE INDEX checkpoints_kept ON checkpoints (session_id, turn) WHERE NOT expired;

-- A row is written before its sandbox is created, and outlives its session until the sandbox is destroyed.
CREATE TABLE sandboxes (
    id                 TEXT PRIMARY KEY,
    -- spare, active, warm or retired. Retired is final.
    state              TEXT NOT NULL,
    -- NULL once retired, so that a session has at most one.
    session_id         BIGINT UNIQUE,
    -- The session that it served, once retired.
    retired_from       BIGINT,
    generation         BIGINT NOT NULL DEFAULT 0,
    agent              TEXT NOT NULL,
    -- A provider::Address as JSON.
    address            TEXT NOT NULL,
    place              TEXT NOT NULL,
    fingerprint        TEXT NOT NULL,
    -- The replica that last had a pipe to it.
    replica_id         BIGINT NOT NULL,
    nonce              BYTEA NOT NULL,
    client_certificate BYTEA NOT NULL,
    client_key         BYTEA NOT NULL,
    server_certificate BYTEA,
    memory_bytes       BIGINT NOT NULL DEFAULT 0,
    -- When a warm or spare one is retired.
    expires_at         BIGINT,
    -- When its provider ends it, if it does.
    ends_at            BIGINT,
    changed_at         BIGINT NOT NULL
);

-- While a lineage has a pin, the collector leaves its objects alone. A pin lapses with its replica.
CREATE TABLE pins (
    id         BIGINT PRIMARY KEY,
    lineage_id BIGINT NOT NULL REFERENCES lineages ON DELETE CASCADE,
    replica_id BIGINT NOT NULL,
    collector  BOOLEAN NOT NULL,
    created_at BIGINT NOT NULL
);
CREATE INDEX pins_lineage ON pins (lineage_id);
CREATE UNIQUE INDEX pins_one_collector ON pins (lineage_id) WHERE collector;

-- A row is written before its pack is stored, and removed after the pack is deleted.
CREATE TABLE packs (
    id         BIGINT PRIMARY KEY,
    lineage_id BIGINT NOT NULL,
    name       TEXT NOT NULL UNIQUE,
    size       BIGINT NOT NULL,
    -- Set until a commit makes the pack held.
    pin_id     BIGINT,
    dropped_at BIGINT
);
CREATE INDEX packs_lineage ON packs (lineage_id);
CREATE INDEX packs_uploading ON packs (pin_id) WHERE pin_id IS NOT NULL;
CREATE INDEX packs_dropped ON packs (dropped_at) WHERE dropped_at IS NOT NULL;

CREATE TABLE objects (
    digest     BYTEA NOT NULL,
    lineage_id BIGINT NOT NULL,
    pack_id    BIGINT NOT NULL,
    -- Where its record lies in the pack.
    start      BIGINT NOT NULL,
    size       BIGINT NOT NULL,
    -- What a link to it must say.
    facts      BYTEA NOT NULL,
    damaged    BOOLEAN NOT NULL DEFAULT FALSE,
    PRIMARY KEY (digest, lineage_id, pack_id)
);
CREATE INDEX objects_pack ON objects (pack_id);

CREATE TABLE schedules (
    id          BIGINT PRIMARY KEY,
    owner       TEXT NOT NULL,
    name        TEXT NOT NULL,
    -- NULL unless it is armed.
    next_at     BIGINT,
    last_firing BIGINT NOT NULL DEFAULT 0,
    last_run_id BIGINT,
    -- A cairn.v1.Schedule.
    body        BYTEA NOT NULL,
    UNIQUE (owner, name)
);
CREATE INDEX schedules_due ON schedules (next_at) WHERE next_at IS NOT NULL;

CREATE TABLE firings (
    schedule_id BIGINT NOT NULL REFERENCES schedules ON DELETE CASCADE,
    number      BIGINT NOT NULL,
    run_id      BIGINT,
    -- A cairn.v1.Firing.
    body        BYTEA NOT NULL,
    PRIMARY KEY (schedule_id, number)
);
