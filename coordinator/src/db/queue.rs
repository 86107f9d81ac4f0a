//! Each session's queue of runs, and the limits on how many may wait.

use std::time::Duration;

use super::runs::COLUMNS;
use super::{Database, NewRun, Tx, new_id, one, sql, stored};
use crate::config::Limits;
use crate::db::{DbError, DbErrorKind};
use crate::model::{Name, QueuePosition, Run, SessionId};
use crate::support::error::ErrorKind;
use crate::support::time;

/// The first condition is that of the index `runs_unfinished`, which SQLite uses only if a query repeats it.
const IS_QUEUED: &str = "state IN ('queued', 'running') AND state = 'queued'";

/// A new run's position in its session's queue.
pub(super) struct QueueEntry {
    pub session_id: SessionId,
    pub position: QueuePosition,
    /// The session's agent before this run was submitted.
    pub previous_agent: String,
}

impl Database {
    /// How many runs are queued, and how long the oldest has waited.
    pub async fn queue_depth(&self) -> Result<(u64, Duration), DbError> {
        let select = format!(
            "SELECT COUNT(*) AS depth, COALESCE({{now}} - MIN(created_at), 0) AS age FROM runs WHERE {IS_QUEUED}"
        );
        let row = one(self.read(sql!(select)).await?)?;
        Ok((row.count("depth")?, time::duration(row.get("age")?)))
    }
}

impl Tx {
    /// Locks the session, creating it if need be, takes the next position in its queue, and gives it the run's agent.
    pub(super) async fn enter_queue(&mut self, new: &NewRun) -> Result<QueueEntry, DbError> {
        let update = "UPDATE sessions SET last_position = last_position + 1, updated_at = {now},
                      due_at = COALESCE(due_at, {now}) WHERE owner = $1 AND name = $2 RETURNING id, last_position, agent";
        let row = loop {
            if let Some(row) = self.run(sql!(update, &new.owner, &new.session)).await?.pop() {
                break row;
            }
            let lineage = self.create_lineage().await?;
            let insert = "INSERT INTO sessions (id, owner, name, agent, lineage_id, created_at, updated_at)
                          VALUES ($1, $2, $3, $4, $5, {now}, {now}) ON CONFLICT DO NOTHING";
            self.run(sql!(insert, new_id::<SessionId>(), &new.owner, &new.session, &new.agent_name, lineage)).await?;
        };
        let entry = QueueEntry {
            session_id: row.get("id")?,
            position: row.get("last_position")?,
            previous_agent: row.get("agent")?,
        };
        if entry.previous_agent != new.agent_name.as_str() {
            self.set_agent(entry.session_id, new.agent_name.as_str()).await?;
        }
        Ok(entry)
    }

    /// Gives the session the agent that it would have if `withdrawn` had never been submitted.
    pub(super) async fn withdraw_agent_of(&mut self, withdrawn: &Run) -> Result<(), DbError> {
        // Find the newest other run that was not cancelled. Runs end in order, so if any is unfinished, the newest is
        // among those. Trying them first avoids scanning past many cancelled runs.
        for counts in ["state IN ('queued', 'running')", "state <> 'cancelled'"] {
            let select = format!(
                "SELECT {COLUMNS} FROM runs WHERE session_id = $1 AND id <> $2 AND {counts} ORDER BY position DESC LIMIT 1"
            );
            if let Some(newest) = self.run(sql!(select, withdrawn.session_id, withdrawn.id)).await?.first() {
                return self.set_agent(withdrawn.session_id, stored::run(newest)?.agent.as_str()).await;
            }
        }
        // No such run exists, so go back to the agent that the session had before its first run.
        let original = "UPDATE sessions SET agent = COALESCE((
                            SELECT previous_agent FROM submissions WHERE run_id = (
                                SELECT id FROM runs WHERE session_id = $1 AND position = 1)), agent) WHERE id = $1";
        self.run(sql!(original, withdrawn.session_id)).await.map(drop)
    }

    async fn set_agent(&mut self, session_id: SessionId, agent: &str) -> Result<(), DbError> {
        self.run(sql!("UPDATE sessions SET agent = $2 WHERE id = $1", session_id, agent)).await.map(drop)
    }

    /// Fails if the run that was just inserted at `entry` is one too many.
    pub(super) async fn require_queue_space(
        &mut self,
        owner: &Name,
        entry: &QueueEntry,
        limits: &Limits,
    ) -> Result<(), DbError> {
        let full = |key: &str, limit: u32| {
            Err(DbErrorKind::QueueFull
                .because(format!("{key} is {limit} and that many runs are waiting; try again later")))
        };
        if self.is_session_over_limit(entry, limits.queued_per_session.into()).await? {
            return full("limits.queued_per_session", limits.queued_per_session);
        }
        let local = self.db.local.clone();
        let others = match local.queued.add(0) {
            Some(remembered) => remembered,
            None => {
                let count = format!("SELECT COUNT(*) AS queued FROM runs WHERE {IS_QUEUED}");
                let others = one(self.run(sql!(count)).await?)?.count("queued")?.saturating_sub(1);
                local.queued.remember(others, others)
            }
        };
        if others >= limits.queued.into() && !self.has_few_queued(owner, limits.queued).await? {
            return full("limits.queued", limits.queued);
        }
        local.queued.add(1);
        Ok(())
    }

    /// An owner may have a hundredth of the limit even in a full queue, so that one batch cannot lock the others out.
    async fn has_few_queued(&mut self, owner: &Name, limit: u32) -> Result<bool, DbError> {
        // The expression keeps the planner from the index of all the owner's runs.
        let count = format!("SELECT COUNT(*) AS queued FROM runs WHERE {IS_QUEUED} AND owner || '' = $1");
        Ok(one(self.run(sql!(count, owner)).await?)?.count("queued")? <= limit.div_ceil(100).into())
    }

    /// Whether the session has more than `limit` queued runs. It counts them only if their positions span that many.
    async fn is_session_over_limit(&mut self, entry: &QueueEntry, limit: i64) -> Result<bool, DbError> {
        if entry.position.0 <= limit {
            return Ok(false);
        }
        let waiting = format!("FROM runs WHERE session_id = $1 AND {IS_QUEUED}");
        let select = format!(
            "SELECT CASE WHEN $2 - (SELECT position {waiting} ORDER BY position LIMIT 1) < $3 THEN 0
                         ELSE (SELECT COUNT(*) {waiting}) END AS queued"
        );
        Ok(one(self.run(sql!(select, entry.session_id, entry.position, limit)).await?)?.get::<i64>("queued")? > limit)
    }
}
