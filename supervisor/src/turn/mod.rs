//! One turn, from `Prepare` to its capture. It runs in a task of its own, which calls only look in on.
//!
//! The agent's processes run from the end of its preparation until the harness answers. Then they are frozen, or
//! killed if the turn failed, and only then does the outcome show.

mod attachments;
mod capture;
mod environment;
mod git;
mod prepare;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use cairn_shared::limits::LISTED_ITEMS;
use cairn_shared::proto::supervisor::v1::{Outcome, PrepareRequest};
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use tokio::sync::Notify;

use self::capture::Capture;
use self::prepare::{Prepared, RunningHarness};
use crate::checkpoint::Disk;
use crate::events::Events;
use crate::gateway::Gateway;
use crate::job::{Job, blocking, surviving};
use crate::layout;
use crate::process::{Reaper, tree};
use crate::resources::{self, Baseline};
use crate::sandbox::stale;

/// What lasts from one turn to the next.
pub struct Computer {
    pub disk: Arc<Mutex<Disk>>,
    pub reaper: Reaper,
    pub gateway: Gateway,
    pub idle_harness: Mutex<Option<RunningHarness>>,
}

pub struct Turn {
    pub run: String,
    pub events: Events,
    computer: Arc<Computer>,
    preparation: Job,
    go: Notify,
    completed: OnceLock<Completed>,
    capture: Mutex<Option<Arc<Capture>>>,
}

/// What a capture needs to know.
#[derive(Clone)]
struct Completed {
    native_root: PathBuf,
    frozen: Vec<u32>,
}

impl Turn {
    pub fn begin(computer: Arc<Computer>, request: PrepareRequest) -> Arc<Self> {
        let (report_prepared, preparation) = Job::pending();
        let turn = Arc::new(Self {
            run: request.run.clone(),
            events: Events::new(),
            computer,
            preparation,
            go: Notify::new(),
            completed: OnceLock::new(),
            capture: Mutex::default(),
        });
        tokio::spawn(turn.clone().run(request, report_prepared));
        turn
    }

    pub async fn prepared(&self) -> Result<(), Failure> {
        self.preparation.result().await
    }

    pub async fn start(&self) -> Result<(), Failure> {
        self.prepared().await.map(|()| self.go.notify_one())
    }

    /// The capture of this name, which begins now and replaces any other if it is new.
    pub fn capture(&self, name: &str, full: bool) -> Result<Arc<Capture>, Failure> {
        let completed = self.completed.get().ok_or_else(|| stale("holds no completed turn"))?;
        let mut current = lock(&self.capture);
        if let Some(replaced) = current.take_if(|capture| capture.name != name) {
            replaced.abandon();
        }
        let begin = || Capture::begin(name, self.computer.disk.clone(), completed.clone(), full);
        Ok(current.get_or_insert_with(begin).clone())
    }

    pub fn is_captured(&self) -> bool {
        lock(&self.capture).as_ref().is_some_and(|capture| capture.has_succeeded())
    }

    async fn run(self: Arc<Self>, request: PrepareRequest, report_prepared: impl FnOnce(Result<(), Failure>)) {
        let baseline = Baseline::take();
        let prepared = match surviving(prepare::prepare(&self.computer, request)).await {
            Ok(prepared) => prepared,
            Err(failure) => return report_prepared(Err(self.fail(baseline.explain(failure)).await)),
        };
        report_prepared(Ok(()));
        self.go.notified().await;
        match surviving(self.execute(prepared)).await {
            Ok(outcome) => self.events.finish(&resources::full_places(), outcome),
            Err(failure) => _ = self.fail(baseline.explain(failure)).await,
        }
    }

    async fn execute(&self, prepared: Prepared) -> Result<Outcome, Failure> {
        let Prepared { mut running, prompt, timeout } = prepared;
        let turn = running.harness.take_turn(&prompt, &self.events);
        let answer = tokio::time::timeout(timeout, turn).await.map_err(|_| timed_out(timeout))??;

        let own_session = running.harness.session();
        let (frozen, left_processes) = blocking(move || {
            let frozen = tree::freeze().map_err(Failure::internal)?;
            let left = frozen.iter().filter(|process| own_session.is_none() || process.session != own_session);
            let commands = left.take(LISTED_ITEMS).map(tree::Process::command).collect();
            Ok((frozen.iter().map(|process| process.pid.as_raw_pid().unsigned_abs()).collect(), commands))
        })
        .await?;
        self.computer.gateway.close_connections();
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
        *lock(&self.computer.idle_harness) = Some(running);
        Ok(outcome)
    }

    /// Nothing of a failed turn may go on having effects.
    async fn fail(&self, failure: Failure) -> Failure {
        if let Err(survivor) = blocking(|| tree::kill_all().map_err(Failure::internal)).await {
            eprintln!("cairn-supervisor: {survivor}");
        }
        self.computer.gateway.close_connections();
        self.events.finish(&[], Outcome { error: Some(failure.clone().into()), ..Outcome::default() });
        failure
    }
}

fn timed_out(timeout: Duration) -> Failure {
    Reason::TurnTimeout
        .because(format!("the turn did not end within {timeout:?}; ask for less, or raise the agent's timeout"))
}
