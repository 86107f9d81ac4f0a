//! Fires schedules. Every replica tries, and the schedule's row lock picks one.

mod publishing;
mod spelling;
mod timetable;

use std::collections::HashMap;
use std::time::Duration;

use cairn_shared::{Failure, Reason};
pub use publishing::publish_ended_runs;
pub use timetable::Timetable;
use tokio::time::Instant;

use crate::db::{Due, LockedSchedule, NewRun, Signal};
use crate::engine::{Coordinator, submission};
use crate::model::{Firing, Name, RunFailure, Schedule, ScheduleDefinition, ScheduleId};
use crate::support::time::Millis;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a schedule that failed to fire is passed over, so that it does not block those that are due after it.
const RETRY_DELAY: Duration = Duration::from_secs(30);

/// The background loop that fires each schedule when it is due. It never returns.
pub async fn fire_when_due(coordinator: &Coordinator) {
    let (mut changed, mut task) = (coordinator.db.subscribe(Signal::Schedules), coordinator.metrics.task("schedules"));
    let mut failed_at = HashMap::<ScheduleId, Instant>::new();
    loop {
        failed_at.retain(|_, time| time.elapsed() < RETRY_DELAY);
        let next = task.report(coordinator.db.next_schedule(&failed_at.keys().copied().collect()).await).flatten();
        let wait = match next {
            Some(due) if due.wait.is_zero() => match fire(coordinator, &due).await {
                Err(Failure { reason, message }) if reason != Reason::ScheduleNotFound => {
                    let Due { id, owner, name, .. } = due;
                    task.report::<()>(Err(reason.because(format!("cannot fire {owner}'s schedule {name}: {message}"))));
                    if reason == Reason::DatabaseUnavailable {
                        POLL_INTERVAL
                    } else {
                        failed_at.insert(id, Instant::now());
                        Duration::ZERO
                    }
                }
                _ => Duration::ZERO,
            },
            Some(due) => due.wait.min(POLL_INTERVAL),
            None => POLL_INTERVAL,
        };
        changed.wait(wait).await;
    }
}

/// Fires a due schedule and sets its next time, unless another replica has done so first.
async fn fire(coordinator: &Coordinator, due: &Due) -> Result<(), Failure> {
    let (mut locked, run) = lock_with_run(coordinator, coordinator.db.schedule(&due.owner, &due.name).await?).await?;
    let Some(due_at) = locked.schedule.next_at.filter(|due_at| *due_at <= locked.schedule.read_at) else {
        return Ok(());
    };
    // The next time counts from now, not from `due_at`, so that occurrences missed in downtime fire only once.
    locked.schedule.next_at = next_time(&locked.schedule.definition, locked.schedule.read_at)?;
    locked.fire(due_at, false, run, &coordinator.config().limits).await?;
    Ok(())
}

/// Fires a schedule now, on request, without changing when it is next due.
pub async fn trigger(coordinator: &Coordinator, owner: &Name, name: &Name) -> Result<Firing, Failure> {
    let (locked, run) = lock_with_run(coordinator, coordinator.db.schedule(owner, name).await?).await?;
    let due_at = locked.schedule.read_at;
    Ok(locked.fire(due_at, true, run, &coordinator.config().limits).await?)
}

/// When the schedule is next due after `now`, or `None` if it is disabled or has no cron expression.
pub fn next_time(definition: &ScheduleDefinition, now: Millis) -> Result<Option<Millis>, Failure> {
    Ok(Timetable::of(definition)?.after(now).filter(|_| !definition.is_disabled))
}

/// Locks a schedule, and returns with it the run that it would start or the reason why it cannot. It starts over if the
/// schedule was edited between preparing the run and taking the lock.
async fn lock_with_run(
    coordinator: &Coordinator,
    mut seen: Schedule,
) -> Result<(LockedSchedule, Result<NewRun, RunFailure>), Failure> {
    loop {
        // This comes before the lock because it needs a database connection. Callers that wait for the lock each hold
        // one, so the pool could be empty and the two would deadlock.
        let submission = seen.definition.submission(&seen.name);
        let run = match submission::resolve_to_run_now(coordinator, &seen.owner, submission).await {
            // These say nothing about the schedule, so the firing is tried again and not recorded as skipped.
            Err(failure) if matches!(failure.reason, Reason::DatabaseUnavailable | Reason::Internal) => {
                return Err(failure);
            }
            run => run.map_err(RunFailure::from),
        };
        let locked = coordinator.db.lock_schedule(&seen.owner, &seen.name).await?;
        if locked.schedule.definition == seen.definition {
            return Ok((locked, run));
        }
        seen = locked.schedule;
    }
}
