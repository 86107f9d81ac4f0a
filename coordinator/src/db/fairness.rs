//! Decides whose turn is next, so that one owner's batch cannot starve the others.
//!
//! The owner with the fewest running turns goes first, and among equals the one who was served longest ago.

use super::{Database, Tx, each, one, sql};
use crate::db::DbError;
use crate::model::Name;

/// An owner who has a session due.
pub(super) struct Contender {
    pub owner: Name,
    pub running: u64,
}

/// An SQL expression for how many turns an owner has running, without those that wait for an answer.
pub(super) fn count_running(owner: &str) -> String {
    format!(
        "(SELECT COUNT(*) FROM runs busy WHERE busy.owner = {owner} AND busy.state = 'running'
          AND NOT EXISTS (SELECT 1 FROM waits WHERE waits.run_id = busy.id))"
    )
}

impl Database {
    pub(super) async fn contenders(&self) -> Result<Vec<Contender>, DbError> {
        let select = format!(
            "SELECT owner, {} AS running FROM (
                 SELECT owner || '' AS owner, MIN(due_at) AS due_at FROM sessions
                 WHERE due_at IS NOT NULL AND due_at <= (SELECT {{now}}) GROUP BY 1) AS due
             ORDER BY running, COALESCE((SELECT served_at FROM served_owners o WHERE o.owner = due.owner), 0), due_at",
            count_running("due.owner")
        );
        each(&self.read(sql!(select)).await?, |row| {
            Ok(Contender { owner: row.name("owner")?, running: row.count("running")? })
        })
    }
}

impl Tx {
    /// Sends the owner to the back of the line. Until the transaction ends, no other replica starts a turn of theirs.
    pub(super) async fn record_served(&mut self, owner: &Name) -> Result<(), DbError> {
        let upsert = "INSERT INTO served_owners (owner, served_at) VALUES ($1, {now})
                      ON CONFLICT (owner) DO UPDATE SET served_at = excluded.served_at";
        self.run(sql!(upsert, owner)).await.map(drop)
    }

    pub(super) async fn count_running(&mut self, owner: &Name) -> Result<u64, DbError> {
        one(self.run(sql!(format!("SELECT {} AS running", count_running("$1")), owner)).await?)?.count("running")
    }
}
