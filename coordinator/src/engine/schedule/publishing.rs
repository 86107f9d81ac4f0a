//! Publishes a schedule's runs once they have ended.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::turn::StopReason;
use cairn_shared::{Failure, Reason};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::Code;

use crate::db::{DbError, DuePublication, Signal};
use crate::engine::Coordinator;
use crate::engine::publish::{self, Person, Target};
use crate::model::{CheckpointRef, FiringPublication, RunId, RunState};

const POLL_INTERVAL: Duration = Duration::from_secs(5);
const MAX_AT_ONCE: usize = 4;
/// How often it is tried while the git host or the provider is away. The wait doubles each time.
const MAX_ATTEMPTS: u64 = 6;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(10);

/// The background loop. It never returns.
pub async fn publish_ended_runs(coordinator: Arc<Coordinator>) {
    let (mut ended, mut task) =
        (coordinator.db.subscribe(Signal::Publications), coordinator.metrics.task("publishing"));
    let mut publishing = JoinSet::new();
    loop {
        while publishing.len() < MAX_AT_ONCE
            && let Some(due) = task.report(coordinator.db.lease_publication().await).flatten()
        {
            publishing.spawn(attempt(coordinator.clone(), due));
        }
        tokio::select! {
            () = ended.wait(POLL_INTERVAL) => {}
            Some(done) = publishing.join_next() => drop(task.report(done.map_err(DbError::internal).flatten())),
        }
    }
}

async fn attempt(coordinator: Arc<Coordinator>, due: DuePublication) -> Result<(), DbError> {
    let published = tokio::select! {
        published = publish(&coordinator, &due) => published,
        never = renew(&coordinator, due.run_id) => match never {},
    };
    let outcome = match published {
        Err(failure) if will_retry(&due, &failure) => {
            return coordinator
                .db
                .postpone_publication(due.run_id, FIRST_RETRY_DELAY * (1 << (due.attempts - 1)))
                .await;
        }
        Err(failure) => FiringPublication { failure: Some(failure.into()), ..FiringPublication::default() },
        Ok(outcome) => outcome,
    };
    coordinator.db.finish_publication(due.run_id, &FiringPublication { is_done: true, ..outcome }).await
}

/// Work that was cut short is not published, and neither is a turn that changed nothing.
async fn publish(coordinator: &Coordinator, due: &DuePublication) -> Result<FiringPublication, Failure> {
    let Some((owner, run)) = &due.run else { return Ok(FiringPublication::default()) };
    if !matches!(&run.state, RunState::Completed { stop_reason: StopReason::EndTurn, checkpoint, .. } if checkpoint.changed_files > 0)
    {
        return Ok(FiringPublication::default());
    }
    if due.attempts > MAX_ATTEMPTS {
        return Err(
            Reason::ReplicaCrashed.because("replicas kept stopping while they published it; publish it by hand")
        );
    }
    let target =
        Target::find(coordinator, owner, &CheckpointRef::Run(run.name.clone()), &due.publishing.branch).await?;
    let pushed = publish::push(coordinator, &target, &Person::new(owner.clone(), "", "")?, "").await?;
    let title = due.publishing.pull_request.then_some("");
    let opened = publish::finish(coordinator, (&target, &pushed), title, |failure| will_retry(due, failure)).await;
    let (pull_request_url, failure) = match opened {
        Ok(pull_request) => (pull_request.map(|it| it.url).unwrap_or_default(), None),
        Err(failure) if will_retry(due, &failure) => return Err(failure),
        Err(failure) => (String::new(), Some(failure.into())),
    };
    Ok(FiringPublication { is_done: true, branch: target.branch, commit: pushed.commit, pull_request_url, failure })
}

fn will_retry(due: &DuePublication, failure: &Failure) -> bool {
    failure.reason.code() == Code::Unavailable && due.attempts < MAX_ATTEMPTS
}

async fn renew(coordinator: &Coordinator, run_id: RunId) -> Infallible {
    let lease = coordinator.config().lease.0;
    loop {
        sleep(lease / 4).await;
        let _ = coordinator.db.postpone_publication(run_id, lease).await;
    }
}
