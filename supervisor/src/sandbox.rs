//! The stages of a sandbox: a restore, and then one turn after another, or else one visit. A spare may first be given a
//! base and have its harness started, and is then restored again if its session needs other files.
//!
//! A new turn is accepted only if the restore succeeded, or the previous turn was captured. Otherwise the files are in
//! an unknown state, and the call fails with `sandbox_stale` so that the coordinator replaces the sandbox.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cairn_shared::Failure;
use cairn_shared::proto::supervisor::v1::{PrepareRequest, RestoreRequest, RestoreResponse, StartVisitRequest};
use cairn_shared::sync::lock;

use crate::capture::Capture;
use crate::checkpoint::Disk;
use crate::failure::stale;
use crate::gateway::Gateway;
use crate::interaction::client_tools::ClientTools;
use crate::job::{Job, catch_panic};
use crate::process::{LinkCounter, Reaper};
use crate::restore::Restore;
use crate::turn::{self, SandboxState, Turn};
use crate::visit::Visit;
use crate::{layout, resources};

pub struct Sandbox {
    state: Arc<SandboxState>,
    stage: Mutex<Stage>,
    /// Whether the coordinator has called `Park` since the current turn ended.
    is_idle: AtomicBool,
}

#[derive(Clone)]
enum Stage {
    New,
    Restore(Arc<Restore>),
    /// The harness is started, or starting, before it has a turn.
    Harness(Arc<Job>),
    Turn(Arc<Turn>),
    Visit(Arc<Visit>),
}

impl Stage {
    /// Whether no turn or visit has begun, and all else has succeeded.
    fn is_unused(&self) -> bool {
        match self {
            Self::New => true,
            Self::Restore(restore) => restore.has_succeeded(),
            Self::Harness(job) => job.peek() == Some(Ok(())),
            Self::Turn(_) | Self::Visit(_) => false,
        }
    }
}

impl Sandbox {
    pub fn new() -> io::Result<Self> {
        // A failure is not fatal: without the count, more captures scan.
        let links = LinkCounter::start().ok();
        let state = SandboxState {
            disk: Arc::new(Mutex::new(Disk::new(layout::WORKSPACE.into(), layout::HOME.into(), links))),
            reaper: Reaper::start()?,
            gateway: Gateway::bind()?,
            client_tools: ClientTools::listen()?,
            idle_harness: Mutex::default(),
            start_session: Default::default(),
        };
        Ok(Self { state: Arc::new(state), stage: Mutex::new(Stage::New), is_idle: AtomicBool::new(false) })
    }

    pub fn gateway(&self) -> &Gateway {
        &self.state.gateway
    }

    pub async fn restore(&self, mut request: RestoreRequest) -> Result<RestoreResponse, Failure> {
        let restore = {
            let mut stage = lock(&self.stage);
            let restore = match &*stage {
                Stage::Restore(restore) if restore.name == request.name => restore.clone(),
                unused if unused.is_unused() => Arc::new(Restore::begin(self.state.clone(), &mut request)?),
                _ => return Err(stale("has been used, so nothing can be restored into it")),
            };
            *stage = Stage::Restore(restore.clone());
            restore
        };
        restore.take(request).await
    }

    async fn start_harness(&self, request: PrepareRequest) -> Result<(), Failure> {
        let job = {
            let (mut stage, state) = (lock(&self.stage), self.state.clone());
            let job = match &*stage {
                Stage::Harness(job) => job.clone(),
                unused if unused.is_unused() => Job::spawn(catch_panic(turn::start_early(state, request))).into(),
                _ => return Err(stale("has been used")),
            };
            *stage = Stage::Harness(job.clone());
            job
        };
        job.result().await
    }

    /// Begins a turn and waits until it is ready for `Start`. A repeated call for the same run joins the same turn.
    pub async fn prepare(&self, request: PrepareRequest) -> Result<(), Failure> {
        if request.harness_only {
            return self.start_harness(request).await;
        }
        let turn = {
            let mut stage = lock(&self.stage);
            let turn = match &*stage {
                Stage::Turn(turn) if turn.run == request.run => turn.clone(),
                Stage::Turn(turn) if !turn.can_be_continued() => {
                    return Err(stale("holds a turn that was not committed"));
                }
                Stage::Restore(restore) if !restore.has_succeeded() => return Err(stale("is only partly restored")),
                Stage::Harness(job) if job.peek() != Some(Ok(())) => return Err(stale("has no working harness")),
                Stage::Visit(_) => return Err(stale("belongs to a visit")),
                _ => {
                    self.is_idle.store(false, Ordering::Relaxed);
                    Turn::begin(self.state.clone(), request)
                }
            };
            *stage = Stage::Turn(turn.clone());
            turn
        };
        turn.prepared().await
    }

    pub fn turn(&self, run: &str) -> Result<Arc<Turn>, Failure> {
        match &*lock(&self.stage) {
            Stage::Turn(turn) if turn.run == run => Ok(turn.clone()),
            _ => Err(stale(&format!("does not hold the run {run}"))),
        }
    }

    /// Begins a visit and waits until its command is running. A repeated call joins the same visit.
    pub async fn start_visit(&self, request: StartVisitRequest) -> Result<(), Failure> {
        let visit = {
            let mut stage = lock(&self.stage);
            let visit = match &*stage {
                Stage::Visit(visit) => visit.clone(),
                Stage::Restore(restore) if restore.has_succeeded() => Visit::begin(self.state.clone(), request),
                _ => return Err(stale("is not newly restored")),
            };
            *stage = Stage::Visit(visit.clone());
            visit
        };
        visit.started().await
    }

    pub fn visit(&self) -> Result<Arc<Visit>, Failure> {
        match &*lock(&self.stage) {
            Stage::Visit(visit) => Ok(visit.clone()),
            _ => Err(stale("has no visit")),
        }
    }

    /// The attempt with this name to capture the turn of `run`, or the visit if `run` is empty.
    pub fn capture(&self, run: &str, name: &str, full: bool) -> Result<Arc<Capture>, Failure> {
        if run.is_empty() {
            self.visit()?.captures.attempt(name, full)
        } else {
            self.turn(run)?.captures.attempt(name, full)
        }
    }

    /// Handles `Park`: if the turn has ended, the sandbox no longer counts as busy. Returns the memory in use.
    pub fn mark_idle(&self) -> u64 {
        if let Stage::Turn(turn) = &*lock(&self.stage) {
            self.is_idle.store(turn.channels.events.is_finished(), Ordering::Relaxed);
        }
        resources::memory_bytes()
    }

    pub fn is_busy(&self) -> bool {
        match &*lock(&self.stage) {
            Stage::New => false,
            Stage::Restore(restore) => restore.is_running(),
            Stage::Harness(job) => job.peek().is_none(),
            Stage::Turn(_) => !self.is_idle.load(Ordering::Relaxed),
            Stage::Visit(_) => true,
        }
    }
}
