//! Feeds numbered batches to a restore that runs in the background, taking each exactly once.

use std::sync::{Arc, Mutex};

use cairn_shared::Failure;
use cairn_shared::format::{Object, Roots};
use cairn_shared::proto::supervisor::v1::RestoreRequest;
use cairn_shared::sync::lock;
use tokio::sync::mpsc;

use crate::checkpoint::Disk;
use crate::job::{Job, blocking};
use crate::layout;
use crate::sandbox::stale;

const BATCHES_AHEAD: usize = 4;

pub struct Restore {
    intake: tokio::sync::Mutex<Intake>,
    job: Job,
}

struct Intake {
    taken: u64,
    /// `None` after the last batch.
    batches: Option<mpsc::Sender<Vec<Object>>>,
}

impl Restore {
    pub fn begin(disk: Arc<Mutex<Disk>>, first: &mut RestoreRequest) -> Result<Self, Failure> {
        let roots = first.roots.take().filter(|_| first.sequence == 1).ok_or_else(|| stale("missed a first batch"))?;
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
            let batches = batches.ok_or_else(|| stale("got a batch out of order"))?;
            let objects = request.objects.into_iter().map(Object::try_from).collect::<Result<_, _>>()?;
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
