//! Fires schedules. Every replica tries, and the schedule's row lock picks one.

mod timetable;

use std::time::Duration;

use cairn_shared::Failure;
use cairn_shared::proto::v1::{Firing, Schedule, Submission};
pub use timetable::Timetable;

use crate::coordinator::Coordinator;
use crate::db::{LockedSchedule, NewRun, Signal, StoredSchedule};
use crate::name::Name;
use crate::submission;
use crate::time::{self, Millis};

const POLL: Duration = Duration::from_secs(1);

/// Runs for ever.
pub async fn fire_when_due(coordinator: &Coordinator) {
    let mut changed = coordinator.db.subscribe(Signal::Schedules);
    loop {
        let wait =
            fire_next(coordinator).await.inspect_err(|failure| tracing::debug!(%failure, "cannot fire schedules"));
        changed.wait(wait.unwrap_or(POLL).min(POLL)).await;
    }
}

/// Fires the schedule that is due first, if it is due. Returns how long there is nothing to do.
async fn fire_next(coordinator: &Coordinator) -> Result<Duration, Failure> {
    let Some(seen) = coordinator.db.next_schedule().await? else { return Ok(POLL) };
    let Some(due) = seen.next_at.filter(|due| *due <= seen.now) else {
        return Ok(time::duration(seen.next_at.unwrap_or(seen.now) - seen.now));
    };
    let (mut locked, run) = lock_with_run(coordinator, seen).await?;
    if locked.schedule.next_at == Some(due) {
        // From now and not from when it was due, so that any amount of downtime is caught up once.
        locked.schedule.next_at = next_time(&locked.schedule.definition, locked.schedule.now).unwrap_or(None);
        let firing = Firing { due_time: Some(time::timestamp(due)), ..Firing::default() };
        locked.fire(firing, run, &coordinator.config.limits).await?;
    }
    Ok(Duration::ZERO)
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
