-- Reloads that a replica has been asked for. An answer is to the number that it had read before it began.
ALTER TABLE replicas ADD COLUMN reloads_asked BIGINT NOT NULL DEFAULT 0;
ALTER TABLE replicas ADD COLUMN reloads_done BIGINT NOT NULL DEFAULT 0;
-- A model::Reload as JSON.
ALTER TABLE replicas ADD COLUMN last_reload TEXT;
