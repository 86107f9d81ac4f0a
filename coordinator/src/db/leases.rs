//! Who may work on a session.
//!
//! A session's `due_at` decides when another replica may take over, and its epoch keeps the last one out: the epoch
//! rises whenever the lease is taken or ends, and every write for the session compares it under the row's lock.

use std::time::Duration;

use cairn_shared::format::RepositoryPin;
use cairn_shared::proto::v1;
use cairn_shared::{Failure, Reason};
use prost::Message;

use super::runs::{COLUMNS, run};
use super::{Crashes, Database, Progress, Row, Signal, StoredRun, StoredSandbox, StoredSession, Tx, one, sql};
use crate::config::Agent;
use crate::time;

/// Locks the session `$1` if its epoch is still `$2`.
const FENCE: &str = "SELECT id FROM sessions WHERE id = $1 AND epoch = $2 {lock}";
/// How long a due session is left to the replica that already has a pipe to its sandbox.
const WAIT_FOR_PIPE: Duration = Duration::from_millis(100);
/// How long it is left to replicas that can reach its warm sandbox.
const WAIT_FOR_PLACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub session_id: i64,
    pub epoch: i64,
    pub run_id: i64,
}

/// Which sandboxes a replica can get to.
pub struct Reach {
    /// Its Docker daemon.
    pub here: String,
    /// The place that all replicas reach.
    pub everywhere: String,
    /// Whether it has had the database for a whole lease. After an outage, every other replica looks dead at first.
    pub trusts_heartbeats: bool,
    /// Whether the database was out of reach lately, which lets leases run out with no replica having crashed.
    pub saw_outage: bool,
}

/// A session's lease, with all that its next run needs.
pub struct Claimed {
    pub lease: Lease,
    pub session: StoredSession,
    pub run: StoredRun,
    pub agent: Agent,
    pub submission: v1::Submission,
    pub progress: Progress,
    pub queued_for: Duration,
    /// What is left of the turn's time, if the harness may already have the prompt.
    pub time_left: Option<Duration>,
    /// The repository that was recorded with the prompt.
    pub repository: Option<RepositoryPin>,
    /// The sandbox that has the prompt, or else one that was warm.
    pub sandbox: Option<StoredSandbox>,
    /// The lineage's damage count, and whether it has risen since the session's last commit.
    pub damage: i64,
    pub has_new_damage: bool,
    pub crashes: Crashes,
}

impl Database {
    /// Takes the lease of the session that has been due longest.
    pub async fn claim(&self, reach: &Reach) -> Result<Option<Claimed>, Failure> {
        // A turn in progress dies if a replica that cannot reach it takes over. So that happens only when none that can
        // is alive, and after long enough for one to be restarted.
        let take = "
            UPDATE sessions SET epoch = epoch + 1, due_at = {now} + $1 WHERE id = (
                SELECT id FROM sessions s WHERE due_at IS NOT NULL AND due_at <= {now} AND NOT EXISTS (
                    SELECT 1 FROM sandboxes b WHERE b.session_id = s.id AND b.place <> $4 AND CASE
                        WHEN b.place <> $3 AND b.place IN (SELECT place FROM replicas WHERE expires_at > {now})
                            THEN b.state = 'active' OR s.due_at > {now} - $5
                        WHEN b.place <> $3 THEN b.state = 'active' AND (NOT $7 OR s.due_at > {now} - 2 * $1)
                        ELSE b.state = 'warm' AND b.replica_id <> $2 AND s.due_at > {now} - $6
                            AND b.replica_id IN (SELECT id FROM replicas WHERE expires_at > {now}) END)
                ORDER BY due_at LIMIT 1 {skip_locked})
            RETURNING id, name, epoch, damage_seen,
                (SELECT damage FROM lineages WHERE lineages.id = lineage_id) AS damage";
        let Reach { here, everywhere, trusts_heartbeats, saw_outage } = reach;
        let mut tx = self.begin().await?;
        let values = sql!(
            take,
            self.lease,
            self.replica,
            &**here,
            &**everywhere,
            WAIT_FOR_PLACE,
            WAIT_FOR_PIPE,
            *trusts_heartbeats
        );
        let Some(taken) = tx.run(values).await?.pop() else { return tx.commit().await.map(|()| None) };

        tx.run(sql!("SAVEPOINT claimed")).await?;
        let claimed = match tx.begin_next_run(&taken, *saw_outage).await {
            Ok(claimed) => claimed,
            Err(failure) if failure.reason == Reason::DatabaseUnavailable => return Err(failure),
            // Such as a run from a newer release. Keeping the lease lets the other sessions go on meanwhile.
            Err(failure) => {
                tx.run(sql!("ROLLBACK TO SAVEPOINT claimed")).await?;
                tx.commit().await?;
                let (session, cause) = (taken.name("name")?, failure.message);
                return Err(Reason::UpgradeUnfinished.because(format!(
                    "cannot read a session's next run, in {session}: {cause}; it waits for a replica that can"
                )));
            }
        };
        if claimed.run.prompted {
            tx.signal(Signal::Fenced(claimed.lease.session_id));
        }
        tx.commit().await?;
        Ok(Some(claimed))
    }

    /// False if the lease is lost.
    pub async fn renew(&self, lease: &Lease) -> Result<bool, Failure> {
        let update = "UPDATE sessions SET due_at = {now} + $3 WHERE id = $1 AND epoch = $2 RETURNING id";
        Ok(!self.write(sql!(update, lease.session_id, lease.epoch, self.lease)).await?.is_empty())
    }

    /// Records that the harness is about to get the prompt. From here on the run is never repeated.
    pub async fn record_prompt(
        &self,
        lease: &Lease,
        summary: &v1::Run,
        timeout: Duration,
        repository: Option<&RepositoryPin>,
    ) -> Result<(), Failure> {
        // One statement, since the agent is waiting for it.
        let update = format!(
            "UPDATE runs SET deadline_at = {{now}} + $4, summary = $5, repository = $6
             WHERE id = $3 AND session_id = ({FENCE}) RETURNING id"
        );
        let (summary, repository) =
            (summary.encode_to_vec(), repository.map(Message::encode_to_vec).unwrap_or_default());
        let values = sql!(update, lease.session_id, lease.epoch, lease.run_id, timeout, summary, repository);
        self.write(values).await?.first().map(drop).ok_or_else(superseded)
    }

    /// Lets any replica go on with the run at once. It costs no attempt.
    pub async fn hand_over(&self, lease: &Lease) -> Result<(), Failure> {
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
    pub async fn retry_later(&self, lease: &Lease, wait: Duration) -> Result<(), Failure> {
        let mut tx = self.begin_fenced(lease).await?;
        tx.retire_sandbox_of(lease.session_id).await?;
        tx.record_release(lease).await?;
        tx.end_lease(lease.session_id, wait).await?;
        tx.commit().await
    }

    /// A transaction that holds the session's lock, or `superseded`.
    pub(super) async fn begin_fenced(&self, lease: &Lease) -> Result<Tx, Failure> {
        let mut tx = self.begin().await?;
        if tx.run(sql!(FENCE, lease.session_id, lease.epoch)).await?.is_empty() {
            return Err(superseded());
        }
        Ok(tx)
    }
}

fn superseded() -> Failure {
    Reason::Superseded.because("this replica no longer holds the session's lease")
}

impl Tx {
    async fn begin_next_run(&mut self, taken: &Row, saw_outage: bool) -> Result<Claimed, Failure> {
        let session_id: i64 = taken.get("id")?;
        let begin = format!(
            "UPDATE runs SET state = 'running', started_at = COALESCE(started_at, {{now}}),
                 attempts = attempts + CASE WHEN deadline_at IS NULL THEN 1 ELSE 0 END
             WHERE id = (SELECT id FROM runs WHERE session_id = $1 AND state IN ('queued', 'running')
                         ORDER BY position LIMIT 1)
             RETURNING {COLUMNS}, repository, journal_offset, event_bytes,
                 deadline_at - {{now}} AS time_left, started_at - created_at AS queued_for"
        );
        let begun = one(self.run(sql!(begin, session_id)).await?)?;
        let run = run(&begun)?;
        let submitted = one(self.run(sql!("SELECT agent, body FROM submissions WHERE run_id = $1", run.id)).await?)?;
        let lease = Lease { session_id, epoch: taken.get("epoch")?, run_id: run.id };
        let is_resumed = run.prompted || run.summary.attempts > 1;
        Ok(Claimed {
            lease,
            crashes: if is_resumed { self.record_takeover(&lease, saw_outage).await? } else { Crashes::default() },
            sandbox: self.take_sandbox_of(session_id, run.prompted).await?,
            session: self.session(session_id).await?,
            agent: submitted.json("agent")?,
            submission: submitted.whole_message("body")?,
            progress: Progress {
                last_event: run.last_event,
                journal_offset: begun.count("journal_offset")?,
                event_bytes: begun.count("event_bytes")?,
            },
            queued_for: time::duration(begun.get("queued_for")?),
            time_left: begun.get::<Option<i64>>("time_left")?.map(time::duration),
            repository: Some(begun.message::<RepositoryPin>("repository")?).filter(|pin| !pin.url.is_empty()),
            damage: taken.get("damage")?,
            has_new_damage: taken.get::<i64>("damage")? != taken.get::<i64>("damage_seen")?,
            run,
        })
    }

    /// Fences out the holder, and makes the session due after `wait` if it has work left.
    pub(super) async fn end_lease(&mut self, session_id: i64, wait: Duration) -> Result<(), Failure> {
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
