-- The lineage of the base whose objects this lineage may link to.
ALTER TABLE lineages ADD COLUMN base_id BIGINT;
CREATE INDEX lineages_base ON lineages (base_id) WHERE base_id IS NOT NULL;

-- Each run of an agent's set-up script. It is the only run of a session that no owner can see, whose head is the base.
CREATE TABLE builds (
    agent      TEXT NOT NULL,
    number     BIGINT NOT NULL,
    run_id     BIGINT NOT NULL UNIQUE,
    lineage_id BIGINT NOT NULL UNIQUE,
    -- A hash of the image and the settings that it was built with.
    recipe     TEXT NOT NULL,
    -- The revision that it was built at. All three are '' without a repository.
    url        TEXT NOT NULL,
    branch     TEXT NOT NULL,
    commit_id  TEXT NOT NULL,
    -- '' if it is of the agent's own branch. Otherwise the branch or the commit whose sessions alone may use it.
    scope      TEXT NOT NULL,
    -- A hash of the set-up files in its checkout.
    files      TEXT NOT NULL DEFAULT '',
    cause      TEXT NOT NULL,
    -- While this is true its lineage is not collected, and new sessions may link to it.
    is_kept    BOOLEAN NOT NULL DEFAULT TRUE,
    used_at    BIGINT NOT NULL,
    PRIMARY KEY (agent, number)
);
