//! Takes due sessions from the database, one for each free worker slot.

use std::sync::Arc;
use std::time::Duration;

use cairn_shared::Reason;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use crate::config::ProviderKind;
use crate::coordinator::Coordinator;
use crate::db::{Reach, Signal};
use crate::turn;

/// The safety net under wake-ups. It also notices leases that have run out and backoffs that are over.
const POLL: Duration = Duration::from_millis(200);

/// Returns when the replica is stopping and all its turns have ended or been handed over.
pub async fn work(coordinator: Arc<Coordinator>) {
    let slots = Arc::new(Semaphore::new(coordinator.config.workers));
    let (mut due, turns) = (coordinator.db.subscribe(Signal::Queue), TaskTracker::new());
    let (lease, mut in_touch_since, mut last_answer) = (coordinator.config.lease.0, Instant::now(), Instant::now());
    let (mut task, mut last_outage) = (coordinator.metrics.task("queue"), None::<Instant>);
    while let Some(Ok(slot)) = coordinator.stopping.run_until_cancelled(slots.clone().acquire_owned()).await {
        let reach = Reach {
            here: coordinator.sandboxes.place(ProviderKind::Docker).await,
            everywhere: coordinator.sandboxes.place(ProviderKind::AgentCore).await,
            trusts_heartbeats: in_touch_since.elapsed() > lease && last_answer.elapsed() < lease / 2,
            saw_outage: last_outage.is_some_and(|time| time.elapsed() < 2 * lease),
        };
        let claimed = coordinator.db.claim(&reach).await;
        let is_down = claimed.as_ref().is_err_and(|failure| failure.reason == Reason::DatabaseUnavailable);
        if is_down {
            last_outage = Some(Instant::now());
        }
        if is_down || last_answer.elapsed() > lease / 2 {
            in_touch_since = Instant::now();
        }
        last_answer = Instant::now();
        // A run that this replica cannot read says nothing about those behind it.
        let may_have_more = claimed.as_ref().is_err_and(|failure| failure.reason == Reason::UpgradeUnfinished);
        let Some(claimed) = task.report(claimed).flatten() else {
            if !may_have_more {
                coordinator.stopping.run_until_cancelled(due.wait(POLL)).await;
            }
            continue;
        };
        let coordinator = coordinator.clone();
        turns.spawn(async move {
            coordinator.metrics.active_runs.inc();
            let parked = turn::take(coordinator.clone(), claimed).await;
            coordinator.metrics.active_runs.dec();
            drop(slot);
            if let Some(turn::Parked { sandbox, epoch }) = parked
                && let Err(failure) = coordinator.sandboxes.park(&sandbox.link, epoch).await
            {
                tracing::debug!(%failure, "did not pause a sandbox");
            }
        });
    }
    turns.close();
    turns.wait().await;
}
