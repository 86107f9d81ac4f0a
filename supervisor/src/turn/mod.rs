//! One turn, from `Prepare` to its capture.
//!
//! The turn runs in a task of its own. RPCs only signal that task or wait for its results, so a lost connection or a
//! takeover does not interrupt it. The task prepares the turn, waits for `Start`, and gives the prompt to the harness.
//!
//! The agent's processes are thawed during the preparation and run until the harness answers. Then they are frozen, or
//! killed if the turn failed. The outcome is published only after that, so the files are no longer changing when the
//! coordinator asks for a capture. A failed turn is captured as a salvage.

mod attachments;
mod limits;
mod prepare;
mod state;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cairn_shared::format::Conversation;
use cairn_shared::limits::LISTED_ITEMS;
use cairn_shared::proto::supervisor::v1::{Outcome, PrepareRequest};
use cairn_shared::sync::lock;
use cairn_shared::turn::StopReason;
use cairn_shared::{Failure, Reason};
use tokio::sync::{Notify, SetOnce};

use self::prepare::Prepared;
pub use self::prepare::start_early;
use self::state::RunningHarness;
pub use self::state::SandboxState;
use crate::capture::Captures;
use crate::harness::{Answer, Prompt, setup, transcript};
use crate::interaction::Channels;
use crate::job::{Job, blocking, catch_panic};
use crate::layout;
use crate::process::tree;
use crate::resources::{self, Baseline};

pub struct Turn {
    pub run: String,
    pub channels: Channels,
    pub captures: Captures,
    state: Arc<SandboxState>,
    preparation: Job,
    start_requested: Notify,
    /// The failure with which the coordinator wants the turn to end.
    abort: SetOnce<Failure>,
    /// Set when the turn has ended, to its conversation if that can be resumed.
    ended: SetOnce<Option<Conversation>>,
    has_completed: OnceLock<()>,
}

impl Turn {
    pub fn begin(state: Arc<SandboxState>, request: PrepareRequest) -> Arc<Self> {
        let (report_prepared, preparation) = Job::pending();
        let turn = Arc::new(Self {
            run: request.run.clone(),
            channels: Channels::new(),
            captures: Captures::new(state.disk.clone()),
            state,
            preparation,
            start_requested: Notify::new(),
            abort: SetOnce::new(),
            ended: SetOnce::new(),
            has_completed: OnceLock::new(),
        });
        tokio::spawn(turn.clone().run(request, report_prepared));
        turn
    }

    pub async fn prepared(&self) -> Result<(), Failure> {
        self.preparation.result().await
    }

    /// Lets the prepared turn go ahead. Repeating the call does nothing, because the task waits for it only once.
    pub async fn start(&self) -> Result<(), Failure> {
        self.prepared().await.map(|()| self.start_requested.notify_one())
    }

    /// Fails the turn unless it has ended, and returns its conversation if that can be resumed.
    pub async fn abort(&self, failure: Failure) -> Result<Option<Conversation>, Failure> {
        self.prepared().await?;
        self.abort.set(failure).ok();
        Ok(self.ended.wait().await.clone())
    }

    /// Whether the turn completed and was captured, so that another may follow it.
    pub fn can_be_continued(&self) -> bool {
        self.has_completed.get().is_some() && self.captures.has_succeeded()
    }

    async fn run(self: Arc<Self>, request: PrepareRequest, report_prepared: impl FnOnce(Result<(), Failure>)) {
        let baseline = Baseline::take();
        if request.checkout_only {
            return report_prepared(
                catch_panic(self.check_out(&request)).await.map_err(|failure| baseline.explain(failure)),
            );
        }
        let prepared = catch_panic(prepare::prepare(&self.state, request, &self.channels)).await;
        let Prepared { mut running, prompt, timeout } = match prepared {
            Ok(prepared) => prepared,
            Err(failure) => return report_prepared(Err(self.fail(baseline.explain(failure), None).await)),
        };
        report_prepared(Ok(()));
        let execute = async {
            self.start_requested.notified().await;
            catch_panic(self.execute(&mut running, &prompt, timeout)).await.map_err(|failure| baseline.explain(failure))
        };
        let executed = tokio::select! {
            executed = execute => executed,
            failure = self.abort.wait() => Err(failure.clone()),
        };
        match executed {
            Ok(outcome) => {
                *lock(&self.state.idle_harness) = Some(running);
                self.has_completed.get_or_init(|| ());
                self.ended.set(outcome.conversation.clone()).ok();
                self.channels.events.finish(&resources::disk_full_warnings(), outcome);
            }
            Err(failure) => _ = self.fail(failure, Some(running)).await,
        }
    }

    /// A turn that is only a checkout. It is over once it is prepared.
    async fn check_out(&self, request: &PrepareRequest) -> Result<(), Failure> {
        let state = self.state.clone();
        blocking(move || state.end_early_harness()).await?;
        let prepared = prepare::prepare_files(&self.state, request).await;
        blocking(|| tree::kill_all().map_err(Failure::internal)).await?;
        self.captures.allow(layout::native_root(prepared?.0), Vec::new());
        self.has_completed.get_or_init(|| ());
        self.ended.set(None).ok();
        self.channels.events.finish(&[], Outcome::default());
        Ok(())
    }

    async fn execute(
        &self,
        running: &mut RunningHarness,
        prompt: &Prompt,
        limit: Duration,
    ) -> Result<Outcome, Failure> {
        let answer = tokio::select! {
            answer = self.converse(running, prompt) => answer?,
            failure = limits::exceeded(&self.channels, limit) => return Err(failure),
        };
        if let Some(setup) = &running.settings.setup {
            setup::inspect(&self.state.disk, setup, &self.channels.events).await?;
        }
        // These two come back in every new sandbox, so nobody need be told of them.
        let expected = [running.harness.unix_session(), self.state.start_session.get().copied()];
        let (frozen, left_processes) = blocking(move || {
            let frozen = tree::freeze().map_err(Failure::internal)?;
            let left =
                frozen.iter().filter(|process| process.session.is_none() || !expected.contains(&process.session));
            let commands = left.take(LISTED_ITEMS).map(tree::Process::command).collect();
            Ok((frozen.iter().map(|process| process.pid.as_raw_pid().unsigned_abs()).collect(), commands))
        })
        .await?;
        self.state.gateway.close_connections();
        resources::require_room_for_transcripts()?;

        self.captures.allow(layout::native_root(running.kind), frozen);
        Ok(Outcome {
            error: None,
            stop_reason: answer.stop_reason.into(),
            answer: answer.text,
            answer_truncated: answer.is_truncated,
            structured_output: answer.structured_output,
            usage: None,
            conversation: Some(running.harness.conversation()),
            left_processes,
        })
    }

    /// Lets the harness take its turn. After an interrupt it also kills the commands that were running, since Codex
    /// leaves them alone and a command can ignore the signal that Claude Code sends.
    async fn converse(&self, running: &mut RunningHarness, prompt: &Prompt) -> Result<Answer, Failure> {
        let Channels { events, inputs, requests } = &self.channels;
        let own_session = running.harness.unix_session();
        let tool_sessions = || own_session.map(tree::sessions_below).unwrap_or_default();
        let transcript_start =
            transcript::length_if_images(running.kind, &running.harness.conversation(), prompt).await;

        // Look before the harness acts on the interrupt, while the commands are still its descendants.
        let mut interrupted_tools = Vec::new();
        let note_tools = async {
            inputs.interrupted().await;
            interrupted_tools = tool_sessions();
            std::future::pending().await
        };
        let answer = tokio::select! {
            biased;
            never = note_tools => never,
            answer = running.harness.take_turn(prompt, &self.channels) => answer?,
        };
        requests.close();
        if inputs.close() > 0 {
            events.status(crate::harness::STEER_DROPPED).await;
        }
        if answer.stop_reason == StopReason::Interrupted {
            interrupted_tools.extend(tool_sessions());
            blocking(move || tree::kill_sessions(&interrupted_tools).map_err(Failure::internal)).await?;
        }
        if transcript::lacks_an_image(running.kind, &running.harness.conversation(), transcript_start).await {
            events.status("an image could not be read, so the model was not shown it; attach it as PNG or JPEG").await;
        }
        Ok(answer)
    }

    /// Ends the turn with `failure`. It first kills the agent's processes and closes their connections, so that a
    /// failed turn has no further effects. If the harness was `running`, the files can then be salvaged.
    async fn fail(&self, failure: Failure, running: Option<RunningHarness>) -> Failure {
        self.channels.inputs.close();
        let killed = blocking(|| tree::kill_all().map_err(Failure::internal)).await;
        self.channels.requests.close();
        self.state.gateway.close_connections();
        let mut conversation = None;
        match (killed, running) {
            (Err(error), _) => eprintln!("cairn-supervisor: {error}"),
            (Ok(()), Some(running)) => {
                self.captures.allow(layout::native_root(running.kind), Vec::new());
                let may_have_gaps = matches!(failure.reason, Reason::WorkspaceFull | Reason::NativeStateMissing);
                conversation = running.resumable_conversation().await.filter(|_| !may_have_gaps);
            }
            (Ok(()), None) => {}
        }
        self.ended.set(conversation).ok();
        self.channels.events.finish(&[], Outcome { error: Some(failure.clone().into()), ..Outcome::default() });
        failure
    }
}
