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
//! A restore of only the difference goes in rounds. The reply to each round's last batch says what the next must bring.
//!
//! A gap in the numbers fails with `sandbox_stale`, and so does a turn on a sandbox whose restore has not succeeded.

use std::path::Path;
use std::sync::Arc;

use cairn_shared::format::{Digest, Object, Roots, is_valid_name};
use cairn_shared::proto::supervisor::v1::{RestoreRequest, RestoreResponse};
use cairn_shared::sync::lock;
use cairn_shared::{Failure, layer};
use tokio::sync::{mpsc, watch};

use crate::checkpoint::Supplier;
use crate::failure::stale;
use crate::job::{Job, blocking};
use crate::layout;
use crate::turn::SandboxState;

const BATCHES_AHEAD: usize = 4;

pub struct Restore {
    pub name: String,
    intake: tokio::sync::Mutex<Intake>,
    /// The number of the latest round, and the objects that it must bring.
    wanted: watch::Receiver<(u64, Vec<Digest>)>,
    job: Job,
}

struct Intake {
    /// The sequence number of the last batch that was accepted.
    taken: u64,
    /// Whether that batch was marked as the last of its round.
    has_round_ended: bool,
    /// How many batches were so marked.
    ended_rounds: u64,
    /// `None` ends a round.
    batches: mpsc::Sender<Option<Vec<Object>>>,
    only_difference: bool,
}

/// The background task's end of the two channels.
struct Arrivals {
    batches: mpsc::Receiver<Option<Vec<Object>>>,
    wanted: watch::Sender<(u64, Vec<Digest>)>,
}

impl Supplier for Arrivals {
    fn ask(&mut self, wanted: &[Digest]) {
        self.wanted.send_modify(|(round, digests)| (*round, *digests) = (*round + 1, wanted.to_vec()));
    }

    fn receive(&mut self) -> Option<Vec<Object>> {
        self.batches.blocking_recv().flatten()
    }
}

impl Restore {
    /// Starts the background task from the first request. The caller must still pass that request to `take`.
    pub fn begin(state: Arc<SandboxState>, first: &mut RestoreRequest) -> Result<Self, Failure> {
        let (only_difference, secrets) = (first.only_difference, [first.open_layer.clone(), first.fill_layer.clone()]);
        if first.sequence != 1 || (first.roots.is_none() && first.open_layer.is_empty()) {
            return Err(stale("did not receive the first batch of its restore"));
        }
        if secrets.iter().any(|secret| !secret.is_empty() && !is_valid_name(secret.as_bytes())) {
            return Err(Failure::internal("a layer's secret is not a valid folder name"));
        }
        let (roots, native) =
            (first.roots.take().map(Roots::try_from).transpose()?, layout::native_root(first.harness.parse()?));
        let ((batches, arrived), (ask, wanted)) = (mpsc::channel(BATCHES_AHEAD), watch::channel(Default::default()));
        let mut arrivals = Arrivals { batches: arrived, wanted: ask };
        let job = Job::spawn(blocking(move || {
            state.end_early_harness()?;
            std::fs::create_dir_all(&native).map_err(Failure::internal)?;
            let (mut disk, volume, [open_layer, fill_layer]) = (lock(&state.disk), Path::new(layer::MOUNT), secrets);
            if !open_layer.is_empty() {
                disk.open_layer(volume, &open_layer)?;
            }
            let Some(roots) = roots else { return Ok(()) };
            if only_difference {
                return disk.restore_difference(&native, &roots, &mut arrivals);
            }
            let batches = std::iter::from_fn(move || arrivals.receive()).fuse();
            if fill_layer.is_empty() {
                disk.restore(&native, &roots, batches)
            } else {
                disk.fill_layer(volume, &fill_layer, &roots, batches)
            }
        }));
        let intake = Intake { taken: 0, has_round_ended: false, ended_rounds: 0, batches, only_difference };
        Ok(Self { name: first.name.clone(), intake: tokio::sync::Mutex::new(intake), wanted, job })
    }

    pub async fn take(&self, request: RestoreRequest) -> Result<RestoreResponse, Failure> {
        let mut intake = self.intake.lock().await;
        if request.sequence > intake.taken {
            if request.sequence != intake.taken + 1 || (intake.has_round_ended && !intake.only_difference) {
                return Err(stale("received a restore batch out of order"));
            }
            let objects = request.objects.into_iter().map(Object::try_from).collect::<Result<_, _>>()?;
            // Nothing has been asked for before the first reply.
            if !intake.only_difference || request.sequence > 1 {
                match intake.batches.reserve_many(2).await {
                    Ok(room) => room
                        .zip([Some(objects)].into_iter().chain(request.last.then_some(None)))
                        .for_each(|(room, it)| room.send(it)),
                    // The task has stopped receiving, and its result says why.
                    Err(_) => self.job.result().await?,
                }
            }
            (intake.taken, intake.has_round_ended) = (request.sequence, request.last);
            intake.ended_rounds += u64::from(request.last);
        }
        match (request.last, intake.has_round_ended) {
            (false, _) => Ok(RestoreResponse::default()),
            (true, true) => self.wanted_after(intake.ended_rounds).await,
            (true, false) => Err(stale("was sent two different restores")),
        }
    }

    /// Waits until the task asks for that round, or ends.
    async fn wanted_after(&self, ended_rounds: u64) -> Result<RestoreResponse, Failure> {
        let to_wire = |digests: &[Digest]| digests.iter().map(|digest| digest.0.to_vec()).collect();
        let wanted = self.wanted.clone().wait_for(|(round, _)| *round == ended_rounds).await.map(|it| to_wire(&it.1));
        match wanted {
            Ok(wanted) => Ok(RestoreResponse { wanted }),
            Err(_) => self.job.result().await.map(|()| RestoreResponse::default()),
        }
    }

    pub fn is_running(&self) -> bool {
        self.job.peek().is_none()
    }

    pub fn has_succeeded(&self) -> bool {
        self.job.peek() == Some(Ok(()))
    }
}
