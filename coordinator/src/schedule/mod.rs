//! Fires schedules. Every replica tries, and the schedule's row lock picks one.

mod spelling;
mod timetable;

use std::collections::HashMap;
use std::time::Duration;

use cairn_shared::proto::v1::{Firing, Schedule, Submission};
use cairn_shared::{Failure, Reason};
pub use timetable::Timetable;
use tokio::time::Instant;

use crate::coordinator::Coordinator;
use crate::db::{Due, LockedSchedule, NewRun, Signal, StoredSchedule};
use crate::name::Name;
use crate::submission;
use crate::time::{self, Millis};

const POLL: Duration = Duration::from_secs(1);
/// How long a schedule that could not be fired is left alone, so that those behind it have their turn.
const RETRY_AFTER: Duration = Duration::from_secs(30);

/// Runs for ever.
pub async fn fire_when_due(coordinator: &Coordinator) {
    let (mut changed, mut task) = (coordinator.db.subscribe(Signal::Schedules), coordinator.metrics.task("schedules"));
    let mut failed_at = HashMap::<i64, Instant>::new();
    loop {
        failed_at.retain(|_, time| time.elapsed() < RETRY_AFTER);
        let next = task.report(coordinator.db.next_schedule(&failed_at.keys().copied().collect()).await).flatten();
        let wait = match next {
            Some(due) if due.wait.is_zero() => match fire(coordinator, &due).await {
                Err(Failure { reason, message }) if reason != Reason::ScheduleNotFound => {
                    let Due { id, owner, name, .. } = due;
                    task.report::<()>(Err(reason.because(format!("cannot fire {owner}'s schedule {name}: {message}"))));
                    if reason == Reason::DatabaseUnavailable {
                        POLL
                    } else {
                        failed_at.insert(id, Instant::now());
                        Duration::ZERO
                    }
                }
                _ => Duration::ZERO,
            },
            Some(due) => due.wait.min(POLL),
            None => POLL,
        };
        changed.wait(wait).await;
    }
}

/// Does nothing if another replica has fired it first.
async fn fire(coordinator: &Coordinator, due: &Due) -> Result<(), Failure> {
    let (mut locked, run) = lock_with_run(coordinator, coordinator.db.schedule(&due.owner, &due.name).await?).await?;
    let Some(due_at) = locked.schedule.next_at.filter(|due_at| *due_at <= locked.schedule.now) else { return Ok(()) };
    // From now and not from when it was due, so that any amount of downtime is caught up once.
    locked.schedule.next_at = next_time(&locked.schedule.definition, locked.schedule.now)?;
    let firing = Firing { due_time: Some(time::timestamp(due_at)), ..Firing::default() };
    locked.fire(firing, run, &coordinator.config.limits).await.map(drop)
}

pub async fn trigger(coordinator: &Coordinator, owner: &Name, name: &Name) -> Result<Firing, Failure> {
    let (locked, run) = lock_with_run(coordinator, coordinator.db.schedule(owner, name).await?).await?;
    let firing = Firing { due_time: Some(time::timestamp(locked.schedule.now)), triggered: true, ..Firing::default() };
    locked.fire(firing, run, &coordinator.config.limits).await
}

/// `None` if the schedule is disabled or on demand.
pub fn next_time(schedule: &Schedule, now: Millis) -> Result<Option<Millis>, Failure> {
    Ok(Timetable::of(schedule)?.after(now).filter(|_| !schedule.disabled))
}

pub fn submission_of(schedule: &Schedule) -> Submission {
    Submission {
        session: schedule.session.clone(),
        agent: schedule.agent.clone(),
        prompt: schedule.prompt.clone(),
        metadata: [("schedule".to_owned(), schedule.name.clone())].into(),
        ..Submission::default()
    }
}

/// Locks a schedule, with the run that it would start or the reason why it cannot.
async fn lock_with_run(
    coordinator: &Coordinator,
    mut seen: StoredSchedule,
) -> Result<(LockedSchedule, Result<NewRun, Failure>), Failure> {
    loop {
        // Before the lock, because it needs a connection of its own and those that wait for the lock hold theirs.
        let run = submission::resolve(coordinator, &seen.owner, submission_of(&seen.definition)).await;
        let locked = coordinator.db.lock_schedule(&seen.owner, &seen.name).await?;
        if locked.schedule.definition == seen.definition {
            return Ok((locked, run));
        }
        seen = locked.schedule;
    }
}
