//! The runs that schedules publish once they have ended.
//!
//! A replica leases one by moving its `due_at` ahead. If it dies, another publishes the run again, which is harmless.

use std::time::Duration;

use super::runs::COLUMNS;
use super::{Database, Tx, sql, stored};
use crate::db::DbError;
use crate::model::{FiringNumber, FiringPublication, Name, Publishing, Run, RunId, ScheduleId};

pub struct DuePublication {
    pub run_id: RunId,
    /// The run and its owner, unless its session has been removed.
    pub run: Option<(Name, Run)>,
    pub publishing: Publishing,
    /// This one included.
    pub attempts: u64,
}

impl Database {
    pub async fn lease_publication(&self) -> Result<Option<DuePublication>, DbError> {
        let lease = "
            UPDATE firing_publications SET due_at = {now} + $1, attempts = attempts + 1 WHERE run_id = (
                SELECT run_id FROM firing_publications p WHERE due_at IS NOT NULL AND due_at <= {now} AND NOT EXISTS (
                    SELECT 1 FROM runs JOIN sessions s ON s.id = session_id
                    WHERE runs.id = p.run_id AND state IN ('queued', 'running') AND s.owner = runs.owner)
                ORDER BY due_at LIMIT 1 {skip_locked})
            RETURNING run_id, branch, pull_request, attempts";
        let Some(row) = self.write(sql!(lease, self.lease)).await?.pop() else { return Ok(None) };
        let run_id: RunId = row.get("run_id")?;
        let found = self.read(sql!(format!("SELECT {COLUMNS}, owner FROM runs WHERE id = $1"), run_id)).await?.pop();
        Ok(Some(DuePublication {
            run_id,
            run: found.map(|row| Ok::<_, DbError>((row.name("owner")?, stored::run(&row)?))).transpose()?,
            publishing: Publishing { branch: row.get("branch")?, pull_request: row.get("pull_request")? },
            attempts: row.count("attempts")?,
        }))
    }

    /// Keeps other replicas away for this long, to renew a lease or to wait before another attempt.
    pub async fn postpone_publication(&self, run_id: RunId, wait: Duration) -> Result<(), DbError> {
        let update = "UPDATE firing_publications SET due_at = {now} + $2 WHERE run_id = $1 AND due_at IS NOT NULL";
        self.write(sql!(update, run_id, wait)).await.map(drop)
    }

    pub async fn finish_publication(&self, run_id: RunId, outcome: &FiringPublication) -> Result<(), DbError> {
        let update = "UPDATE firing_publications SET due_at = NULL, outcome = $2 WHERE run_id = $1";
        self.write(sql!(update, run_id, stored::encode_publication(outcome))).await.map(drop)
    }
}

impl Tx {
    pub(super) async fn publish_when_ended(
        &mut self,
        (schedule_id, number): (ScheduleId, FiringNumber),
        run_id: RunId,
        publishing: &Publishing,
    ) -> Result<(), DbError> {
        let insert = "INSERT INTO firing_publications (schedule_id, number, run_id, branch, pull_request, due_at)
                      VALUES ($1, $2, $3, $4, $5, {now})";
        self.run(sql!(insert, schedule_id, number, run_id, &*publishing.branch, publishing.pull_request))
            .await
            .map(drop)
    }
}
