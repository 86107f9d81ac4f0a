//! Runs the harness to its end, and checks its outcome. The sandbox is untrusted, so all that it reports is checked.

use cairn_shared::Reason;
use cairn_shared::format::Conversation;
use cairn_shared::limits::{ANSWER_BYTES, LISTED_ITEM_BYTES, LISTED_ITEMS, truncate};
use cairn_shared::proto::supervisor::v1::Outcome;
use cairn_shared::turn::StopReason;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Turn;
use super::follow::Follower;
use crate::db::retry_while_down;
use crate::engine::steps::{Transcript, TunnelGuard, TurnError};
use crate::gateway::HostQuestion;
use crate::model::{Excerpt, Input, Name, Phase};
use crate::sandbox::{Sandbox, SandboxError};

/// What the capture and the commit need to know of a harness that has finished.
pub struct Executed {
    pub stop_reason: StopReason,
    pub transcript: Transcript,
}

impl Turn {
    /// Runs the harness to its end, closes the sandbox's access to the gateway, and checks the outcome.
    pub(super) async fn execute(
        &mut self,
        sandbox: &Sandbox,
        tunnel_guard: TunnelGuard,
        host_questions: mpsc::Receiver<HostQuestion>,
    ) -> Result<Executed, TurnError> {
        let trial = self.end_trial_after_delay();
        let followed = tokio::select! {
            followed = Follower::new(self, sandbox, host_questions).run() => followed,
            never = trial => match never {},
        };
        drop(tunnel_guard);
        let (outcome, deadline) = followed?;
        let stop_reason = match StopReason::from(outcome.stop_reason) {
            StopReason::Unknown(_) => StopReason::EndTurn,
            StopReason::Interrupted => {
                match retry_while_down(|| self.coordinator.db.interrupt_of(self.leased.run.id)).await? {
                    Some(Input::Limit(limit)) => limit.stop_reason,
                    _ => StopReason::Interrupted,
                }
            }
            reason => reason,
        };
        let transcript = self.record_outcome(outcome, stop_reason, deadline).await?;
        self.start_phase(Phase::Capturing);
        Ok(Executed { stop_reason, transcript })
    }

    /// Checks the harness's outcome, and records it in the run. Returns the conversation that the checkpoint will have.
    async fn record_outcome(
        &mut self,
        mut outcome: Outcome,
        stop_reason: StopReason,
        deadline: Instant,
    ) -> Result<Transcript, TurnError> {
        let work = &mut self.leased.run.state;
        work.usage = match &self.ledger {
            Some(ledger) => Some(ledger.usage().await?),
            None => outcome.usage.map(Into::into),
        };
        if let Some(error) = outcome.error {
            let reason = Reason::from_name(&error.reason).unwrap_or(Reason::HarnessFailed);
            return Err(SandboxError::reported(reason, error.message).into());
        }
        work.answer = Excerpt::of(outcome.answer, ANSWER_BYTES);
        work.answer.is_truncated |= outcome.answer_truncated;
        outcome.left_processes.truncate(LISTED_ITEMS);
        for command in &mut outcome.left_processes {
            truncate(command, LISTED_ITEM_BYTES);
        }
        work.left_processes = outcome.left_processes;

        // A turn that was interrupted, or stopped at a limit, had no chance to answer.
        if let Some(schema) = &self.leased.submission.output_schema
            && stop_reason == StopReason::EndTurn
        {
            let time_left = deadline.saturating_duration_since(Instant::now());
            work.structured_output =
                Some(self.coordinator.schemas.validate(schema, &outcome.structured_output, time_left).await?);
        }

        if self.is_build() {
            return Ok(Transcript::Parents);
        }
        let missing =
            || Reason::NativeStateMissing.because("the harness named no conversation, so the turn was not kept");
        Ok(self.transcript_of(outcome.conversation).ok_or_else(missing)?)
    }

    /// `None` unless the supervisor named a plausible conversation of the agent's harness.
    pub(super) fn transcript_of(&self, conversation: Option<Conversation>) -> Option<Transcript> {
        let is_valid = |it: &Conversation| {
            it.harness == self.leased.agent.harness.kind.name()
                && Name::parse("", &it.native_id).is_ok_and(|id| id.as_str() == it.native_id)
                && it.harness_version.len() + it.transcript.len() <= 1024
        };
        let is_new = self.leased.submission.options.new_conversation;
        conversation.filter(is_valid).map(if is_new { Transcript::New } else { Transcript::Continued })
    }
}
