//! The four ways in which a replica lets go of a run: commit, retry, failure and hand-over.
//!
//! Each is one fenced transaction, so it has no effect once the lease is lost. `db/commit.rs` explains the races.

use std::time::Duration;

use cairn_shared::Failure;
use cairn_shared::turn::StopReason;
use tracing::{info, warn};

use super::Turn;
use super::capture::Captured;
use crate::db::{Commit, Completion, DbError, LeasedRun, NewCheckpoint, failpoint, retry_while_down};
use crate::engine::turn::error::TurnError;
use crate::model::{Phase, RunFailure, RunStatus, Work};

/// The most attempts that a run gets. After the last, even a transient error fails it.
const MAX_ATTEMPTS: u32 = 4;
/// The wait before the second attempt. It doubles for each later one.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);

impl Turn {
    /// Commits the turn: one transaction inserts the checkpoint, completes the run, moves the head and ends the lease.
    /// Any result but `Commit::Done` means that nothing was written and the capture must be repeated.
    pub(super) async fn commit(&mut self, captured: &Captured, stop_reason: StopReason) -> Result<Commit, TurnError> {
        self.end_phase();
        let LeasedRun { lease, run, session, agent, damage, .. } = &self.leased;
        let Captured { ref reader, ref manifest, stored_bytes, changed_files } = *captured;
        let completion = Completion {
            run,
            stop_reason,
            parent: session.head.as_ref(),
            checkpoint: NewCheckpoint { pin: reader.pin(), manifest, stored_bytes, changed_files },
            keep_checkpoints: agent.keep_checkpoints,
            warm: agent.warm.0,
            damage_seen: *damage,
        };
        let commit = retry_while_down(|| async {
            failpoint::hit("before_commit").await?;
            let commit = self.coordinator.db.commit(lease, &completion).await?;
            failpoint::hit("after_commit").await.map(|()| commit)
        });
        let commit = commit.await?;
        if commit == Commit::Done {
            info!(stored_bytes, changed_files, "completed");
            self.coordinator.metrics.stored_bytes.inc_by(stored_bytes);
            self.coordinator.metrics.count_run(RunStatus::Completed.name(), run.state.phase_times());
            self.coordinator.sandboxes.replenish_spares_soon();
        }
        Ok(commit)
    }

    /// Queues the run again if that is safe and may help, and otherwise fails it.
    pub(super) async fn retry_or_fail(&mut self, error: TurnError) -> Result<(), DbError> {
        let Work { attempts, is_prompted, .. } = self.leased.run.state;
        if !is_prompted && error.is_worth_retrying() && attempts < MAX_ATTEMPTS {
            self.retry_later(error.into(), attempts).await
        } else {
            self.fail(error.into()).await
        }
    }

    /// Gives up the lease, so that another replica can continue the run without waiting for the lease to expire.
    pub(super) async fn hand_over(&self) -> Result<(), DbError> {
        info!("handing the run over");
        let _ = self.log.flush().await;
        retry_while_down(|| self.coordinator.db.hand_over(&self.leased.lease)).await
    }

    async fn retry_later(&self, failure: Failure, attempts: u32) -> Result<(), DbError> {
        info!(reason = %failure.reason, attempts, "trying again");
        let phase = self.phase.map_or(Phase::Starting, |(phase, _)| phase);
        self.log.status(phase, &format!("{failure}; trying again")).await;
        let _ = self.log.flush().await;
        // Any replica may make the next attempt, so the delay comes from the stored count and not from a `Backoff`.
        let delay = FIRST_RETRY_DELAY * (1 << attempts.saturating_sub(1));
        retry_while_down(|| self.coordinator.db.retry_later(&self.leased.lease, delay)).await
    }

    async fn fail(&mut self, failure: Failure) -> Result<(), DbError> {
        self.end_phase();
        let (reason, failure) = (failure.reason, RunFailure::from(failure));
        let LeasedRun { lease, run, .. } = &self.leased;
        let _ = self.log.flush().await;
        failpoint::hit("before_fail").await?;
        retry_while_down(|| self.coordinator.db.fail(lease, run, &failure)).await?;
        // The message stays out of the log, since it can quote the agent's output, and so the prompt.
        warn!(%reason, "failed");
        self.coordinator.metrics.count_failure(reason);
        self.coordinator.metrics.count_run(RunStatus::Failed.name(), run.state.phase_times());
        failpoint::hit("after_fail").await
    }
}
