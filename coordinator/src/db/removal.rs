//! Removes a session in small transactions, so that one with a long history holds up no other work.
//!
//! The first transaction gives the session to an owner that no token can have. From then on nobody sees it, its name is
//! free and its lease is void. Its rows are then deleted by whoever asked, or after a crash by any replica.

use cairn_shared::limits::MIB;

use super::{Action, Database, Signal, Tx, each, sql};
use crate::db::{DbError, failpoint};
use crate::model::{Name, RunId, SessionId};

/// A condition for queries of `runs`, which leaves out the runs of removed sessions.
pub(super) const IS_NOT_REMOVED: &str = "(SELECT owner FROM sessions WHERE id = runs.session_id) <> '-removed'";
const REMOVED: &str = "-removed";
/// One transaction deletes at most about this many rows, or this many bytes of events.
const BATCH_ROWS: u64 = 4096;
const BATCH_BYTES: u64 = 8 * MIB as u64;
/// How many runs one transaction deletes. Each has a submission of up to 6 MiB.
const BATCH_RUNS: u64 = 32;

impl Database {
    /// Hides a session and ends its lease, which stops any turn in progress. Returns the session's id, for
    /// [`Self::purge_session`].
    pub async fn remove_session(&self, owner: &Name, name: &Name) -> Result<SessionId, DbError> {
        let mut tx = self.begin().await?;
        let id = tx.lock_session(owner, name).await?;
        tx.announce_removed_runs(id).await?;
        tx.hide_session(id).await?;
        tx.audit(Action::SessionRemove, Some(owner), &name.within("sessions"), "").await?;
        tx.commit().await.map(|()| id)
    }

    /// Finishes the removals that a crash interrupted.
    pub async fn purge_removed_sessions(&self) -> Result<(), DbError> {
        for session in self.read(sql!("SELECT id FROM sessions WHERE owner = $1 LIMIT 1000", REMOVED)).await? {
            self.purge_session(session.get("id")?).await?;
        }
        Ok(())
    }

    /// Deletes the rows of a session that has been removed. Several replicas may do so at once.
    pub async fn purge_session(&self, id: SessionId) -> Result<(), DbError> {
        while self.purge_newest_runs(id).await? {}
        let checkpoints = "DELETE FROM checkpoints WHERE session_id = $1 AND turn IN (
                               SELECT turn FROM checkpoints WHERE session_id = $1 ORDER BY turn LIMIT $2) RETURNING turn";
        while self.write(sql!(checkpoints, id, BATCH_ROWS)).await?.len() as u64 == BATCH_ROWS {}

        let mut tx = self.begin().await?;
        for deleted in tx.run(sql!("DELETE FROM sessions WHERE id = $1 RETURNING lineage_id", id)).await? {
            // Makes the collector look again, and remove the lineage if this was its last session.
            tx.touch_lineage(deleted.get("lineage_id")?).await?;
        }
        tx.commit().await
    }

    /// Deletes one batch of the session's newest runs, with their events. Returns whether more runs may remain.
    async fn purge_newest_runs(&self, session_id: SessionId) -> Result<bool, DbError> {
        let select =
            "SELECT id, last_event, event_bytes FROM runs WHERE session_id = $1 ORDER BY position DESC LIMIT $2";
        let runs = self.read(sql!(select, session_id, BATCH_RUNS)).await?;
        for run in &runs {
            let (events, bytes) = (run.count("last_event")?, run.count("event_bytes")?);
            if events > BATCH_ROWS / BATCH_RUNS || bytes > BATCH_BYTES / BATCH_RUNS {
                self.purge_events(run.get("id")?, events, bytes).await?;
            }
        }
        if !runs.is_empty() {
            let ids = each(&runs, |run| run.get::<RunId>("id"))?;
            for mut delete in [sql!("DELETE FROM run_usage WHERE run_id IN "), sql!("DELETE FROM runs WHERE id IN ")] {
                delete.push_list(&ids);
                self.write(delete).await?;
            }
        }
        Ok(runs.len() as u64 == BATCH_RUNS)
    }

    /// Deletes a run's events in batches, from the last backwards, so that a client still reading them sees no gap.
    async fn purge_events(&self, run_id: RunId, mut events: u64, bytes: u64) -> Result<(), DbError> {
        let step = (BATCH_BYTES.saturating_mul(events) / bytes.max(1)).clamp(1, BATCH_ROWS);
        while events > 0 {
            events = events.saturating_sub(step);
            self.write(sql!("DELETE FROM events WHERE run_id = $1 AND sequence > $2", run_id, events)).await?;
            failpoint::hit("during_purge").await?;
        }
        Ok(())
    }
}

impl Tx {
    pub(super) async fn hide_session(&mut self, id: SessionId) -> Result<(), DbError> {
        let hide = "UPDATE sessions SET owner = $2, name = $3, epoch = epoch + 1, due_at = NULL WHERE id = $1
                    RETURNING lineage_id";
        let Some(hidden) = self.run(sql!(hide, id, REMOVED, id.to_string())).await?.pop() else { return Ok(()) };
        self.run(sql!("UPDATE checkpoints SET expired = TRUE WHERE session_id = $1 AND NOT expired", id)).await?;
        self.touch_lineage(hidden.get("lineage_id")?).await?;
        self.run(sql!("UPDATE salvages SET expired = TRUE WHERE session_id = $1 AND NOT expired", id)).await?;
        self.retire_sandbox_of(id).await?;
        self.signal(Signal::Fenced(id));
        if !self.run(sql!("DELETE FROM shares WHERE session_id = $1 RETURNING guest", id)).await?.is_empty() {
            self.signal(Signal::Grants);
        }
        Ok(())
    }
}
