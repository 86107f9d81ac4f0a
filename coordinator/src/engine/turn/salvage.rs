//! Saves the work of a turn that has failed, before its sandbox is retired.
//!
//! It is best effort. Whatever goes wrong here, the run still fails with its own error, which then says why nothing was
//! saved. If the replica dies meanwhile, the supervisor reports the same error to the next, which starts again.

use std::time::Duration;

use cairn_shared::handshake::Capability;
use cairn_shared::proto::supervisor::v1::AbortRequest;
use cairn_shared::{Failure, Reason};
use tokio::time::timeout;

use super::Turn;
use crate::db::{self, PinScope, failpoint};
use crate::engine::steps::{Capture, Captured, Transcript, TurnError};
use crate::model::Phase;
use crate::sandbox::CALL_TIMEOUT;
use crate::support::units::Span;

const SALVAGE_TIMEOUT: Span = Span(Duration::from_secs(5 * 60));

pub enum Salvaged {
    /// There was nothing to save, or the run's error already says why it cannot be.
    Nothing,
    Saved {
        captured: Box<Captured>,
        has_conversation: bool,
    },
    /// Saving failed. The text says why, and is added to the run's error.
    Lost(String),
}

impl Turn {
    pub(super) async fn salvage(&mut self, error: &TurnError) -> Salvaged {
        use Reason::*;
        let is_wanted = self.leased.run.state.is_prompted && !self.leased.agent.keep_salvage.0.is_zero();
        let is_possible = match error.reason() {
            Superseded | SandboxLost | SandboxUnreachable => false,
            // The capture has just failed for this reason.
            CheckpointTooLarge | CheckpointInvalid | StoreUnavailable | StoreFull => false,
            ReplicaCrashed => self.may_salvage_after_crashes().await,
            _ => true,
        };
        if !is_wanted || !is_possible {
            return Salvaged::Nothing;
        }
        match timeout(SALVAGE_TIMEOUT.0, self.try_to_salvage(error.clone().into())).await {
            Ok(Ok(salvaged)) => salvaged,
            Ok(Err(error)) => Salvaged::Lost(Failure::from(error).message),
            Err(_) => Salvaged::Lost(format!("that took more than {SALVAGE_TIMEOUT}")),
        }
    }

    async fn try_to_salvage(&mut self, failure: Failure) -> Result<Salvaged, TurnError> {
        self.coordinator.db.require_of_all_replicas(db::ReplicaFeature::Salvages, "salvaging").await?;
        let sandbox = match self.sandbox.clone() {
            Some(sandbox) => sandbox,
            None => self.reattach().await?,
        };
        let epoch = self.leased.lease.epoch;
        self.find_checkout().await?;
        sandbox.connection.require(Capability::Salvage, epoch, "capture a failed turn").await?;
        self.announce_phase(Phase::Capturing).await;
        let request =
            &AbortRequest { epoch: epoch.0, run: self.leased.run.name.to_string(), error: Some(failure.into()) };
        let aborted = sandbox
            .connection
            .call(CALL_TIMEOUT, |mut client| async move { client.abort(request.clone()).await })
            .await?;
        failpoint::hit("before_salvage").await?;

        // The whole lineage is pinned, since there is no second attempt if the collector wins a race.
        let capture = async |transcript| {
            Capture { is_salvage: true, ..self.capture(&sandbox, transcript) }
                .run(PinScope::Lineage, self.leased.has_new_damage)
                .await
        };
        if let Some(transcript) = self.transcript_of(aborted.conversation) {
            match capture(transcript).await {
                Err(error) if matches!(error.reason(), Reason::TranscriptRewritten | Reason::NativeStateMissing) => {}
                captured => return Ok(Salvaged::Saved { captured: captured?.into(), has_conversation: true }),
            }
        }
        let captured = capture(Transcript::Parents).await?;
        if !captured.has_changes(self.parent()) {
            return Ok(Salvaged::Nothing);
        }
        Ok(Salvaged::Saved { captured: captured.into(), has_conversation: false })
    }
}
