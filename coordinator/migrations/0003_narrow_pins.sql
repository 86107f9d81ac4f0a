-- A narrow pin does not stop the collector. It keeps only the checkpoint whose manifest it has, if any.
ALTER TABLE pins ADD COLUMN is_narrow BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE pins ADD COLUMN manifest BYTEA;
-- Whether objects of the lineage were dropped while the pin existed.
ALTER TABLE pins ADD COLUMN was_swept BOOLEAN NOT NULL DEFAULT FALSE;
