//! Takes due sessions from the database, one for each free worker slot.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use crate::db::{Applicant, DbErrorKind, Signal};
use crate::engine::{Coordinator, turn};
use crate::model::ProviderKind;

/// The safety net under wake-ups. It also notices leases that have run out and backoffs that are over.
const POLL: Duration = Duration::from_millis(200);

/// Returns when the replica is stopping and all its turns have ended or been handed over.
pub async fn work(coordinator: Arc<Coordinator>) {
    let slots = Arc::new(Semaphore::new(coordinator.config.workers));
    let (mut due, turns) = (coordinator.db.subscribe(Signal::Queue), TaskTracker::new());
    let (lease, mut in_touch_since, mut last_answer) = (coordinator.config.lease.0, Instant::now(), Instant::now());
    let (mut task, mut last_outage) = (coordinator.metrics.task("queue"), None::<Instant>);
    while let Some(Ok(slot)) = coordinator.stopping.run_until_cancelled(slots.clone().acquire_owned()).await {
        let applicant = Applicant {
            here: coordinator.sandboxes.place(ProviderKind::Docker).await,
            everywhere: coordinator.sandboxes.place(ProviderKind::AgentCore).await,
            trusts_heartbeats: in_touch_since.elapsed() > lease && last_answer.elapsed() < lease / 2,
            saw_outage: last_outage.is_some_and(|time| time.elapsed() < 2 * lease),
        };
        let leased = coordinator.db.acquire_lease(&applicant).await;
        let is_down = leased.as_ref().is_err_and(|error| error.kind == DbErrorKind::Unavailable);
        if is_down {
            last_outage = Some(Instant::now());
        }
        if is_down || last_answer.elapsed() > lease / 2 {
            in_touch_since = Instant::now();
        }
        last_answer = Instant::now();
        // A run that this replica cannot read says nothing about those behind it.
        let may_have_more = leased.as_ref().is_err_and(|error| error.kind == DbErrorKind::UpgradeUnfinished);
        let Some(leased) = task.report(leased).flatten() else {
            if !may_have_more {
                coordinator.stopping.run_until_cancelled(due.wait(POLL)).await;
            }
            continue;
        };
        let coordinator = coordinator.clone();
        turns.spawn(async move {
            coordinator.metrics.active_runs.inc();
            let epoch = leased.lease.epoch;
            let warm = turn::run(coordinator.clone(), leased).await;
            coordinator.metrics.active_runs.dec();
            drop(slot);
            if let Some(sandbox) = warm
                && let Err(error) = coordinator.sandboxes.pause_after_turn(&sandbox.connection, epoch).await
            {
                tracing::debug!(failure = error.explain(), "did not pause a sandbox");
            }
        });
    }
    turns.close();
    turns.wait().await;
}
