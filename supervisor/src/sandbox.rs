//! A sandbox's life: at most one restore, then one turn after another for as long as each is captured.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cairn_shared::proto::supervisor::v1::{PrepareRequest, RestoreRequest};
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};

use crate::checkpoint::Disk;
use crate::gateway::Gateway;
use crate::process::Reaper;
use crate::restore::Restore;
use crate::turn::{Computer, Turn};
use crate::{layout, resources};

pub struct Sandbox {
    computer: Arc<Computer>,
    stage: Mutex<Stage>,
    is_parked: AtomicBool,
}

#[derive(Clone)]
enum Stage {
    New,
    Restore(Arc<Restore>),
    Turn(Arc<Turn>),
}

impl Sandbox {
    pub fn new() -> io::Result<Self> {
        let computer = Computer {
            disk: Arc::new(Mutex::new(Disk::new(layout::WORKSPACE.into(), layout::HOME.into()))),
            reaper: Reaper::start()?,
            gateway: Gateway::bind()?,
            idle_harness: Mutex::default(),
        };
        Ok(Self { computer: Arc::new(computer), stage: Mutex::new(Stage::New), is_parked: AtomicBool::new(false) })
    }

    pub fn gateway(&self) -> &Gateway {
        &self.computer.gateway
    }

    pub async fn restore(&self, mut request: RestoreRequest) -> Result<(), Failure> {
        let restore = {
            let mut stage = lock(&self.stage);
            let restore = match &*stage {
                Stage::New => Arc::new(Restore::begin(self.computer.disk.clone(), &mut request)?),
                Stage::Restore(restore) => restore.clone(),
                Stage::Turn(_) => return Err(stale("has had a turn, so nothing can be restored into it")),
            };
            *stage = Stage::Restore(restore.clone());
            restore
        };
        restore.take(request).await
    }

    pub async fn prepare(&self, request: PrepareRequest) -> Result<(), Failure> {
        let turn = {
            let mut stage = lock(&self.stage);
            let turn = match &*stage {
                Stage::Turn(turn) if turn.run == request.run => turn.clone(),
                Stage::Turn(turn) if !turn.is_captured() => return Err(stale("holds a turn that was not committed")),
                Stage::Restore(restore) if !restore.has_succeeded() => return Err(stale("is only partly restored")),
                _ => {
                    self.is_parked.store(false, Ordering::Relaxed);
                    Turn::begin(self.computer.clone(), request)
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

    /// Returns the memory in use.
    pub fn park(&self) -> u64 {
        if let Stage::Turn(turn) = &*lock(&self.stage) {
            self.is_parked.store(turn.events.is_finished(), Ordering::Relaxed);
        }
        resources::memory_bytes()
    }

    pub fn is_busy(&self) -> bool {
        match &*lock(&self.stage) {
            Stage::New => false,
            Stage::Restore(restore) => restore.is_running(),
            Stage::Turn(_) => !self.is_parked.load(Ordering::Relaxed),
        }
    }
}

pub fn stale(fault: &str) -> Failure {
    Reason::SandboxStale.because(format!("the sandbox {fault}; the session needs a new one"))
}
