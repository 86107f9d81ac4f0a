//! The transactions that end a run.

use std::time::Duration;

use cairn_shared::format::{Digest, Kind};
use cairn_shared::proto::v1::{self, RunState, event};
use cairn_shared::{Failure, Reason};
use prost::Message;

use super::runs::state_name;
use super::{Database, Lease, NewCheckpoint, Signal, StoredCheckpoint, StoredRun, Tx, one, sql};
use crate::time;

/// All that one commit publishes.
pub struct Completion<'a> {
    /// The run, with its results and its last event so far.
    pub run: &'a StoredRun,
    pub parent: Option<&'a StoredCheckpoint>,
    pub checkpoint: NewCheckpoint<'a>,
    pub keep_checkpoints: u32,
    /// Zero retires the sandbox.
    pub warm: Duration,
    pub damage_seen: i64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Commit {
    Done,
    /// Nothing was written, because the collector has dropped objects that the upload relied on, or may have. The
    /// capture must be repeated.
    Collected,
    /// Nothing was written, because the lineage's damage count has risen to this. The capture must be repeated in full.
    NewDamage(i64),
}

impl Database {
    /// Moves the run's result, the checkpoint and the head together. Repeating it after a lost reply reads what
    /// happened the first time.
    pub async fn commit(&self, lease: &Lease, completion: &Completion<'_>) -> Result<Commit, Failure> {
        let mut tx = match self.begin_fenced(lease).await {
            Err(failure) if failure.reason == Reason::Superseded => {
                let run = self.refresh(completion.run).await.map_err(|other| match other.reason {
                    Reason::RunNotFound => failure.clone(),
                    _ => other,
                })?;
                let mine = Digest::of(Kind::Manifest, &completion.checkpoint.manifest.encode());
                let is_mine = run.summary.checkpoint.is_some_and(|stored| stored.manifest_digest == mine.to_string());
                return if is_mine { Ok(Commit::Done) } else { Err(failure) };
            }
            other => other?,
        };
        match tx.hold_packs(completion.checkpoint.pin).await? {
            None => return Ok(Commit::Collected),
            Some(damage) if damage != completion.damage_seen => return Ok(Commit::NewDamage(damage)),
            Some(_) => {}
        }
        let session_id = lease.session_id;
        let advance = "UPDATE sessions SET last_turn = last_turn + 1, head = last_turn + 1, damage_seen = $2,
                       updated_at = {now} WHERE id = $1 RETURNING last_turn";
        let turn: i64 = one(tx.run(sql!(advance, session_id, completion.damage_seen)).await?)?.get("last_turn")?;
        let checkpoint = tx.insert_checkpoint(session_id, turn, completion.parent, &completion.checkpoint).await?;
        if let last_expired @ 0.. = turn - i64::from(completion.keep_checkpoints) {
            // The head is the newest, so it is never among these.
            let expire = "UPDATE checkpoints SET expired = TRUE WHERE session_id = $1 AND NOT expired AND turn <= $2";
            tx.run(sql!(expire, session_id, last_expired)).await?;
        }

        let mut run = completion.run.clone();
        run.summary.session_head = checkpoint.name.clone();
        run.summary.checkpoint = Some(checkpoint);
        tx.finish(&mut run, RunState::Completed).await?;
        if completion.warm.is_zero() {
            tx.retire_sandbox_of(session_id).await?;
        } else {
            tx.keep_sandbox_warm(session_id, completion.warm).await?;
        }
        tx.end_lease(session_id, Duration::ZERO).await?;
        tx.commit().await?;
        Ok(Commit::Done)
    }

    /// Fails a run, whose summary has the error. The head stays where it is.
    pub async fn fail(&self, lease: &Lease, failed: &StoredRun) -> Result<(), Failure> {
        let mut tx = self.begin_fenced(lease).await?;
        let mut run = StoredRun { summary: failed.summary.clone(), ..tx.stored_run(failed).await? };
        run.summary.set_state(RunState::Running);
        tx.abandon(&mut run, RunState::Failed).await?;
        tx.commit().await
    }
}

impl Tx {
    /// Ends a run that publishes nothing. If it had begun, its holder is fenced out and its sandbox retired.
    pub(super) async fn abandon(&mut self, run: &mut StoredRun, state: RunState) -> Result<(), Failure> {
        let had_begun = run.summary.state() == RunState::Running;
        let session = one(self.run(sql!("SELECT name, head FROM sessions WHERE id = $1", run.session_id)).await?)?;
        if let Some(turn) = session.get::<Option<i64>>("head")? {
            run.summary.session_head = format!("sessions/{}/checkpoints/{turn}", session.name("name")?);
        }
        run.summary.edits_discarded = run.prompted;
        self.finish(run, state).await?;
        // After any other failure, the next prompt is most likely another try with the same agent.
        let is_mismatch =
            run.summary.error.as_ref().is_some_and(|error| error.reason == Reason::HarnessMismatch.name());
        if state == RunState::Cancelled || is_mismatch {
            self.withdraw_agent_of(run).await?;
        }
        if had_begun {
            self.retire_sandbox_of(run.session_id).await?;
            self.signal(Signal::Fenced(run.session_id));
            return self.end_lease(run.session_id, Duration::ZERO).await;
        }
        let idle = "UPDATE sessions SET due_at = NULL WHERE id = $1
                    AND NOT EXISTS (SELECT 1 FROM runs WHERE session_id = $1 AND state IN ('queued', 'running'))";
        self.run(sql!(idle, run.session_id)).await.map(drop)
    }

    async fn finish(&mut self, run: &mut StoredRun, state: RunState) -> Result<(), Failure> {
        run.summary = v1::Run { state: state.into(), end_time: Some(time::now()), ..run.summary.clone() };
        let checkpoint = run.summary.checkpoint.clone().map(event::Kind::Checkpoint);
        let events: Vec<_> = checkpoint.into_iter().chain([event::Kind::End(run.summary.clone())]).collect();
        let update = "UPDATE runs SET state = $2, summary = $3, last_event = last_event + $4 WHERE id = $1
                      RETURNING last_event";
        let values = sql!(update, run.id, state_name(state), run.summary.encode_to_vec(), events.len());
        run.last_event = one(self.run(values).await?)?.get("last_event")?;
        self.insert_events(run.id, run.last_event, &events).await
    }
}
