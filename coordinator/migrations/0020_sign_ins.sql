-- Secrets that stand for a token: a browser's, or a code that works once.
CREATE TABLE sign_ins (
    digest       BYTEA PRIMARY KEY,
    token_digest BYTEA NOT NULL,
    is_code      BOOLEAN NOT NULL,
    expires_at   BIGINT NOT NULL
);
CREATE INDEX sign_ins_token ON sign_ins (token_digest, is_code, expires_at);
