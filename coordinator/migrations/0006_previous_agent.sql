-- The session's agent before this run was submitted.
ALTER TABLE submissions ADD COLUMN previous_agent TEXT;
