-- Costs are in billionths of a US dollar, and days are counted from 1970 in UTC. Nothing here has a foreign key, since
-- it outlives the sessions.

-- A model request, from before it is sent until its reply has ended. The amounts are an estimate.
CREATE TABLE open_charges (
    id                 BIGINT PRIMARY KEY,
    replica_id         BIGINT NOT NULL,
    run_id             BIGINT NOT NULL,
    payer              TEXT NOT NULL,
    agent              TEXT NOT NULL,
    -- As OWNER/SESSION.
    session            TEXT NOT NULL,
    model              TEXT NOT NULL,
    requests           BIGINT NOT NULL,
    estimated_requests BIGINT NOT NULL,
    unpriced_requests  BIGINT NOT NULL,
    input_tokens       BIGINT NOT NULL,
    output_tokens      BIGINT NOT NULL,
    cache_read_tokens  BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    cost               BIGINT NOT NULL
);
CREATE INDEX open_charges_run ON open_charges (run_id);

CREATE TABLE run_usage (
    run_id             BIGINT PRIMARY KEY,
    -- The whole replies that its main agent has had.
    steps              BIGINT NOT NULL,
    requests           BIGINT NOT NULL,
    estimated_requests BIGINT NOT NULL,
    unpriced_requests  BIGINT NOT NULL,
    input_tokens       BIGINT NOT NULL,
    output_tokens      BIGINT NOT NULL,
    cache_read_tokens  BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    cost               BIGINT NOT NULL
);

CREATE TABLE session_usage (
    session            TEXT NOT NULL,
    day                BIGINT NOT NULL,
    payer              TEXT NOT NULL,
    requests           BIGINT NOT NULL,
    estimated_requests BIGINT NOT NULL,
    unpriced_requests  BIGINT NOT NULL,
    input_tokens       BIGINT NOT NULL,
    output_tokens      BIGINT NOT NULL,
    cache_read_tokens  BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    cost               BIGINT NOT NULL,
    PRIMARY KEY (session, day, payer)
);
CREATE INDEX session_usage_payer ON session_usage (payer, session, day);

CREATE TABLE daily_usage (
    day                BIGINT NOT NULL,
    payer              TEXT NOT NULL,
    agent              TEXT NOT NULL,
    model              TEXT NOT NULL,
    requests           BIGINT NOT NULL,
    estimated_requests BIGINT NOT NULL,
    unpriced_requests  BIGINT NOT NULL,
    input_tokens       BIGINT NOT NULL,
    output_tokens      BIGINT NOT NULL,
    cache_read_tokens  BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    cost               BIGINT NOT NULL,
    PRIMARY KEY (day, payer, agent, model)
);

-- What caps are compared with. The payer '' is the whole deployment.
CREATE TABLE spending (
    payer TEXT NOT NULL,
    day   BIGINT NOT NULL,
    cost  BIGINT NOT NULL,
    PRIMARY KEY (payer, day)
);

-- The warnings and caps that have been announced, so that each is announced once.
CREATE TABLE spending_alerts (
    payer     TEXT NOT NULL,
    first_day BIGINT NOT NULL,
    cap       BIGINT NOT NULL,
    event     TEXT NOT NULL,
    PRIMARY KEY (payer, first_day, cap, event)
);
