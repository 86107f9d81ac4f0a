//! Leases: which replica may work on a session.
//!
//! A lease is two columns of the session's row. `due_at` is when the session next needs a replica: when its next run
//! may start, or when the lease runs out if it has a holder. It is null if there is no work. The holder renews the
//! lease by moving `due_at` ahead. `epoch` rises whenever the lease is acquired or ends. Every write that a holder
//! makes to the session or its run is *fenced*: in the same transaction it locks the row and checks that the epoch is
//! still its own. The races are:
//!
//! - **Two replicas want the same session.** One `UPDATE` locks the row and moves `due_at`, so only one acquires it.
//! - **A holder stalls, and wakes after its lease has gone to another.** Its epoch is old, so its writes are refused,
//!   here and by the supervisor. Clocks only decide how soon a takeover happens, never whether a write is allowed.
//! - **A holder dies.** The next one reads from the run's row whether the prompt was recorded. If it was, the run may
//!   have had side effects and must go on in the same sandbox. If not, it starts again in a new one.

use std::time::Duration;

use super::fairness::Contender;
use super::inputs::has_pending_input;
use super::runs::COLUMNS;
use super::{Crashes, Database, HeldRequest, Progress, Row, Signal, StoredSandbox, Tx, one, sql, stored};
use crate::db::{DbError, DbErrorKind};
use crate::model::repository::Revision;
use crate::model::{
    Agent, Build, DamageCount, Epoch, Name, ProviderKind, Run, RunId, RunState, Session, SessionId, Submission, Work,
};
use crate::support::error::ErrorKind;
use crate::support::time;

/// Locks the session `$1` if its epoch is still `$2`.
const FENCE: &str = "SELECT id FROM sessions WHERE id = $1 AND epoch = $2 {lock}";
/// How long a due session is left to the replica that already has a pipe to its sandbox.
const WAIT_FOR_PIPE: Duration = Duration::from_millis(100);
/// How long a due session is left to the replicas that can reach its warm sandbox.
const WAIT_FOR_PLACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub session_id: SessionId,
    pub epoch: Epoch,
    pub run_id: RunId,
}

/// What decides whether a replica is the right one to acquire a lease.
pub struct Applicant {
    /// The place of the sandboxes that only replicas on this host reach: the id of its Docker daemon.
    pub here: String,
    /// Whether this replica has been in contact with the database for a whole lease period. Just after an outage, all
    /// heartbeats have expired, so live replicas look dead.
    pub trusts_heartbeats: bool,
    /// Whether the database was out of reach lately, which lets leases run out with no replica having crashed.
    pub saw_outage: bool,
    pub running_per_owner: Option<u32>,
}

/// Which of an owner's due sessions a replica may take.
#[derive(Clone, Copy)]
enum Wanted {
    /// Any, unless the owner would then have more than `limit` turns running.
    Any { limit: Option<u64> },
    /// Only one whose turn already counts as running, as for a takeover.
    Running,
}

/// A session's lease, with all that its next run needs.
pub struct LeasedRun {
    pub lease: Lease,
    pub session: Session,
    pub owner: Name,
    /// Who is charged for it.
    pub payer: Name,
    pub run: Run<Work>,
    /// The settings that the run was submitted with, which may no longer be in the configuration.
    pub agent: Agent,
    pub submission: Submission,
    pub progress: Progress,
    pub queued_for: Duration,
    /// The time until the turn's deadline. `None` until the prompt is recorded, which sets the deadline.
    pub time_left: Option<Duration>,
    /// The revision that was recorded with the prompt.
    pub repository: Option<Revision>,
    /// The sandbox that was given the prompt, or else the session's warm one.
    pub sandbox: Option<StoredSandbox>,
    /// The lineage's damage count, and whether it has risen since the session's last commit.
    pub damage: DamageCount,
    pub has_new_damage: bool,
    pub crashes: Crashes,
    /// Whether an input is waiting to be delivered.
    pub has_input: bool,
    /// Whether the last holder left it waiting for an answer.
    pub was_waiting: bool,
    /// The requests that an earlier lease holder opened, and that still matter.
    pub requests: Vec<HeldRequest>,
}

impl Database {
    /// Acquires the lease of a due session. `fairness` decides whose.
    pub async fn acquire_lease(&self, applicant: &Applicant) -> Result<Option<LeasedRun>, DbError> {
        for Contender { owner, running } in self.contenders().await? {
            // Turns wait for builds, so those have no limit.
            let limit = applicant.running_per_owner.filter(|_| owner != Build::owner()).map(u64::from);
            let wanted =
                if limit.is_some_and(|limit| running >= limit) { Wanted::Running } else { Wanted::Any { limit } };
            if let Some(leased) = self.acquire_lease_of(&owner, wanted, applicant).await? {
                return Ok(Some(leased));
            }
        }
        Ok(None)
    }

    /// Acquires the lease of the owner's session that has been due longest.
    async fn acquire_lease_of(
        &self,
        owner: &Name,
        wanted: Wanted,
        applicant: &Applicant,
    ) -> Result<Option<LeasedRun>, DbError> {
        let candidates = match wanted {
            Wanted::Any { .. } => "owner = $4",
            Wanted::Running => "id IN (SELECT session_id FROM runs WHERE owner = $4 AND state = 'running')",
        };
        // The CASE says when a due session is left to a replica that can make better use of its sandbox:
        // 1. A live replica reaches the sandbox and this one does not. A turn in progress would fail here, so it is
        //    always left. A warm sandbox is left for a moment.
        // 2. No live replica reaches it. A turn in progress is left for two leases, in case one is restarting.
        // 3. This replica reaches it, but another used it last and is still connected. It is left for a moment.
        let acquire = "
            UPDATE sessions SET epoch = epoch + 1, due_at = {now} + $1 WHERE id = (
                SELECT id FROM sessions s WHERE {candidates} AND due_at IS NOT NULL AND due_at <= {now} AND NOT EXISTS (
                    SELECT 1 FROM sandboxes b WHERE b.session_id = s.id AND b.place NOT IN ({everywhere}) AND CASE
                        WHEN b.place <> $3 AND b.place IN (SELECT place FROM replicas WHERE expires_at > {now})
                            THEN b.state = 'active' OR s.due_at > {now} - $5
                        WHEN b.place <> $3 THEN b.state = 'active' AND (NOT $7 OR s.due_at > {now} - 2 * $1)
                        ELSE b.state = 'warm' AND b.replica_id <> $2 AND s.due_at > {now} - $6
                            AND b.replica_id IN (SELECT id FROM replicas WHERE expires_at > {now}) END)
                ORDER BY due_at LIMIT 1 {skip_locked})
            RETURNING id, owner, name, epoch, damage_seen,
                (SELECT damage FROM lineages WHERE lineages.id = lineage_id) AS damage";
        let Applicant { here, trusts_heartbeats, saw_outage, .. } = applicant;
        let everywhere = ProviderKind::ALL.into_iter().filter(|kind| kind.is_everywhere());
        let everywhere: Vec<_> = everywhere.map(|kind| format!("'{}'", kind.name())).collect();
        let mut tx = self.begin().await?;
        let values = sql!(
            acquire.replace("{candidates}", candidates).replace("{everywhere}", &everywhere.join(", ")),
            self.lease,
            self.replica,
            &**here,
            owner,
            WAIT_FOR_PLACE,
            WAIT_FOR_PIPE,
            *trusts_heartbeats
        );
        let Some(acquired) = tx.run(values).await?.pop() else { return tx.commit().await.map(|()| None) };

        tx.run(sql!("SAVEPOINT leased")).await?;
        let leased = match tx.begin_next_run(&acquired, *saw_outage).await {
            Ok(leased) => leased,
            Err(error) if error.kind == DbErrorKind::Unavailable => return Err(error),
            // The run cannot be read, perhaps because a newer release stored it. Commit the lease anyway: the session
            // is then not due for one lease period, and does not block those behind it.
            Err(error) => {
                tx.run(sql!("ROLLBACK TO SAVEPOINT leased")).await?;
                tx.commit().await?;
                let (session, cause) = (acquired.name("name")?, error.explain());
                return Err(DbErrorKind::UpgradeUnfinished.because(format!(
                    "cannot read a session's next run, in {session}: {cause}; it waits for a replica that can"
                )));
            }
        };
        tx.record_served(owner).await?;
        if let Wanted::Any { limit: Some(limit) } = wanted
            && tx.count_running(owner).await? > limit
        {
            // Another replica has just started one of the owner's turns.
            return Ok(None);
        }
        if leased.run.state.is_prompted {
            tx.signal(Signal::Fenced(leased.lease.session_id));
        }
        tx.commit().await?;
        Ok(Some(leased))
    }

    /// Extends the lease by one period from now. False if it has been lost. It also serves as the poll for inputs.
    pub async fn renew(&self, lease: &Lease) -> Result<bool, DbError> {
        let update = format!(
            "UPDATE sessions SET due_at = {{now}} + $3 WHERE id = $1 AND epoch = $2 RETURNING {} AS has_input",
            has_pending_input("$4")
        );
        let renewed = self.write(sql!(update, lease.session_id, lease.epoch, self.lease, lease.run_id)).await?.pop();
        let Some(renewed) = renewed else { return Ok(false) };
        if renewed.get("has_input")? {
            self.local.subscribers.wake(Signal::Input(lease.run_id));
        }
        Ok(true)
    }

    /// Records that the harness is about to get the prompt. From here on the run is never repeated.
    pub async fn record_prompt(
        &self,
        lease: &Lease,
        run: &Run<Work>,
        timeout: Duration,
        repository: Option<&Revision>,
    ) -> Result<(), DbError> {
        // The fence is a subquery, to save round trips: the harness cannot start its turn until this returns.
        let update = format!(
            "UPDATE runs SET deadline_at = {{now}} + $4, summary = $5, repository = $6
             WHERE id = $3 AND session_id = ({FENCE}) RETURNING id"
        );
        let summary = stored::encode_run(&run.with_state(RunState::Running(run.state.clone())));
        let repository = stored::encode_revision(repository);
        let values = sql!(update, lease.session_id, lease.epoch, lease.run_id, timeout, summary, repository);
        self.write(values).await?.first().map(drop).ok_or_else(lease_lost)
    }

    /// Gives up the lease so that any replica can go on with the run at once. If the prompt has not been recorded, the
    /// attempt is not counted and the half-prepared sandbox is retired.
    pub async fn hand_over(&self, lease: &Lease) -> Result<(), DbError> {
        let mut tx = self.begin_fenced(lease).await?;
        let refund = "UPDATE runs SET attempts = attempts - 1 WHERE id = $1 AND deadline_at IS NULL RETURNING id";
        if !tx.run(sql!(refund, lease.run_id)).await?.is_empty() {
            tx.retire_sandbox_of(lease.session_id).await?;
        }
        tx.record_release(lease).await?;
        tx.end_lease(lease.session_id, Duration::ZERO).await?;
        tx.commit().await
    }

    /// Gives up the lease and the sandbox, for another attempt after `wait`.
    pub async fn retry_later(&self, lease: &Lease, wait: Duration) -> Result<(), DbError> {
        let mut tx = self.begin_fenced(lease).await?;
        tx.retire_sandbox_of(lease.session_id).await?;
        tx.record_release(lease).await?;
        tx.end_lease(lease.session_id, wait).await?;
        tx.commit().await
    }

    /// Begins a transaction and locks the session. Fails with `LeaseLost` if the epoch has moved on.
    pub(super) async fn begin_fenced(&self, lease: &Lease) -> Result<Tx, DbError> {
        let mut tx = self.begin().await?;
        if tx.run(sql!(FENCE, lease.session_id, lease.epoch)).await?.is_empty() {
            return Err(lease_lost());
        }
        Ok(tx)
    }
}

fn lease_lost() -> DbError {
    DbErrorKind::LeaseLost.because("this replica no longer holds the session's lease")
}

impl Tx {
    /// Marks the first unfinished run of the `acquired` session as running, and reads all that it needs.
    async fn begin_next_run(&mut self, acquired: &Row, saw_outage: bool) -> Result<LeasedRun, DbError> {
        let session_id: SessionId = acquired.get("id")?;
        let begin = format!(
            "UPDATE runs SET state = 'running', started_at = COALESCE(started_at, {{now}}),
                 attempts = attempts + CASE WHEN deadline_at IS NULL THEN 1 ELSE 0 END
             WHERE id = (SELECT id FROM runs WHERE session_id = $1 AND state IN ('queued', 'running')
                         ORDER BY position LIMIT 1)
             RETURNING {COLUMNS}, repository, journal_offset, event_bytes, started_at - created_at AS queued_for,
                 deadline_at - COALESCE((SELECT since FROM waits WHERE run_id = runs.id), {{now}}) AS time_left,
                 (SELECT COALESCE(quiet_epoch, 0) FROM waits WHERE run_id = runs.id) AS quiet_epoch,
                 {} AS has_input",
            has_pending_input("runs.id")
        );
        let begun = one(self.run(sql!(begin, session_id)).await?)?;
        let run = stored::run(&begun)?;
        let run =
            run.with_state(run.state.work().cloned().ok_or_else(|| DbError::internal("a running run has no start"))?);
        let submitted =
            one(self.run(sql!("SELECT agent, body, payer FROM submissions WHERE run_id = $1", run.id)).await?)?;
        let lease = Lease { session_id, epoch: acquired.get("epoch")?, run_id: run.id };
        let is_resumed = run.state.is_prompted || run.state.attempts > 1;
        let quiet_epoch = begun.get::<Option<i64>>("quiet_epoch")?;
        let is_excused = saw_outage || quiet_epoch == Some(lease.epoch.0 - 1);
        Ok(LeasedRun {
            lease,
            crashes: if is_resumed { self.record_takeover(&lease, is_excused).await? } else { Crashes::default() },
            sandbox: self.take_sandbox_of(session_id, run.state.is_prompted).await?,
            session: self.session(session_id).await?,
            owner: acquired.name("owner")?,
            payer: submitted
                .get::<Option<String>>("payer")?
                .map_or_else(|| acquired.name("owner"), |it| Ok(Name::trusted(it)))?,
            has_input: begun.get("has_input")?,
            was_waiting: quiet_epoch.is_some(),
            requests: if run.state.is_prompted { self.held_requests(run.id).await? } else { Vec::new() },
            agent: stored::agent(&submitted)?,
            submission: stored::submission(&submitted)?,
            progress: Progress {
                last_event: run.last_event,
                journal_offset: begun.count("journal_offset")?,
                event_bytes: begun.count("event_bytes")?,
            },
            queued_for: time::duration(begun.get("queued_for")?),
            time_left: begun.get::<Option<i64>>("time_left")?.map(time::duration),
            repository: stored::revision(&begun)?,
            damage: acquired.get("damage")?,
            has_new_damage: acquired.get::<i64>("damage")? != acquired.get::<i64>("damage_seen")?,
            run,
        })
    }

    /// Fences out the holder, and makes the session due after `wait` if it has work left.
    pub(super) async fn end_lease(&mut self, session_id: SessionId, wait: Duration) -> Result<(), DbError> {
        let update = "
            UPDATE sessions SET epoch = epoch + 1, due_at = CASE
                WHEN EXISTS (SELECT 1 FROM runs WHERE session_id = $1 AND state IN ('queued', 'running'))
                THEN {now} + $2 END
            WHERE id = $1 RETURNING due_at";
        if one(self.run(sql!(update, session_id, wait)).await?)?.get::<Option<i64>>("due_at")?.is_some() {
            self.signal(Signal::Queue);
        }
        Ok(())
    }
}
