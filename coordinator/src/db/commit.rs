//! The transactions that end a run: commit, failure and cancellation.
//!
//! The lease holder commits or fails a run, and any replica may cancel it. Each of the three is one transaction that
//! begins by locking the session's row, and that raises the session's epoch if the run had begun. The races are:
//!
//! - **A commit against a cancel or a takeover.** Whichever gets the lock first wins. A commit that comes second finds
//!   another epoch and writes nothing. A cancel that comes second finds the run finished and leaves it so.
//! - **A commit whose reply is lost.** The holder repeats it, and finds another epoch because its own commit raised it.
//!   It then reads the run, and recognises its own commit by the manifest's digest.
//! - **A commit against the garbage collector.** Both lock the lineage's row. If a sweep dropped anything during the
//!   upload, the commit checks that every object it reused is still held. If not, it writes nothing and the turn
//!   captures again.
//! - **A commit against a reader that finds damage.** Recording damage raises a counter in the same row. A commit that
//!   finds it raised writes nothing, and the turn captures everything again, which replaces the damaged objects.

use std::time::{Duration, SystemTime};

use cairn_shared::Reason;
use cairn_shared::format::{Digest, Kind};
use cairn_shared::turn::StopReason;

use super::{Action, Database, Lease, NewCheckpoint, NewSalvage, Signal, Tx, one, sql, stored};
use crate::db::{DbError, DbErrorKind};
use crate::model::{
    Amounts, Build, Checkpoint, CheckpointName, DamageCount, Run, RunFailure, RunState, TurnNumber, Work,
};

/// All that one commit publishes.
pub struct Completion<'a> {
    pub run: &'a Run<Work>,
    pub stop_reason: StopReason,
    pub parent: Option<&'a Checkpoint>,
    pub checkpoint: NewCheckpoint<'a>,
    pub keep_checkpoints: u32,
    /// How long to keep the sandbox warm. Zero retires it.
    pub warm: Duration,
    /// The lineage's damage count as the turn knew it when it captured.
    pub damage_seen: DamageCount,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Commit {
    Done,
    /// Nothing was written, because the collector has dropped objects that the upload relied on, or may have. The
    /// capture must be repeated.
    Collected,
    /// Nothing was written, because the lineage's damage count has risen to this. The capture must be repeated in full.
    NewDamage(DamageCount),
}

impl Database {
    /// Stores the run's result and its checkpoint, moves the head and ends the lease, in one transaction. It is safe to
    /// repeat after a lost reply.
    pub async fn commit(&self, lease: &Lease, completion: &Completion<'_>) -> Result<Commit, DbError> {
        let mut tx = match self.begin_fenced(lease).await {
            Err(error) if error.kind == DbErrorKind::LeaseLost => {
                let run = self.refresh(completion.run).await.map_err(|other| match other.kind {
                    DbErrorKind::RunNotFound => error.clone(),
                    _ => other,
                })?;
                let mine = Digest::of(Kind::Manifest, &completion.checkpoint.manifest.encode());
                let is_mine = run.state.checkpoint().is_some_and(|stored| stored.digest == mine);
                return if is_mine { Ok(Commit::Done) } else { Err(error) };
            }
            other => other?,
        };
        match tx.hold_packs(completion.checkpoint.pin).await? {
            None => return Ok(Commit::Collected),
            Some(damage) if damage != completion.damage_seen => return Ok(Commit::NewDamage(damage)),
            Some(_) => {}
        }
        let session_id = lease.session_id;
        let turn = tx.advance_head(session_id, completion.keep_checkpoints, Some(completion.damage_seen)).await?;
        let checkpoint = tx.insert_checkpoint(session_id, turn, completion.parent, &completion.checkpoint).await?;

        let Completion { run, stop_reason, .. } = *completion;
        let (work, checkpoint, ended_at) = (run.state.clone(), Box::new(checkpoint), SystemTime::now());
        tx.finish(&mut run.with_state(RunState::Completed { work, stop_reason, checkpoint, ended_at })).await?;
        if completion.warm.is_zero() {
            tx.retire_sandbox_of(session_id).await?;
        } else {
            tx.keep_sandbox_warm(session_id, completion.warm).await?;
        }
        tx.end_lease(session_id, Duration::ZERO).await?;
        tx.commit().await?;
        Ok(Commit::Done)
    }

    /// Fails a run, and keeps its salvage if it has one. The head stays where it is. Returns false, having written
    /// nothing, if the salvage's data was collected or found damaged during its capture.
    pub async fn fail(
        &self,
        lease: &Lease,
        run: &Run<Work>,
        failure: &RunFailure,
        salvage: Option<&NewSalvage<'_>>,
    ) -> Result<bool, DbError> {
        let mut tx = self.begin_fenced(lease).await?;
        let salvage = match salvage {
            Some(new) if tx.hold_packs(new.checkpoint.pin).await? != Some(new.damage_seen) => return Ok(false),
            Some(new) => Some(Box::new(tx.insert_salvage(run, new).await?)),
            None => None,
        };
        // The prompt may have been recorded by a write whose reply was lost, so trust the row over `run`.
        let is_prompted = tx.refresh(run).await?.state.work().is_some_and(|stored| stored.is_prompted);
        let (work, head) = (Work { is_prompted, ..run.state.clone() }, tx.head_of(run).await?);
        let failed = RunState::Failed { work, failure: failure.clone(), salvage, head, ended_at: SystemTime::now() };
        tx.abandon(&mut run.with_state(failed)).await?;
        tx.commit().await.map(|()| true)
    }

    /// Cancels a run, from any replica. Returns the run, and whether it was this call that ended it.
    pub async fn cancel(&self, known: &Run) -> Result<(Run, bool), DbError> {
        self.cancel_if(known, |state| !state.is_finished()).await
    }

    /// Like `cancel`, for a run that has not left the queue.
    pub async fn cancel_if_queued(&self, known: &Run) -> Result<(Run, bool), DbError> {
        self.cancel_if(known, |state| matches!(state, RunState::Queued)).await
    }

    async fn cancel_if(&self, known: &Run, is_wanted: fn(&RunState) -> bool) -> Result<(Run, bool), DbError> {
        let mut tx = self.begin().await?;
        tx.lock_session_by_id(known.session_id).await?;
        let mut run = tx.refresh(known).await?;
        if !is_wanted(&run.state) {
            return Ok((run, false));
        }
        let (work, head) = (run.state.work().cloned(), tx.head_of(&run).await?);
        run.state = RunState::Cancelled { work, head, ended_at: SystemTime::now() };
        tx.abandon(&mut run).await?;
        let owner = one(tx.run(sql!("SELECT owner FROM runs WHERE id = $1", run.id)).await?)?.name("owner")?;
        let subject = format!("sessions/{}/runs/{}", run.session, run.name);
        tx.audit(Action::RunCancel, Some(&owner).filter(|owner| **owner != Build::owner()), &subject, "").await?;
        tx.commit().await?;
        Ok((run, true))
    }
}

impl Tx {
    async fn head_of<State>(&mut self, run: &Run<State>) -> Result<Option<CheckpointName>, DbError> {
        let session = one(self.run(sql!("SELECT head FROM sessions WHERE id = $1", run.session_id)).await?)?;
        Ok(session.get::<Option<TurnNumber>>("head")?.map(|turn| CheckpointName::of_turn(run.session.clone(), turn)))
    }

    /// Stores a failed or cancelled run. If it had begun, this also ends its lease and retires its sandbox.
    async fn abandon(&mut self, run: &mut Run) -> Result<(), DbError> {
        if let (used @ Amounts { requests: 1.., .. }, Some(work)) =
            (self.run_usage(run.id).await?, run.state.work_mut())
        {
            work.usage = Some(used.into());
        }
        self.finish(run).await?;
        // A failed run's agent stays the session's agent, since the next prompt is likely to be another try. That of a
        // cancelled run, or of one with the wrong harness for the conversation, does not.
        if !matches!(&run.state, RunState::Failed { failure, .. } if failure.reason != Reason::HarnessMismatch.name()) {
            self.withdraw_agent_of(run).await?;
        }
        if run.state.work().is_some() {
            self.retire_sandbox_of(run.session_id).await?;
            self.signal(Signal::Fenced(run.session_id));
            return self.end_lease(run.session_id, Duration::ZERO).await;
        }
        let idle = "UPDATE sessions SET due_at = NULL WHERE id = $1
                    AND NOT EXISTS (SELECT 1 FROM runs WHERE session_id = $1 AND state IN ('queued', 'running'))";
        self.run(sql!(idle, run.session_id)).await.map(drop)
    }

    /// Stores a run that has reached its final state, with its last events.
    async fn finish(&mut self, run: &mut Run) -> Result<(), DbError> {
        let mut events = super::events::ending(run, Vec::new());
        let update = "UPDATE runs SET state = $2, summary = $3, last_event = last_event + $4 WHERE id = $1
                      RETURNING last_event, EXISTS (SELECT 1 FROM requests WHERE run_id = $1 AND NOT is_settled) AS has_requests,
                          EXISTS (SELECT 1 FROM webhooks) AS has_webhooks,
                          EXISTS (SELECT 1 FROM firing_publications WHERE run_id = $1) AS is_published";
        let values = sql!(update, run.id, run.state.status().name(), stored::encode_run(run), events.len());
        let finished = one(self.run(values).await?)?;
        run.last_event = finished.get("last_event")?;
        if finished.get("has_requests")? {
            let resolutions = self.settle_all_requests(run.id).await?;
            run.last_event.0 += resolutions.len() as i64;
            self.run(sql!("UPDATE runs SET last_event = $2 WHERE id = $1", run.id, run.last_event)).await?;
            events = super::events::ending(run, resolutions);
        }
        if finished.get("has_webhooks")? {
            self.announce_end(run).await?;
        }
        if finished.get("is_published")? {
            self.signal(Signal::Publications);
        }
        self.insert_events(run.id, run.last_event, &events).await
    }
}
