//! The `Restore` RPC: passes numbered batches of objects to a restore that runs in the background.
//!
//! One blocking task owns the [`Disk`] for the whole restore, and receives the batches through a short channel, which
//! holds the coordinator back when the disk is slower. The calls own only the count of batches accepted so far. A
//! coordinator that loses its connection sends a batch again, and each is still applied exactly once:
//!
//! - A repeat of an accepted batch is ignored. If it is the last batch, the call waits for the restore's result again.
//! - A call that is cancelled while it waits for room in the channel has neither queued nor counted its batch.
//! - Concurrent calls take turns on a lock, so a repeat cannot overtake its original.
//!
//! A gap in the numbers fails with `sandbox_stale`, and so does a turn on a sandbox whose restore has not succeeded.

use std::sync::{Arc, Mutex};

use cairn_shared::Failure;
use cairn_shared::format::{Object, Roots};
use cairn_shared::proto::supervisor::v1::RestoreRequest;
use cairn_shared::sync::lock;
use tokio::sync::mpsc;

use crate::checkpoint::Disk;
use crate::failure::stale;
use crate::job::{Job, blocking};
use crate::layout;

const BATCHES_AHEAD: usize = 4;

pub struct Restore {
    intake: tokio::sync::Mutex<Intake>,
    job: Job,
}

struct Intake {
    /// The sequence number of the last batch that was accepted.
    taken: u64,
    /// Dropped after the last batch, which tells the background task that no more will come.
    batches: Option<mpsc::Sender<Vec<Object>>>,
}

impl Restore {
    /// Starts the background task from the first request's roots. The caller must still pass that request to `take`.
    pub fn begin(disk: Arc<Mutex<Disk>>, first: &mut RestoreRequest) -> Result<Self, Failure> {
        let roots = first
            .roots
            .take()
            .filter(|_| first.sequence == 1)
            .ok_or_else(|| stale("did not receive the first batch of its restore"))?;
        let (roots, native) = (Roots::try_from(roots)?, layout::native_root(first.harness.parse()?));
        let (batches, mut arrivals) = mpsc::channel(BATCHES_AHEAD);
        let job = Job::spawn(blocking(move || {
            std::fs::create_dir_all(&native).map_err(Failure::internal)?;
            lock(&disk).restore(&native, &roots, std::iter::from_fn(move || arrivals.blocking_recv()))
        }));
        Ok(Self { intake: tokio::sync::Mutex::new(Intake { taken: 0, batches: Some(batches) }), job })
    }

    pub async fn take(&self, request: RestoreRequest) -> Result<(), Failure> {
        let mut intake = self.intake.lock().await;
        if request.sequence > intake.taken {
            let batches = intake.batches.as_ref().filter(|_| request.sequence == intake.taken + 1);
            let batches = batches.ok_or_else(|| stale("received a restore batch out of order"))?;
            let objects = request.objects.into_iter().map(Object::try_from).collect::<Result<_, _>>()?;
            // If the task has stopped receiving, its result says why.
            if batches.send(objects).await.is_err() {
                self.job.result().await?;
            }
            intake.taken = request.sequence;
            intake.batches.take_if(|_| request.last);
        }
        match (request.last, &intake.batches) {
            (false, _) => Ok(()),
            (true, None) => self.job.result().await,
            (true, Some(_)) => Err(stale("was sent two different restores")),
        }
    }

    pub fn is_running(&self) -> bool {
        self.job.peek().is_none()
    }

    pub fn has_succeeded(&self) -> bool {
        self.job.peek() == Some(Ok(()))
    }
}
