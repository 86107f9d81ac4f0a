//! Gives the harness its prompt and stores its events. The sandbox is untrusted, so all that it reports is checked.

use std::time::Duration;

use cairn_shared::Reason;
use cairn_shared::format::Conversation;
use cairn_shared::limits::{ANSWER_BYTES, LISTED_ITEM_BYTES, LISTED_ITEMS, truncate};
use cairn_shared::proto::supervisor::v1::{Outcome, ReadEventsRequest, StartRequest};
use cairn_shared::turn::StopReason;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::log::HarnessEvents;
use super::tunnel::TunnelGuard;
use super::{EMPTY_READ_INTERVAL, Turn};
use crate::db::failpoint;
use crate::engine::turn::error::TurnError;
use crate::model::repository::Revision;
use crate::model::{Excerpt, Name, Phase};
use crate::sandbox::{CALL_TIMEOUT, Sandbox, SandboxError, SupervisorConnection};

/// How long the coordinator waits past the turn's deadline. The supervisor enforces the deadline itself, so this gives
/// time to read the rest of its journal, and bounds a supervisor that fails to stop.
const DEADLINE_GRACE: Duration = Duration::from_secs(120);

/// What the capture and the commit need to know of a harness that has finished.
pub struct Executed {
    pub stop_reason: StopReason,
    pub conversation: Conversation,
    pub repository: Option<Revision>,
}

impl Turn {
    /// Runs the harness to its end, closes the sandbox's access to the gateway, and checks the outcome.
    pub(super) async fn execute(
        &mut self,
        sandbox: &Sandbox,
        tunnel_guard: TunnelGuard,
        repository: Option<Revision>,
    ) -> Result<Executed, TurnError> {
        let timeout = self.leased.agent.timeout;
        let deadline = Instant::now() + self.leased.time_left.unwrap_or(timeout.0);
        let followed = tokio::select! {
            followed = timeout_at(deadline + DEADLINE_GRACE, self.start_and_follow(&sandbox.connection)) => followed,
            never = self.end_trial_after_delay() => match never {},
        };
        drop(tunnel_guard);
        let too_long =
            |_| Reason::TurnTimeout.because(format!("the turn took more than {timeout}; raise the agent's `timeout`"));
        let outcome = followed.map_err(too_long)??;
        let stop_reason = match StopReason::from(outcome.stop_reason) {
            StopReason::Unknown(_) => StopReason::EndTurn,
            reason => reason,
        };
        let conversation = self.record_outcome(outcome, stop_reason, deadline).await?;
        self.start_phase(Phase::Capturing);
        Ok(Executed { stop_reason, conversation, repository })
    }

    /// Sends `Start`, and copies the supervisor's journal to the database until it reports an outcome. Repeating
    /// `Start` does not run the prompt again, so after a takeover this just continues from the stored journal offset.
    async fn start_and_follow(&self, connection: &SupervisorConnection) -> Result<Outcome, TurnError> {
        let (epoch, run) = (self.leased.lease.epoch.0, self.leased.run.name.as_str());
        connection
            .call(
                CALL_TIMEOUT,
                |mut client| async move { client.start(StartRequest { epoch, run: run.to_owned() }).await },
            )
            .await?;
        failpoint::hit("after_start").await?;
        failpoint::hit(&format!("after_start_of_{run}")).await?;
        let mut after = self.leased.progress.journal_offset;
        loop {
            let (request, requested_at) = (&ReadEventsRequest { epoch, run: run.to_owned(), after }, Instant::now());
            let read = connection
                .call(CALL_TIMEOUT, |mut client| async move { client.read_events(request.clone()).await })
                .await?;
            let mut events = HarnessEvents::admit(read.events)?;
            if let Some(outcome) = read.outcome {
                if outcome.error.is_none() {
                    events.push_phase(Phase::Capturing);
                }
                // The supervisor discards events only when a later read acknowledges them, and no read follows this
                // one. So these would survive a crash of this replica, and the capture need not wait until they are
                // stored.
                self.log.append_last(events).await;
                return Ok(outcome);
            }
            // `output_size` ends a flood of events, but nothing limits empty reads, so those are slowed down.
            if events.is_empty() {
                sleep_until(requested_at + EMPTY_READ_INTERVAL).await;
            }
            after += events.consumed;
            self.log.append(events).await?;
        }
    }

    /// Checks the harness's outcome, and records it in the run. Returns the conversation that the checkpoint will name.
    async fn record_outcome(
        &mut self,
        mut outcome: Outcome,
        stop_reason: StopReason,
        deadline: Instant,
    ) -> Result<Conversation, TurnError> {
        let work = &mut self.leased.run.state;
        work.usage = outcome.usage.map(Into::into);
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

        // A turn that was stopped at a limit had no chance to answer.
        if let Some(schema) = &self.leased.submission.output_schema
            && stop_reason == StopReason::EndTurn
        {
            let time_left = deadline.saturating_duration_since(Instant::now());
            work.structured_output =
                Some(self.coordinator.schemas.validate(schema, &outcome.structured_output, time_left).await?);
        }

        let harness = self.leased.agent.harness.kind;
        let is_valid = |it: &Conversation| {
            it.harness == harness.name()
                && Name::parse("", &it.native_id).is_ok_and(|id| id.as_str() == it.native_id)
                && it.harness_version.len() + it.transcript.len() <= 1024
        };
        let missing =
            || Reason::NativeStateMissing.because("the harness named no conversation, so the turn was not kept");
        Ok(outcome.conversation.filter(is_valid).ok_or_else(missing)?)
    }
}
