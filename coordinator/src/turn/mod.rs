//! One turn, from its claim to its commit.
//!
//! Until the prompt is recorded, any failure may be retried in a new sandbox. After that the run stays with its
//! sandbox: whoever holds the lease reattaches to it, or the run fails.

mod capture;
mod execute;
mod log;
mod prepare;
mod restore;
mod settings;
mod trial;
mod tunnel;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_shared::proto::v1::{self, Phase, RunState};
use cairn_shared::{Failure, Reason};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::Instant;
use tracing::{info, warn};

use self::capture::Captured;
use self::log::Log;
use self::tunnel::Tunnels;
use crate::coordinator::Coordinator;
use crate::db::{Claimed, Commit, Completion, Lease, NewCheckpoint, PinScope, Signal, persist};
use crate::failpoint;
use crate::gateway::Notice;
use crate::sandbox::{Sandbox, lost};
use crate::submission::repository_for;

/// How often a run is begun before a fault that might pass fails it.
const ATTEMPTS: i32 = 4;
/// A cancellation is noticed within this even if its signal is lost.
const RENEW_EVERY: Duration = Duration::from_millis(750);
/// A supervisor holds a read for seconds when it has nothing to say. One that does not is asked no faster than this.
const EMPTY_READ_INTERVAL: Duration = Duration::from_millis(100);

struct Turn {
    coordinator: Arc<Coordinator>,
    claimed: Claimed,
    log: Log,
    tunnels: Tunnels,
    /// The phase in progress, and when it began.
    phase: (Phase, Instant),
    /// The replica's trial slot, while this run has it.
    trial: Mutex<Option<OwnedSemaphorePermit>>,
}

/// A sandbox to pause, once the turn has given up its worker slot.
pub struct Parked {
    pub sandbox: Sandbox,
    pub epoch: i64,
}

/// Why a turn did not commit.
enum Halt {
    Failed(Failure),
    Stopping,
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

#[tracing::instrument(name = "turn", skip_all, fields(
    session = %claimed.session.name, run = %claimed.run.name, generation = tracing::field::Empty,
))]
pub async fn take(coordinator: Arc<Coordinator>, claimed: Claimed) -> Option<Parked> {
    let log =
        Log::start(coordinator.db.clone(), claimed.lease, claimed.progress, coordinator.config.limits.output_size);
    let phase = (Phase::Queued, Instant::now());
    let mut turn = Turn { coordinator, claimed, log, tunnels: Tunnels::default(), phase, trial: Mutex::default() };
    match turn.run().await {
        Ok(sandbox) => {
            let is_warm = !turn.claimed.agent.warm.0.is_zero();
            return is_warm.then_some(Parked { sandbox, epoch: turn.claimed.lease.epoch });
        }
        Err(halt) => match turn.give_up(halt).await {
            Ok(()) => {}
            Err(failure) if failure.reason == Reason::Superseded => info!("the run was cancelled or taken over"),
            Err(failure) => warn!(%failure, "leaving the run to the session's next owner"),
        },
    }
    None
}

impl Turn {
    async fn run(&mut self) -> Result<Sandbox, Halt> {
        let (coordinator, lease, tunnels) = (self.coordinator.clone(), self.claimed.lease, self.tunnels.clone());
        let interrupted = async || {
            tokio::select! {
                () = hold(&coordinator, &lease) => Halt::Failed(Reason::Superseded.because("the lease is lost")),
                () = tunnels.drained(&coordinator.stopping, coordinator.config.drain.0) => Halt::Stopping,
            }
        };
        let (sandbox, executed) = tokio::select! {
            executed = self.run_harness() => executed?,
            halt = interrupted() => return Err(halt),
        };
        let mut scope = PinScope::Upload;
        loop {
            let captured = tokio::select! {
                captured = self.capture(&sandbox, &executed, scope) => captured?,
                halt = interrupted() => return Err(halt),
            };
            // Nothing interrupts a commit: the lease also ends when it succeeds, and only its result tells which it was.
            let renew = async {
                hold(&coordinator, &lease).await;
                std::future::pending().await
            };
            let commit = tokio::select! { commit = self.commit(&captured) => commit?, never = renew => never };
            match commit {
                Commit::Done => return Ok(sandbox),
                // The second capture keeps the collector out, so that it cannot lose the same race.
                Commit::Collected => scope = PinScope::Lineage,
                Commit::NewDamage(damage) => (self.claimed.damage, self.claimed.has_new_damage) = (damage, true),
            }
        }
    }

    /// Gets a sandbox, gives its harness the prompt and follows it to the end, with the gateway open meanwhile.
    async fn run_harness(&mut self) -> Result<(Sandbox, execute::Executed), Failure> {
        self.begin_trial().await?;
        failpoint::hit("after_claim").await?;
        let Claimed { agent, submission, session, run, .. } = &self.claimed;
        let head = session.head.as_ref().map(|head| &head.manifest);
        let repository = match run.prompted {
            true => self.claimed.repository.clone(),
            false => repository_for(agent, submission.repository.as_ref(), head)?,
        };
        let (notices, heard) = mpsc::channel(64);
        let route = self.coordinator.gateway.route(agent, repository.as_ref(), notices)?;
        let log = self.log.clone();
        let work = async {
            let (sandbox, serving, repository) = match self.claimed.run.prompted {
                true => {
                    let sandbox = self.reattach().await?;
                    let serving = self.tunnels.serve(&sandbox.link, self.claimed.lease.epoch, &route);
                    (sandbox, serving, repository)
                }
                false => self.prepare(&route, repository).await?,
            };
            let conversation = self.execute(&sandbox, serving).await?;
            Ok((sandbox, execute::Executed { conversation, repository }))
        };
        tokio::select! {
            biased;
            fatal = listen(heard, &log) => Err(fatal),
            executed = work => executed,
        }
    }

    async fn reattach(&mut self) -> Result<Sandbox, Failure> {
        self.coordinator.metrics.takeovers.inc();
        let stored = self.claimed.sandbox.as_ref().ok_or_else(|| lost("it was retired"))?;
        tracing::Span::current().record("generation", stored.generation);
        info!("taking over a turn in progress");
        let sandbox = self.coordinator.sandboxes.wake(stored).await?;
        self.phase = (Phase::Executing, Instant::now());
        self.log.status(Phase::Executing, "a coordinator has taken the turn over").await;
        Ok(sandbox)
    }

    async fn commit(&mut self, captured: &Captured) -> Result<Commit, Failure> {
        self.end_phase();
        let Claimed { lease, run, session, agent, damage, .. } = &self.claimed;
        let Captured { reader, manifest, stored_bytes, changed_files } = captured;
        let completion = Completion {
            run,
            parent: session.head.as_ref(),
            checkpoint: NewCheckpoint {
                pin: reader.pin(),
                manifest,
                stored_bytes: *stored_bytes,
                changed_files: *changed_files,
            },
            keep_checkpoints: agent.keep_checkpoints,
            warm: agent.warm.0,
            damage_seen: *damage,
        };
        let commit = persist(|| async {
            failpoint::hit("before_commit").await?;
            let commit = self.coordinator.db.commit(lease, &completion).await?;
            failpoint::hit("after_commit").await.map(|()| commit)
        });
        let commit = commit.await?;
        if commit == Commit::Done {
            info!(stored_bytes, changed_files, "completed");
            self.coordinator.metrics.stored_bytes.inc_by(*stored_bytes);
            self.coordinator.metrics.count_run(&run.summary, RunState::Completed);
            self.coordinator.sandboxes.replace_spare();
        }
        Ok(commit)
    }

    /// Hands the run over, leaves it for another attempt, or fails it. All three are fenced.
    async fn give_up(&mut self, halt: Halt) -> Result<(), Failure> {
        let (coordinator, lease) = (self.coordinator.clone(), self.claimed.lease);
        let Halt::Failed(failure) = halt else {
            info!("handing the run over");
            let _ = self.log.flush().await;
            return persist(|| coordinator.db.hand_over(&lease)).await;
        };
        let (attempts, reason) = (self.claimed.run.summary.attempts, failure.reason);
        if !self.claimed.run.prompted && may_heal(reason) && attempts < ATTEMPTS {
            info!(%reason, attempts, "trying again");
            self.log.status(self.phase.0, &format!("{failure}; trying again")).await;
            let _ = self.log.flush().await;
            let wait = Duration::from_millis(250 << attempts.max(0));
            return persist(|| coordinator.db.retry_later(&lease, wait)).await;
        }
        self.end_phase();
        let run = &mut self.claimed.run;
        run.summary = v1::Run { error: Some(failure.into()), stop_reason: 0, ..run.summary.clone() };
        let _ = self.log.flush().await;
        failpoint::hit("before_fail").await?;
        persist(|| coordinator.db.fail(&lease, run)).await?;
        // Only the reason: a message can quote the agent's output, and so the prompt.
        warn!(%reason, "failed");
        coordinator.metrics.count_failure(reason);
        coordinator.metrics.count_run(&run.summary, RunState::Failed);
        failpoint::hit("after_fail").await
    }

    async fn enter(&mut self, phase: Phase) {
        self.end_phase();
        self.phase.0 = phase;
        self.log.status(phase, "").await;
    }

    fn end_phase(&mut self) {
        let (phase, began) = std::mem::replace(&mut self.phase, (Phase::Unspecified, Instant::now()));
        let took = if phase == Phase::Queued { self.claimed.queued_for } else { began.elapsed() };
        if phase != Phase::Unspecified {
            self.claimed.run.summary.phases.push(v1::PhaseTime { phase: phase.into(), duration: took.try_into().ok() });
        }
    }
}

/// Renews the lease, and returns when it is lost.
async fn hold(coordinator: &Coordinator, lease: &Lease) {
    let mut fenced = coordinator.db.subscribe(Signal::Fenced(lease.session_id));
    loop {
        fenced.wait(RENEW_EVERY.min(coordinator.config.lease.0 / 4)).await;
        if coordinator.db.renew(lease).await == Ok(false) {
            return;
        }
    }
}

/// Logs what the gateway has to say, and returns if it fails the run.
async fn listen(mut notices: mpsc::Receiver<Notice>, log: &Log) -> Failure {
    while let Some(notice) = notices.recv().await {
        match notice {
            Notice::Status(message) => log.status(Phase::Executing, &message).await,
            Notice::HostRefused(refusal) => log.note(v1::event::Kind::HostRefused(refusal)).await,
            Notice::Fatal(failure) => return failure,
        }
    }
    std::future::pending().await
}

fn may_heal(reason: Reason) -> bool {
    use Reason::*;
    matches!(
        reason,
        DatabaseUnavailable
            | HarnessCrashed
            | ProviderUnavailable
            | RepositoryUnreachable
            | SandboxLost
            | SandboxStale
            | SandboxUnreachable
    )
}
