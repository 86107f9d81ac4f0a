-- Who is charged for the run. NULL means its session's owner.
ALTER TABLE submissions ADD COLUMN payer TEXT;
