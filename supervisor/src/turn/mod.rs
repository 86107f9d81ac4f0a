//! One turn, from `Prepare` to its capture.
//!
//! The turn runs in a task of its own. RPCs only signal that task or wait for its results, so a lost connection or a
//! takeover does not interrupt it. The task prepares the turn, waits for `Start`, and gives the prompt to the harness.
//!
//! The agent's processes are thawed during the preparation and run until the harness answers. Then they are frozen, or
//! killed if the turn failed. The outcome is published only after that, so the files are no longer changing when the
//! coordinator asks for a capture.

mod attachments;
mod capture;
mod environment;
mod git;
mod prepare;
mod state;

use std::sync::{Arc, Mutex, OnceLock};

use cairn_shared::Failure;
use cairn_shared::limits::LISTED_ITEMS;
use cairn_shared::proto::supervisor::v1::{Outcome, PrepareRequest};
use cairn_shared::sync::lock;
use tokio::sync::Notify;

use self::capture::{Capture, Completed};
use self::prepare::Prepared;
pub use self::state::SandboxState;
use crate::events::Events;
use crate::failure::{stale, timed_out};
use crate::job::{Job, blocking, catch_panic};
use crate::layout;
use crate::process::tree;
use crate::resources::{self, Baseline};

pub struct Turn {
    pub run: String,
    pub events: Events,
    state: Arc<SandboxState>,
    preparation: Job,
    start_requested: Notify,
    /// Set only if the turn succeeded.
    completed: OnceLock<Completed>,
    capture: Mutex<Option<Arc<Capture>>>,
}

impl Turn {
    pub fn begin(state: Arc<SandboxState>, request: PrepareRequest) -> Arc<Self> {
        let (report_prepared, preparation) = Job::pending();
        let turn = Arc::new(Self {
            run: request.run.clone(),
            events: Events::new(),
            state,
            preparation,
            start_requested: Notify::new(),
            completed: OnceLock::new(),
            capture: Mutex::default(),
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

    /// Returns the capture attempt with this name. A new name abandons the current attempt and starts another.
    pub fn capture(&self, name: &str, full: bool) -> Result<Arc<Capture>, Failure> {
        let completed = self.completed.get().ok_or_else(|| stale("holds no completed turn"))?;
        let mut current = lock(&self.capture);
        if let Some(replaced) = current.take_if(|capture| capture.name != name) {
            replaced.abandon();
        }
        let begin = || Capture::begin(name, self.state.disk.clone(), completed.clone(), full);
        Ok(current.get_or_insert_with(begin).clone())
    }

    pub fn is_captured(&self) -> bool {
        lock(&self.capture).as_ref().is_some_and(|capture| capture.has_succeeded())
    }

    async fn run(self: Arc<Self>, request: PrepareRequest, report_prepared: impl FnOnce(Result<(), Failure>)) {
        let baseline = Baseline::take();
        let prepared = match catch_panic(prepare::prepare(&self.state, request)).await {
            Ok(prepared) => prepared,
            Err(failure) => return report_prepared(Err(self.fail(baseline.explain(failure)).await)),
        };
        report_prepared(Ok(()));
        self.start_requested.notified().await;
        match catch_panic(self.execute(prepared)).await {
            Ok(outcome) => self.events.finish(&resources::disk_full_warnings(), outcome),
            Err(failure) => _ = self.fail(baseline.explain(failure)).await,
        }
    }

    async fn execute(&self, prepared: Prepared) -> Result<Outcome, Failure> {
        let Prepared { mut running, prompt, timeout } = prepared;
        let turn = running.harness.take_turn(&prompt, &self.events);
        let answer = tokio::time::timeout(timeout, turn).await.map_err(|_| timed_out(timeout))??;

        let own_session = running.harness.unix_session();
        let (frozen, left_processes) = blocking(move || {
            let frozen = tree::freeze().map_err(Failure::internal)?;
            let left = frozen.iter().filter(|process| own_session.is_none() || process.session != own_session);
            let commands = left.take(LISTED_ITEMS).map(tree::Process::command).collect();
            Ok((frozen.iter().map(|process| process.pid.as_raw_pid().unsigned_abs()).collect(), commands))
        })
        .await?;
        self.state.gateway.close_connections();
        resources::require_room_for_transcripts()?;

        let outcome = Outcome {
            error: None,
            stop_reason: answer.stop_reason.into(),
            answer: answer.text,
            answer_truncated: answer.is_truncated,
            structured_output: answer.structured_output,
            usage: None,
            conversation: Some(running.harness.conversation()),
            left_processes,
        };
        self.completed.get_or_init(|| Completed { native_root: layout::native_root(running.kind), frozen });
        *lock(&self.state.idle_harness) = Some(running);
        Ok(outcome)
    }

    /// Ends the turn with `failure`. It first kills the agent's processes and closes their connections, so that a
    /// failed turn has no further effects.
    async fn fail(&self, failure: Failure) -> Failure {
        if let Err(error) = blocking(|| tree::kill_all().map_err(Failure::internal)).await {
            eprintln!("cairn-supervisor: {error}");
        }
        self.state.gateway.close_connections();
        self.events.finish(&[], Outcome { error: Some(failure.clone().into()), ..Outcome::default() });
        failure
    }
}
