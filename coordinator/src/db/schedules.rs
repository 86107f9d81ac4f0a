//! Schedules and their firings.
//!
//! A firing, its run and the schedule's next time are written in one transaction under the schedule's lock, which is
//! why an occurrence fires exactly once.

use std::collections::HashSet;
use std::time::Duration;

use cairn_shared::proto::v1;
use cairn_shared::{Failure, Reason};
use prost::Message;

use super::runs::state_named;
use super::{Database, NewRun, Row, Signal, Tx, each, new_id, sql};
use crate::config::Limits;
use crate::name::Name;
use crate::time::{self, Millis};

const FIRINGS_KEPT: i64 = 1000;
const COLUMNS: &str = "id, owner, name, next_at, body, {now} AS now";

#[derive(Clone, Debug)]
pub struct StoredSchedule {
    pub id: i64,
    pub owner: Name,
    pub name: Name,
    /// When it is next due, if it is armed.
    pub next_at: Option<Millis>,
    /// When it was read.
    pub now: Millis,
    pub definition: v1::Schedule,
}

/// Which schedule is next. It has none of the definition, so it can be read even if that cannot.
pub struct Due {
    pub id: i64,
    pub owner: Name,
    pub name: Name,
    /// Zero if it is due now.
    pub wait: Duration,
}

/// A schedule that nobody else can change or fire until this is used or dropped.
pub struct LockedSchedule {
    pub schedule: StoredSchedule,
    tx: Tx,
}

impl Database {
    pub async fn create_schedule(
        &self,
        owner: &Name,
        name: &Name,
        definition: &v1::Schedule,
        next_at: Option<Millis>,
    ) -> Result<StoredSchedule, Failure> {
        let mut tx = self.begin().await?;
        let insert = format!(
            "INSERT INTO schedules (id, owner, name, next_at, body) VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT DO NOTHING RETURNING {COLUMNS}"
        );
        let rows = tx.run(sql!(insert, new_id(), owner, name, next_at, definition.encode_to_vec())).await?;
        let exists = || Reason::ScheduleExists.because(format!("schedule {name} already exists; edit it instead"));
        let created = schedule(rows.first().ok_or_else(exists)?)?;
        tx.signal(Signal::Schedules);
        tx.commit().await?;
        Ok(created)
    }

    pub async fn schedule(&self, owner: &Name, name: &Name) -> Result<StoredSchedule, Failure> {
        let select = format!("SELECT {COLUMNS} FROM schedules WHERE owner = $1 AND name = $2");
        schedule(self.read(sql!(select, owner, name)).await?.first().ok_or_else(|| not_found(name))?)
    }

    /// By name: at most `limit`, and only as many as fit in about `bytes`.
    pub async fn schedules(
        &self,
        owner: &Name,
        after: &str,
        limit: usize,
        bytes: usize,
    ) -> Result<Vec<StoredSchedule>, Failure> {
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

    pub async fn delete_schedule(&self, owner: &Name, name: &Name) -> Result<(), Failure> {
        let delete = "DELETE FROM schedules WHERE owner = $1 AND name = $2 RETURNING id";
        self.write(sql!(delete, owner, name)).await?.first().map(drop).ok_or_else(|| not_found(name))
    }

    /// The armed schedule that is due first, leaving out those in `skipped`.
    pub async fn next_schedule(&self, skipped: &HashSet<i64>) -> Result<Option<Due>, Failure> {
        let select = "SELECT id, owner, name, next_at - {now} AS wait FROM schedules WHERE next_at IS NOT NULL
                      ORDER BY next_at LIMIT $1";
        let due = each(&self.read(sql!(select, skipped.len() + 1)).await?, |row| {
            let wait = time::duration(row.get("wait")?);
            Ok(Due { id: row.get("id")?, owner: row.name("owner")?, name: row.name("name")?, wait })
        })?;
        Ok(due.into_iter().find(|due| !skipped.contains(&due.id)))
    }

    pub async fn lock_schedule(&self, owner: &Name, name: &Name) -> Result<LockedSchedule, Failure> {
        let mut tx = self.begin().await?;
        let select = format!("SELECT {COLUMNS} FROM schedules WHERE owner = $1 AND name = $2 {{lock}}");
        let schedule = schedule(tx.run(sql!(select, owner, name)).await?.first().ok_or_else(|| not_found(name))?)?;
        Ok(LockedSchedule { schedule, tx })
    }

    /// Newest first, each with its number.
    pub async fn firings(
        &self,
        schedule_id: i64,
        before: i64,
        limit: usize,
    ) -> Result<Vec<(i64, v1::Firing)>, Failure> {
        let select = "SELECT number, body, (SELECT state FROM runs WHERE id = run_id) AS state FROM firings
                      WHERE schedule_id = $1 AND number < $2 ORDER BY number DESC LIMIT $3";
        each(&self.read(sql!(select, schedule_id, before, limit)).await?, |row| {
            let state = state_named(&row.get::<Option<String>>("state")?.unwrap_or_default());
            Ok((row.get("number")?, v1::Firing { run_state: state.into(), ..row.message("body")? }))
        })
    }
}

impl LockedSchedule {
    /// Stores `self.schedule` as it now is.
    pub async fn save(mut self) -> Result<StoredSchedule, Failure> {
        let StoredSchedule { id, next_at, ref definition, .. } = self.schedule;
        let update = "UPDATE schedules SET next_at = $2, body = $3 WHERE id = $1";
        self.tx.run(sql!(update, id, next_at, definition.encode_to_vec())).await?;
        self.tx.signal(Signal::Schedules);
        self.tx.commit().await?;
        Ok(self.schedule)
    }

    /// Records a firing with its run, or with why there is none, and saves.
    pub async fn fire(
        mut self,
        mut firing: v1::Firing,
        run: Result<NewRun, Failure>,
        limits: &Limits,
    ) -> Result<v1::Firing, Failure> {
        let id = self.schedule.id;
        self.tx.run(sql!("SAVEPOINT firing")).await?;
        let run_id = match self.start(run, limits).await {
            Ok(run) => {
                (firing.run, firing.run_state) = (run.summary.name, run.summary.state);
                Some(run.id)
            }
            Err(failure) if matches!(failure.reason, Reason::DatabaseUnavailable | Reason::Internal) => {
                return Err(failure);
            }
            Err(failure) => {
                self.tx.run(sql!("ROLLBACK TO SAVEPOINT firing")).await?;
                firing.skipped = Some(failure.into());
                None
            }
        };
        let count = "UPDATE schedules SET last_firing = last_firing + 1, last_run_id = COALESCE($2, last_run_id)
                     WHERE id = $1 RETURNING last_firing";
        let number: i64 = super::one(self.tx.run(sql!(count, id, run_id)).await?)?.get("last_firing")?;
        let insert = "INSERT INTO firings (schedule_id, number, run_id, body) VALUES ($1, $2, $3, $4)";
        self.tx.run(sql!(insert, id, number, run_id, firing.encode_to_vec())).await?;
        self.tx
            .run(sql!("DELETE FROM firings WHERE schedule_id = $1 AND number <= $2", id, number - FIRINGS_KEPT))
            .await?;
        self.save().await?;
        Ok(firing)
    }

    async fn start(&mut self, run: Result<NewRun, Failure>, limits: &Limits) -> Result<super::StoredRun, Failure> {
        let unfinished = "SELECT name FROM runs WHERE id = (SELECT last_run_id FROM schedules WHERE id = $1)
                          AND state IN ('queued', 'running')";
        if let Some(last) = self.tx.run(sql!(unfinished, self.schedule.id)).await?.first() {
            let last = last.name("name")?;
            return Err(Reason::PreviousRunUnfinished
                .because(format!("its last run has not finished; wait for it, or `cairn cancel {last}`")));
        }
        self.tx.submit(&run?, limits).await?.ok_or_else(|| Failure::internal("a random run id was taken"))
    }
}

fn not_found(name: &Name) -> Failure {
    Reason::ScheduleNotFound.because(format!("there is no schedule {name}; see `cairn schedule list`"))
}

fn schedule(row: &Row) -> Result<StoredSchedule, Failure> {
    Ok(StoredSchedule {
        id: row.get("id")?,
        owner: row.name("owner")?,
        name: row.name("name")?,
        next_at: row.get("next_at")?,
        now: row.get("now")?,
        definition: row.message("body")?,
    })
}
