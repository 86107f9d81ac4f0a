//! Schedules and their firings.
//!
//! A firing, its run and the schedule's next time are written in one transaction under the schedule's lock, which is
//! why an occurrence fires exactly once.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use cairn_shared::Failure;

use super::stored::schedule;
use super::{Action, Database, NewRun, Signal, Tx, each, new_id, sql, stored};
use crate::config::Limits;
use crate::db::{DbError, DbErrorKind};
use crate::model::{
    Firing, FiringNumber, FiringOutcome, FiringPublication, Name, Run, RunFailure, RunStatus, Schedule,
    ScheduleDefinition, ScheduleId,
};
use crate::support::error::ErrorKind;
use crate::support::time;
use crate::support::time::Millis;

const FIRINGS_KEPT: i64 = 1000;
pub(super) const COLUMNS: &str = "id, owner, name, next_at, body, {now} AS now";

/// The schedule that is due next. It leaves out the definition, so that an unreadable one does not fail the query.
pub struct Due {
    pub id: ScheduleId,
    pub owner: Name,
    pub name: Name,
    /// The time until it is due, or zero if it is due now.
    pub wait: Duration,
}

/// A schedule that nobody else can change or fire until this is used or dropped.
pub struct LockedSchedule {
    pub schedule: Schedule,
    tx: Tx,
}

impl Database {
    pub async fn create_schedule(
        &self,
        owner: &Name,
        name: &Name,
        definition: ScheduleDefinition,
        next_at: Option<Millis>,
    ) -> Result<Schedule, DbError> {
        let (id, created_at) = (new_id(), SystemTime::now());
        let new =
            Schedule { id, owner: owner.clone(), name: name.clone(), definition, created_at, next_at, read_at: 0 };
        let mut tx = self.begin().await?;
        let insert = format!(
            "INSERT INTO schedules (id, owner, name, next_at, body) VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT DO NOTHING RETURNING {COLUMNS}"
        );
        let rows = tx.run(sql!(insert, id, owner, name, next_at, stored::encode_schedule(&new))).await?;
        let exists = || DbErrorKind::ScheduleExists.because(format!("schedule {name} already exists; edit it instead"));
        let created = schedule(rows.first().ok_or_else(exists)?)?;
        tx.audit(Action::ScheduleCreate, Some(owner), &name.within("schedules"), "").await?;
        tx.signal(Signal::Schedules);
        tx.commit().await?;
        Ok(created)
    }

    pub async fn schedule(&self, owner: &Name, name: &Name) -> Result<Schedule, DbError> {
        let select = format!("SELECT {COLUMNS} FROM schedules WHERE owner = $1 AND name = $2");
        schedule(self.read(sql!(select, owner, name)).await?.first().ok_or_else(|| not_found(name))?)
    }

    /// A page of the owner's schedules, by name: at most `limit`, and only as many as fit in about `bytes`.
    pub async fn schedules(
        &self,
        owner: &Name,
        after: &str,
        limit: usize,
        bytes: usize,
    ) -> Result<Vec<Schedule>, DbError> {
        let select = format!(
            "SELECT {COLUMNS} FROM schedules WHERE owner = $1 AND name > $2 AND name <= (
                 SELECT MAX(name) FROM (
                     SELECT name, SUM(LENGTH(body)) OVER (ORDER BY name) - LENGTH(body) AS earlier
                     FROM schedules WHERE owner = $1 AND name > $2 ORDER BY name LIMIT $3
                 ) AS page WHERE earlier < $4)
             ORDER BY name"
        );
        each(&self.read(sql!(select, owner, after, limit, bytes)).await?, schedule)
    }

    pub async fn delete_schedule(&self, owner: &Name, name: &Name) -> Result<(), DbError> {
        let delete = "DELETE FROM schedules WHERE owner = $1 AND name = $2 RETURNING id";
        let mut tx = self.begin().await?;
        tx.run(sql!(delete, owner, name)).await?.first().ok_or_else(|| not_found(name))?;
        tx.audit(Action::ScheduleRemove, Some(owner), &name.within("schedules"), "").await?;
        tx.commit().await
    }

    /// The schedule with the earliest next time, leaving out those in `skipped`.
    pub async fn next_schedule(&self, skipped: &HashSet<ScheduleId>) -> Result<Option<Due>, DbError> {
        let select = "SELECT id, owner, name, next_at - {now} AS wait FROM schedules WHERE next_at IS NOT NULL
                      ORDER BY next_at LIMIT $1";
        let due = each(&self.read(sql!(select, skipped.len() + 1)).await?, |row| {
            let wait = time::duration(row.get("wait")?);
            Ok(Due { id: row.get("id")?, owner: row.name("owner")?, name: row.name("name")?, wait })
        })?;
        Ok(due.into_iter().find(|due| !skipped.contains(&due.id)))
    }

    pub async fn lock_schedule(&self, owner: &Name, name: &Name) -> Result<LockedSchedule, DbError> {
        let mut tx = self.begin().await?;
        let select = format!("SELECT {COLUMNS} FROM schedules WHERE owner = $1 AND name = $2 {{lock}}");
        let schedule = schedule(tx.run(sql!(select, owner, name)).await?.first().ok_or_else(|| not_found(name))?)?;
        Ok(LockedSchedule { schedule, tx })
    }

    /// A page of a schedule's firings, newest first, each with its number.
    pub async fn firings(
        &self,
        schedule_id: ScheduleId,
        before: FiringNumber,
        limit: usize,
    ) -> Result<Vec<(FiringNumber, Firing)>, DbError> {
        let select = "SELECT number, body, (SELECT state FROM runs WHERE id = f.run_id) AS state, p.run_id AS published_run, outcome
                      FROM firings f LEFT JOIN firing_publications p USING (schedule_id, number)
                      WHERE schedule_id = $1 AND number < $2 ORDER BY number DESC LIMIT $3";
        each(&self.read(sql!(select, schedule_id, before, limit)).await?, |row| {
            let status = row.get::<Option<String>>("state")?.as_deref().and_then(stored::run_status);
            Ok((row.get("number")?, stored::firing(row, status)?))
        })
    }
}

impl LockedSchedule {
    /// Stores `self.schedule` after a person's edit of these fields.
    pub async fn save_edit(mut self, fields: &[&str]) -> Result<Schedule, DbError> {
        self.audit(Action::ScheduleUpdate, &fields.join(", ")).await?;
        self.save().await
    }

    async fn audit(&mut self, action: Action, detail: &str) -> Result<(), DbError> {
        self.tx.audit(action, Some(&self.schedule.owner), &self.schedule.name.within("schedules"), detail).await
    }

    /// Stores `self.schedule` as it now is.
    async fn save(mut self) -> Result<Schedule, DbError> {
        let Schedule { id, next_at, .. } = self.schedule;
        let update = "UPDATE schedules SET next_at = $2, body = $3 WHERE id = $1";
        self.tx.run(sql!(update, id, next_at, stored::encode_schedule(&self.schedule))).await?;
        self.tx.signal(Signal::Schedules);
        self.tx.commit().await?;
        Ok(self.schedule)
    }

    /// Queues `run`, records the firing and saves the schedule. If there is no run, or it cannot be queued, the firing
    /// is recorded as skipped, with the reason.
    pub async fn fire(
        mut self,
        due_at: Millis,
        was_triggered: bool,
        run: Result<NewRun, RunFailure>,
        limits: &Limits,
    ) -> Result<Firing, DbError> {
        let id = self.schedule.id;
        self.tx.run(sql!("SAVEPOINT firing")).await?;
        let (outcome, run_id) = match self.start(run, limits).await {
            Ok(Ok(run)) => (FiringOutcome::Started { run: run.name, status: Some(RunStatus::Queued) }, Some(run.id)),
            Ok(Err(failure)) => (FiringOutcome::Skipped(failure), None),
            Err(error) if matches!(error.kind, DbErrorKind::Unavailable | DbErrorKind::Internal) => return Err(error),
            Err(error) => {
                self.tx.run(sql!("ROLLBACK TO SAVEPOINT firing")).await?;
                (FiringOutcome::Skipped(Failure::from(error).into()), None)
            }
        };
        let mut firing = Firing { due_at: time::at(due_at), was_triggered, outcome, publication: None };
        let count = "UPDATE schedules SET last_firing = last_firing + 1, last_run_id = COALESCE($2, last_run_id)
                     WHERE id = $1 RETURNING last_firing";
        let number: i64 = super::one(self.tx.run(sql!(count, id, run_id)).await?)?.get("last_firing")?;
        let insert = "INSERT INTO firings (schedule_id, number, run_id, body) VALUES ($1, $2, $3, $4)";
        self.tx.run(sql!(insert, id, number, run_id, stored::encode_firing(&firing))).await?;
        if let (Some(run_id), Some(publishing)) = (run_id, &self.schedule.definition.publish) {
            self.tx.publish_when_ended((id, FiringNumber(number)), run_id, publishing).await?;
            firing.publication = Some(FiringPublication::default());
        }
        if was_triggered {
            self.audit(Action::ScheduleTrigger, "").await?;
        }
        self.tx
            .run(sql!("DELETE FROM firings WHERE schedule_id = $1 AND number <= $2", id, number - FIRINGS_KEPT))
            .await?;
        self.save().await?;
        Ok(firing)
    }

    /// Queues `run`, unless the schedule's last run is unfinished. The inner error is `run`'s own, passed through.
    async fn start(
        &mut self,
        run: Result<NewRun, RunFailure>,
        limits: &Limits,
    ) -> Result<Result<Run, RunFailure>, DbError> {
        let unfinished = "SELECT name FROM runs WHERE id = (SELECT last_run_id FROM schedules WHERE id = $1)
                          AND state IN ('queued', 'running')";
        if let Some(last) = self.tx.run(sql!(unfinished, self.schedule.id)).await?.first() {
            let last = last.name("name")?;
            return Err(DbErrorKind::PreviousRunUnfinished
                .because(format!("its last run, {last}, has not finished; wait for it, or cancel it")));
        }
        match run {
            Ok(run) => self
                .tx
                .submit(&run, limits)
                .await?
                .map(Ok)
                .ok_or_else(|| DbError::internal("a random run id was taken")),
            Err(failure) => Ok(Err(failure)),
        }
    }
}

fn not_found(name: &Name) -> DbError {
    DbErrorKind::ScheduleNotFound.because(format!("there is no schedule {name}"))
}
