CREATE INDEX sandboxes_retired ON sandboxes (retired_from) WHERE retired_from IS NOT NULL;
