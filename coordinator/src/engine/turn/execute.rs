//! Starts the harness and stores what it does. All that the sandbox says is checked before it is believed.

use std::time::Duration;

use cairn_shared::Reason;
use cairn_shared::format::Conversation;
use cairn_shared::limits::{ANSWER_BYTES, LISTED_ITEM_BYTES, LISTED_ITEMS, truncate};
use cairn_shared::proto::supervisor::v1::{Outcome, ReadEventsRequest, StartRequest};
use cairn_shared::turn::StopReason;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::log::HarnessEvents;
use super::tunnel::Serving;
use super::{EMPTY_READ_INTERVAL, Turn};
use crate::db::failpoint;
use crate::engine::turn::error::TurnError;
use crate::model::repository::Revision;
use crate::model::{Excerpt, Name, Phase};
use crate::sandbox::{CALL_TIMEOUT, Sandbox, SandboxError, SupervisorConnection};

/// The supervisor keeps the deadline. This is for one that does not, and for reading what it has journalled.
const GRACE: Duration = Duration::from_secs(120);

/// What the capture and the commit need to know of a harness that has finished.
pub struct Executed {
    pub stop_reason: StopReason,
    pub conversation: Conversation,
    pub repository: Option<Revision>,
}

impl Turn {
    pub(super) async fn execute(
        &mut self,
        sandbox: &Sandbox,
        serving: Serving,
        repository: Option<Revision>,
    ) -> Result<Executed, TurnError> {
        let timeout = self.leased.agent.timeout;
        let deadline = Instant::now() + self.leased.time_left.unwrap_or(timeout.0);
        let followed = tokio::select! {
            followed = timeout_at(deadline + GRACE, self.follow(&sandbox.connection)) => followed,
            never = self.end_trial_in_time() => match never {},
        };
        drop(serving);
        let too_long =
            |_| Reason::TurnTimeout.because(format!("the turn took more than {timeout}; raise the agent's `timeout`"));
        let outcome = followed.map_err(too_long)??;
        let stop_reason = match StopReason::from(outcome.stop_reason) {
            StopReason::Unknown(_) => StopReason::EndTurn,
            reason => reason,
        };
        let conversation = self.accept(outcome, stop_reason, deadline).await?;
        self.start_phase(Phase::Capturing);
        Ok(Executed { stop_reason, conversation, repository })
    }

    async fn follow(&self, connection: &SupervisorConnection) -> Result<Outcome, TurnError> {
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
            let (request, asked_at) = (&ReadEventsRequest { epoch, run: run.to_owned(), after }, Instant::now());
            let read = connection
                .call(CALL_TIMEOUT, |mut client| async move { client.read_events(request.clone()).await })
                .await?;
            let mut events = HarnessEvents::admit(read.events)?;
            if let Some(outcome) = read.outcome {
                if outcome.error.is_none() {
                    events.push_phase(Phase::Capturing);
                }
                // The supervisor discards events only when a later read acknowledges them, and no read follows this one. So
                // these are safe from a crash already, and the capture need not wait until they are stored.
                self.log.append_last(events).await;
                return Ok(outcome);
            }
            // Stored events count against `output_size`, which ends a flood of them. Nothing counts an empty read.
            if events.is_empty() {
                sleep_until(asked_at + EMPTY_READ_INTERVAL).await;
            }
            after += events.consumed;
            self.log.append(events).await?;
        }
    }

    /// Checks what the supervisor says of the finished harness, and adds it to the run.
    async fn accept(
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
        let is_sound = |it: &Conversation| {
            it.harness == harness.name()
                && Name::parse("", &it.native_id).is_ok_and(|id| id.as_str() == it.native_id)
                && it.harness_version.len() + it.transcript.len() <= 1024
        };
        let missing =
            || Reason::NativeStateMissing.because("the harness named no conversation, so the turn was not kept");
        Ok(outcome.conversation.filter(is_sound).ok_or_else(missing)?)
    }
}
