//! Starts the harness and stores what it does. All that the sandbox says is checked before it is believed.

use std::time::Duration;

use cairn_shared::format::{Conversation, RepositoryPin};
use cairn_shared::limits::{ANSWER_BYTES, EVENT_BYTES, LISTED_ITEM_BYTES, LISTED_ITEMS, truncate};
use cairn_shared::proto::supervisor::v1::{Outcome, ReadEventsRequest, StartRequest};
use cairn_shared::proto::v1::event::Kind;
use cairn_shared::proto::v1::{Event, Phase, Status, StopReason};
use cairn_shared::{Failure, Reason};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::tunnel::Serving;
use super::{EMPTY_READ_INTERVAL, Turn};
use crate::failpoint;
use crate::name::Name;
use crate::sandbox::{Link, QUICK, Sandbox, from_sandbox};

/// The supervisor keeps the deadline. This is for one that does not, and for reading what it has journalled.
const GRACE: Duration = Duration::from_secs(120);

/// What the manifest needs to know of a finished harness.
pub struct Executed {
    pub conversation: Conversation,
    pub repository: Option<RepositoryPin>,
}

impl Turn {
    pub(super) async fn execute(&mut self, sandbox: &Sandbox, serving: Serving) -> Result<Conversation, Failure> {
        let timeout = self.claimed.agent.timeout;
        let deadline = Instant::now() + self.claimed.time_left.unwrap_or(timeout.0);
        let followed = tokio::select! {
            followed = timeout_at(deadline + GRACE, self.follow(&sandbox.link)) => followed,
            never = self.end_trial_in_time() => match never {},
        };
        drop(serving);
        let too_long =
            |_| Reason::TurnTimeout.because(format!("the turn took more than {timeout}; raise the agent's `timeout`"));
        let outcome = followed.map_err(too_long)??;
        self.accept(outcome, deadline).await
    }

    async fn follow(&self, link: &Link) -> Result<Outcome, Failure> {
        let (epoch, run) = (self.claimed.lease.epoch, self.claimed.run.name.as_str());
        link.call(QUICK, |mut client| async move { client.start(StartRequest { epoch, run: run.to_owned() }).await })
            .await?;
        failpoint::hit("after_start").await?;
        failpoint::hit(&format!("after_start_of_{run}")).await?;
        let mut after = self.claimed.progress.journal_offset;
        loop {
            let (request, asked_at) = (&ReadEventsRequest { epoch, run: run.to_owned(), after }, Instant::now());
            let read = link.call(QUICK, |mut client| async move { client.read_events(request.clone()).await }).await?;
            let consumed = read.events.len() as u64;
            let mut events = read.events.into_iter().filter_map(admit).collect::<Result<Vec<_>, _>>()?;
            if let Some(outcome) = read.outcome {
                if outcome.error.is_none() {
                    events.push(Kind::Status(Status { phase: Phase::Capturing.into(), message: String::new() }));
                }
                // No later read makes the supervisor forget these, so the capture can begin while they are stored.
                self.log.append_last(events, consumed).await;
                return Ok(outcome);
            }
            // Stored events count against `output_size`, which ends a flood of them. Nothing counts an empty read.
            if events.is_empty() {
                sleep_until(asked_at + EMPTY_READ_INTERVAL).await;
            }
            self.log.append(events, consumed).await?;
            after += consumed;
        }
    }

    async fn accept(&mut self, mut outcome: Outcome, deadline: Instant) -> Result<Conversation, Failure> {
        let summary = &mut self.claimed.run.summary;
        summary.usage = outcome.usage;
        if let Some(error) = outcome.error {
            return Err(from_sandbox(Reason::from_name(&error.reason).unwrap_or(Reason::HarnessFailed), error.message));
        }
        summary.set_stop_reason(match outcome.stop_reason() {
            StopReason::Unspecified => StopReason::EndTurn,
            reason => reason,
        });
        summary.answer_truncated = truncate(&mut outcome.answer, ANSWER_BYTES) || outcome.answer_truncated;
        summary.answer = outcome.answer;
        outcome.left_processes.truncate(LISTED_ITEMS);
        for command in &mut outcome.left_processes {
            truncate(command, LISTED_ITEM_BYTES);
        }
        summary.left_processes = outcome.left_processes;

        // A turn that was stopped at a limit had no chance to answer.
        let schema = &self.claimed.submission.output_schema;
        if !schema.is_empty() && summary.stop_reason() == StopReason::EndTurn {
            let time_left = deadline.saturating_duration_since(Instant::now());
            summary.structured_output =
                self.coordinator.schemas.validate(schema, &outcome.structured_output, time_left).await?;
        }

        let harness = self.claimed.agent.harness();
        let is_sound = |it: &Conversation| {
            it.harness == harness.name()
                && Name::parse("", &it.native_id).is_ok_and(|id| id.as_str() == it.native_id)
                && it.harness_version.len() + it.transcript.len() <= 1024
        };
        let missing =
            || Reason::NativeStateMissing.because("the harness named no conversation, so the turn was not kept");
        let conversation = outcome.conversation.filter(is_sound).ok_or_else(missing)?;
        self.end_phase();
        self.phase.0 = Phase::Capturing;
        Ok(conversation)
    }
}

/// Leaves out the kinds that only the coordinator may send.
fn admit(event: Event) -> Option<Result<Kind, Failure>> {
    let kind = match event.kind? {
        Kind::HostRefused(_) | Kind::Checkpoint(_) | Kind::End(_) => return None,
        Kind::Status(status) => Kind::Status(Status { phase: Phase::Executing.into(), ..status }),
        kind => kind,
    };
    let fits = kind.encoded_len() + 64 <= EVENT_BYTES;
    Some(if fits {
        Ok(kind)
    } else {
        Err(Reason::HarnessFailed.because("the sandbox sent an event of more than 1 MiB"))
    })
}
