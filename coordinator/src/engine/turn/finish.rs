//! The four ways in which a replica lets go of a run: commit, retry, failure and hand-over.
//!
//! Each is one fenced transaction, so it has no effect once the lease is lost. `db/commit.rs` explains the races.

use std::time::Duration;

use cairn_shared::harness::HarnessKind;
use cairn_shared::turn::{Mode, StopReason};
use cairn_shared::{Failure, Reason};
use tracing::{info, warn};

use super::Turn;
use super::salvage::Salvaged;
use crate::db::{Commit, Completion, DbError, LeasedRun, NewSalvage, failpoint, retry_while_down};
use crate::engine::layers::LayerNeed;
use crate::engine::steps::{Captured, TurnError};
use crate::model::{CheckpointOrigin, LayerContents, Phase, RunFailure, RunStatus, Work};

/// The most attempts that a run gets. After the last, any error fails it but an outage of the database.
const MAX_ATTEMPTS: u32 = 4;
/// The wait before the second attempt. It doubles for each later one.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);

impl Turn {
    /// Commits the turn: one transaction inserts the checkpoint, completes the run, moves the head and ends the lease.
    /// Any result but `Commit::Done` means that nothing was written and the capture must be repeated.
    pub(super) async fn commit(&mut self, captured: &Captured, stop_reason: StopReason) -> Result<Commit, TurnError> {
        self.end_phase();
        self.leased.run.state.skipped_paths.clone_from(&captured.skipped_paths);
        let LeasedRun { lease, run, agent, damage, submission, .. } = &self.leased;
        let Captured { stored_bytes, changed_files, .. } = *captured;
        // Every other kind of turn has told the agent of them.
        let edited_paths = if submission.options.mode == Mode::Compact { self.edited_paths() } else { Vec::new() };
        let completion = Completion {
            run,
            stop_reason,
            parent: self.parent(),
            checkpoint: captured.to_commit(CheckpointOrigin::Turn { run: run.name.clone() }, edited_paths),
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
            if !run.state.sandbox.as_ref().is_some_and(|sandbox| sandbox.was_warm) {
                self.coordinator.spares.wake();
            }
            let before =
                self.leased.session.head.as_ref().map_or(0, |head| LayerContents::of(&head.manifest.roots).size);
            let now = LayerContents::of(&captured.manifest.roots);
            if now.size.abs_diff(before) >= self.coordinator.sandboxes.tolerance(now) {
                self.layer_need = self.layer_need.max(LayerNeed::IfNoneIsNear);
            }
        }
        Ok(commit)
    }

    /// Queues the run again if that is safe and may help, and otherwise salvages what it can and fails it.
    pub(super) async fn retry_or_fail(&mut self, error: TurnError) -> Result<(), DbError> {
        let Work { attempts, is_prompted, .. } = self.leased.run.state;
        if !is_prompted && error.is_worth_retrying() && attempts < MAX_ATTEMPTS {
            self.retry_later(error.into(), attempts).await
        } else if error.reason() == Reason::DatabaseUnavailable {
            // An outage says nothing against the run, and failing it would lose its work. The pause keeps it from spinning.
            tokio::time::sleep(FIRST_RETRY_DELAY).await;
            self.hand_over().await
        } else {
            self.waiting.send_replace(false);
            let (coordinator, lease, waiting) = (self.coordinator.clone(), self.leased.lease, self.waiting.subscribe());
            let salvaged = tokio::select! {
                salvaged = self.salvage(&error) => salvaged,
                // The run was cancelled or taken over, and failing it will be refused.
                () = super::renew_until_lost(&coordinator, &lease, waiting) => Salvaged::Nothing,
            };
            self.fail(error.into(), salvaged).await
        }
    }

    /// Gives up the lease, so that another replica can continue the run without waiting for the lease to expire.
    pub(super) async fn hand_over(&self) -> Result<(), DbError> {
        info!("handing the run over");
        let _ = self.log.flush().await;
        self.settle_charges().await;
        retry_while_down(|| self.coordinator.db.hand_over(&self.leased.lease)).await
    }

    async fn settle_charges(&self) {
        if let Some(ledger) = &self.ledger {
            ledger.wait_until_all_settled().await;
        }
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

    async fn fail(&mut self, failure: Failure, salvaged: Salvaged) -> Result<(), DbError> {
        self.end_phase();
        let _ = self.log.flush().await;
        self.settle_charges().await;
        failpoint::hit("before_fail").await?;
        let reason = failure.reason;
        if !self.store_failure(failure.clone(), &salvaged).await? {
            self.store_failure(failure, &Salvaged::Lost("stored data was found damaged meanwhile".to_owned())).await?;
        }
        // The message stays out of the log, since it can quote the agent's output, and so the prompt.
        warn!(%reason, "failed");
        self.coordinator.metrics.count_failure(reason);
        self.coordinator.metrics.count_run(RunStatus::Failed.name(), self.leased.run.state.phase_times());
        failpoint::hit("after_fail").await
    }

    /// Returns false if the salvage could not be kept, and then nothing was written.
    async fn store_failure(&self, mut failure: Failure, salvaged: &Salvaged) -> Result<bool, DbError> {
        let LeasedRun { lease, run, agent, damage, .. } = &self.leased;
        let mut salvage = None;
        match salvaged {
            Salvaged::Nothing => {}
            Salvaged::Lost(why) => failure.message += &format!("\nThe turn's work could not be saved: {why}"),
            Salvaged::Saved { captured, has_conversation } => {
                let files = format!(
                    "{} changed file{}",
                    captured.changed_files,
                    if captured.changed_files == 1 { "" } else { "s" }
                );
                let conversation = match has_conversation {
                    _ if agent.harness.kind == HarnessKind::Shell => "",
                    true => " and its conversation",
                    false => ", but not its conversation",
                };
                let (name, time) = (&run.name, agent.keep_salvage.to_string().replace("day", " day"));
                failure.message +=
                    &format!("\nThe turn's work is saved for {time} as salvage:{name}, with {files}{conversation}.");
                let edited_paths = if *has_conversation { Vec::new() } else { self.edited_paths() };
                salvage = Some(NewSalvage {
                    checkpoint: captured.to_commit(CheckpointOrigin::Salvage { run: name.clone() }, edited_paths),
                    parent: self.parent(),
                    has_conversation: *has_conversation,
                    keep_for: agent.keep_salvage.0,
                    damage_seen: *damage,
                });
            }
        }
        let failure = RunFailure::from(failure);
        retry_while_down(|| self.coordinator.db.fail(lease, run, &failure, salvage.as_ref())).await
    }

    /// The files that people changed in the head, and that its conversation has not heard of.
    pub(super) fn edited_paths(&self) -> Vec<Vec<u8>> {
        self.leased.session.head.as_ref().map(|head| head.summary.edited_paths.clone()).unwrap_or_default()
    }
}
