//! The record of each sandbox, and its states.
//!
//! ```text
//! spare ──► active ◄──► warm      spare ──► visit      any state ──► retired ──► destroyed, and its row removed
//! ```
//! Only a session's lease holder makes a sandbox active or warm. Any replica may retire a warm or spare one, since a
//! single `UPDATE` decides between that and a lease holder taking it. Nothing here destroys a sandbox. The reconciler
//! does, and it destroys only those that are retired or have no row. A visit's sandbox belongs to no session, and is
//! retired when its visit or its replica ends. One that fills a layer counts as a visit's.

use std::collections::HashSet;
use std::time::Duration;

use cairn_shared::identity::Identity;

use super::sql::Query;
use super::{Database, Lease, Row, Signal, Tx, each, one, sql};
use crate::db::{DbError, DbErrorKind};
use crate::model::{Address, Generation, Name, SessionId};
use crate::support::error::ErrorKind;
use crate::support::time;

const RETIRE: &str =
    "UPDATE sandboxes SET state = 'retired', retired_from = session_id, session_id = NULL, changed_at = {now}";
const COLUMNS: &str = "address, generation, place, fingerprint, client_certificate, client_key, server_certificate,
                       ends_at - {now} AS life_left";
/// How long a retired sandbox is left for the replica that used it last to destroy.
const WAIT_FOR_LAST_REPLICA: Duration = Duration::from_secs(2);

pub struct NewSandbox<'a> {
    pub address: &'a Address,
    pub agent: &'a Name,
    pub place: &'a str,
    pub fingerprint: &'a str,
    pub lifetime: Option<Duration>,
    pub nonce: &'a [u8],
    pub identity: &'a Identity,
}

#[derive(Clone)]
pub struct StoredSandbox {
    pub address: Address,
    pub generation: Generation,
    pub place: String,
    pub fingerprint: String,
    pub identity: Identity,
    /// The supervisor's certificate. Empty until the sandbox is claimed.
    pub server_certificate: Vec<u8>,
    /// The time until its provider ends it. `None` if the provider sets no limit.
    pub life_left: Option<Duration>,
}

impl Database {
    /// Records a session's next sandbox before it is created, and retires the last. Returns its generation.
    pub async fn record_sandbox(&self, lease: &Lease, new: &NewSandbox<'_>) -> Result<Generation, DbError> {
        let mut tx = self.begin_fenced(lease).await?;
        tx.run(self.insert_sandbox(new, "spare", None)?).await?;
        let assigned = tx.assign(lease, &new.address.id).await?;
        tx.commit().await?;
        Ok(assigned.generation)
    }

    /// Records a spare before it is created. Only this replica takes it.
    pub async fn record_spare(&self, new: &NewSandbox<'_>, keep: Duration) -> Result<(), DbError> {
        self.write(self.insert_sandbox(new, "spare", Some(keep))?).await.map(drop)
    }

    /// Records a visit's sandbox before it is created.
    pub async fn record_visit(&self, new: &NewSandbox<'_>) -> Result<(), DbError> {
        self.write(self.insert_sandbox(new, "visit", None)?).await.map(drop)
    }

    pub async fn retire_visit(&self, id: &str) -> Result<(), DbError> {
        self.retire(sql!(format!("{RETIRE} WHERE state = 'visit' AND id = $1 RETURNING id"), id)).await
    }

    fn insert_sandbox(&self, new: &NewSandbox<'_>, state: &str, keep: Option<Duration>) -> Result<Query, DbError> {
        let NewSandbox { address, agent, place, fingerprint, lifetime, nonce, identity } = *new;
        Ok(sql!(
            "INSERT INTO sandboxes (id, state, agent, address, place, fingerprint, replica_id, nonce,
                                    client_certificate, client_key, expires_at, ends_at, changed_at)
             VALUES ($1, $12, $2, $3, $4, $5, $6, $7, $8, $9, {now} + $10, {now} + $11, {now})
             ON CONFLICT DO NOTHING",
            &*address.id,
            agent,
            serde_json::to_string(address).map_err(DbError::internal)?,
            place,
            fingerprint,
            self.replica,
            nonce,
            &*identity.certificate,
            &*identity.key,
            keep.map(time::millis),
            lifetime.map(time::millis),
            state,
        ))
    }

    pub async fn record_certificate(&self, id: &str, certificate: &[u8]) -> Result<(), DbError> {
        let update = "UPDATE sandboxes SET server_certificate = $2 WHERE id = $1 AND state <> 'retired' RETURNING id";
        self.write(sql!(update, id, certificate)).await?.first().map(drop).ok_or_else(retired_meanwhile)
    }

    /// Gives the session a spare, and retires its last sandbox. `None` if the spare has been retired.
    pub async fn take_spare(&self, lease: &Lease, id: &str) -> Result<Option<StoredSandbox>, DbError> {
        let mut tx = self.begin_fenced(lease).await?;
        match tx.assign(lease, id).await {
            Err(error) if error.kind == DbErrorKind::SandboxRetired => Ok(None),
            assigned => {
                let assigned = assigned?;
                tx.commit().await.map(|()| Some(assigned))
            }
        }
    }

    pub async fn take_spare_for_visit(&self, id: &str) -> Result<Option<StoredSandbox>, DbError> {
        let update = format!(
            "UPDATE sandboxes SET state = 'visit', changed_at = {{now}} WHERE id = $1 AND state = 'spare' RETURNING {COLUMNS}"
        );
        self.write(sql!(update, id)).await?.first().map(sandbox).transpose()
    }

    /// The ids of this replica's spares for `agent`.
    pub async fn spares(&self, agent: &Name) -> Result<HashSet<String>, DbError> {
        let select = "SELECT id FROM sandboxes WHERE state = 'spare' AND replica_id = $1 AND agent = $2";
        self.read(sql!(select, self.replica, agent)).await?.iter().map(|row| row.get("id")).collect()
    }

    pub async fn retire_spare(&self, id: &str) -> Result<(), DbError> {
        self.retire(sql!(format!("{RETIRE} WHERE state = 'spare' AND id = $1 RETURNING id"), id)).await
    }

    /// Gives up the session's sandbox, and keeps its lease.
    pub async fn retire_own_sandbox(&self, lease: &Lease) -> Result<(), DbError> {
        let mut tx = self.begin_fenced(lease).await?;
        tx.retire_sandbox_of(lease.session_id).await?;
        tx.commit().await
    }

    /// Records how much memory a warm sandbox uses. False if it is no longer warm.
    pub async fn record_memory(&self, id: &str, bytes: u64) -> Result<bool, DbError> {
        let update = "UPDATE sandboxes SET memory_bytes = $2 WHERE id = $1 AND state = 'warm' RETURNING id";
        Ok(!self.write(sql!(update, id, bytes)).await?.is_empty())
    }

    /// Retires the least recently used warm sandboxes of a place, until the rest fit in `bytes`.
    pub async fn cap_warm_memory(&self, place: &str, bytes: u64) -> Result<(), DbError> {
        let over = "SELECT id FROM (SELECT id, SUM(memory_bytes) OVER (ORDER BY changed_at DESC, id) AS total
                    FROM sandboxes WHERE state = 'warm' AND place = $1) AS warm WHERE total > $2";
        if self.read(sql!(over, place, bytes)).await?.is_empty() {
            return Ok(());
        }
        self.retire(sql!(format!("{RETIRE} WHERE state = 'warm' AND id IN ({over}) RETURNING id"), place, bytes)).await
    }

    /// Retires idle sandboxes whose time is up, and the spares and visits of replicas that are gone. Just after a database
    /// outage every replica looks gone, so visits are spared unless the caller `trusts_heartbeats`.
    pub async fn retire_expired(&self, trusts_heartbeats: bool) -> Result<(), DbError> {
        let expired = "(state IN ('warm', 'spare') AND expires_at <= {now})
                       OR ((state = 'spare' OR (state = 'visit' AND $1))
                           AND replica_id NOT IN (SELECT id FROM replicas WHERE expires_at > {now}))";
        self.retire(sql!(format!("{RETIRE} WHERE {expired} RETURNING id"), trusts_heartbeats)).await?;
        // Forget retired sandboxes that no replica could destroy for a day. If their Docker daemon comes back, the
        // reconciler destroys them for having no row.
        self.write(sql!("DELETE FROM sandboxes WHERE state = 'retired' AND changed_at < {now} - 86400000"))
            .await
            .map(drop)
    }

    async fn retire(&self, update: Query) -> Result<(), DbError> {
        let mut tx = self.begin().await?;
        if !tx.run(update).await?.is_empty() {
            tx.signal(Signal::Retired);
        }
        tx.commit().await
    }

    /// The retired sandboxes that this replica should destroy. Each is left for a moment to the replica that used it
    /// last, which may still be pausing it.
    pub async fn retired_sandboxes(&self) -> Result<Vec<StoredSandbox>, DbError> {
        let select = format!(
            "SELECT {COLUMNS} FROM sandboxes WHERE state = 'retired' AND (replica_id = $1 OR changed_at < {{now}} - $2
                 OR replica_id NOT IN (SELECT id FROM replicas WHERE expires_at > {{now}}))
             ORDER BY changed_at DESC LIMIT 1000"
        );
        each(&self.read(sql!(select, self.replica, WAIT_FOR_LAST_REPLICA)).await?, sandbox)
    }

    /// Whether a session has a retired sandbox that is not yet destroyed.
    pub async fn has_retired_sandbox(&self, session_id: SessionId) -> Result<bool, DbError> {
        Ok(!self.read(sql!("SELECT id FROM sandboxes WHERE retired_from = $1", session_id)).await?.is_empty())
    }

    pub async fn recorded_sandboxes(&self) -> Result<HashSet<String>, DbError> {
        self.read(sql!("SELECT id FROM sandboxes")).await?.iter().map(|row| row.get("id")).collect()
    }

    pub async fn forget_sandbox(&self, id: &str) -> Result<(), DbError> {
        self.write(sql!("DELETE FROM sandboxes WHERE id = $1 AND state = 'retired'", id)).await.map(drop)
    }
}

impl Tx {
    pub(super) async fn retire_sandbox_of(&mut self, session_id: SessionId) -> Result<(), DbError> {
        if !self.run(sql!(format!("{RETIRE} WHERE session_id = $1 RETURNING id"), session_id)).await?.is_empty() {
            self.signal(Signal::Retired);
        }
        Ok(())
    }

    /// Gives the new lease holder the session's sandbox, if it is usable: it was given the run's prompt, or it is warm
    /// and has not expired. Any other is retired, since an earlier holder may have left it half prepared.
    pub(super) async fn take_sandbox_of(
        &mut self,
        session_id: SessionId,
        prompted: bool,
    ) -> Result<Option<StoredSandbox>, DbError> {
        let take = format!(
            "UPDATE sandboxes SET state = 'active', replica_id = $3, changed_at = {{now}}
             WHERE session_id = $1 AND ($2 OR (state = 'warm' AND expires_at > {{now}})) RETURNING {COLUMNS}"
        );
        let taken = self.run(sql!(take, session_id, prompted, self.db.replica)).await?.pop();
        if taken.is_none() {
            self.retire_sandbox_of(session_id).await?;
        }
        taken.as_ref().map(sandbox).transpose()
    }

    pub(super) async fn keep_sandbox_warm(&mut self, session_id: SessionId, warm: Duration) -> Result<(), DbError> {
        let update =
            "UPDATE sandboxes SET state = 'warm', expires_at = {now} + $2, changed_at = {now} WHERE session_id = $1";
        self.run(sql!(update, session_id, warm)).await.map(drop)
    }

    /// Makes a spare the session's next generation. Repeating it changes nothing.
    async fn assign(&mut self, lease: &Lease, id: &str) -> Result<StoredSandbox, DbError> {
        let select = format!("SELECT {COLUMNS} FROM sandboxes WHERE id = $1 AND session_id = $2");
        if let Some(assigned) = self.run(sql!(select, id, lease.session_id)).await?.first() {
            return sandbox(assigned);
        }
        self.retire_sandbox_of(lease.session_id).await?;
        let next = "UPDATE sessions SET generation = generation + 1 WHERE id = $1 RETURNING generation";
        let generation: Generation = one(self.run(sql!(next, lease.session_id)).await?)?.get("generation")?;
        let update = format!(
            "UPDATE sandboxes SET state = 'active', session_id = $2, generation = $3, changed_at = {{now}}
             WHERE id = $1 AND state = 'spare' RETURNING {COLUMNS}"
        );
        sandbox(self.run(sql!(update, id, lease.session_id, generation)).await?.first().ok_or_else(retired_meanwhile)?)
    }
}

fn retired_meanwhile() -> DbError {
    DbErrorKind::SandboxRetired.because("the sandbox was retired while it started")
}

fn sandbox(row: &Row) -> Result<StoredSandbox, DbError> {
    Ok(StoredSandbox {
        address: row.json("address")?,
        generation: row.get("generation")?,
        place: row.get("place")?,
        fingerprint: row.get("fingerprint")?,
        identity: Identity { certificate: row.get("client_certificate")?, key: row.get("client_key")? },
        server_certificate: row.get::<Option<_>>("server_certificate")?.unwrap_or_default(),
        life_left: row.get::<Option<i64>>("life_left")?.map(time::duration),
    })
}
