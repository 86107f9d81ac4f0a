-- What each replica's release can do, as names separated by spaces. Empty for a release that announces nothing.
ALTER TABLE replicas ADD COLUMN capabilities TEXT NOT NULL DEFAULT '';
