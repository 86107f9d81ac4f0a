//! The deployment, and the replicas that serve it.

use super::{Database, Pools, Signal, each, one, sql};
use crate::db::{DbError, DbErrorKind};
use crate::model::{Name, ReplicaId};
use crate::support::error::ErrorKind;

/// For this many lease periods after its heartbeat expires, a replica is assumed to be possibly alive. After an outage
/// of the database, every heartbeat has expired.
pub(super) const SILENT_LEASES: u32 = 3;

/// Something that an older release would get wrong. It stays off until every replica has announced it.
#[derive(Clone, Copy, Debug)]
pub enum ReplicaFeature {
    /// Reads cron spellings such as `0/15`. An older replica would fire such a schedule once and then disarm it.
    CronSpellings,
    /// Delivers inputs, stores requests, and obeys the settings and the options of a turn that came with them. An older
    /// replica would run such a turn without them, or leave it waiting.
    Inputs,
    /// Keeps salvages from the garbage collector.
    Salvages,
    /// Builds environments, and finds a session's objects in its base.
    Bases,
    /// Meters, obeys `model_server`, Codex's limits, a token's expiry and a schedule's options, labels runs and reloads.
    Teams,
}

impl ReplicaFeature {
    const ALL: [Self; 5] = [Self::CronSpellings, Self::Inputs, Self::Salvages, Self::Bases, Self::Teams];

    /// Its name in the database, which never changes.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::CronSpellings => "cron-spellings",
            Self::Inputs => "inputs",
            Self::Salvages => "salvages",
            Self::Bases => "bases",
            Self::Teams => "teams",
        }
    }
}

impl Database {
    /// The deployment's id, made on first use, and whether the store has been marked with it.
    pub async fn deployment(&self) -> Result<(String, bool), DbError> {
        let insert =
            "INSERT INTO deployment (singleton, id, store_marked) VALUES (1, $1, FALSE) ON CONFLICT DO NOTHING";
        self.write(sql!(insert, &Name::random())).await?;
        let row = one(self.read(sql!("SELECT id, store_marked FROM deployment")).await?)?;
        Ok((row.get("id")?, row.get("store_marked")?))
    }

    pub async fn record_store_marked(&self) -> Result<(), DbError> {
        self.write(sql!("UPDATE deployment SET store_marked = TRUE")).await.map(drop)
    }

    /// Records that this replica is alive for another lease period, which place it reaches, and its capabilities.
    /// It also serves as the poll for reloads.
    pub async fn heartbeat(&self, place: &str) -> Result<(), DbError> {
        let upsert = "INSERT INTO replicas (id, place, expires_at, capabilities) VALUES ($1, $2, {now} + $3, $4)
                      ON CONFLICT (id) DO UPDATE SET place = excluded.place, expires_at = excluded.expires_at
                      RETURNING reloads_asked > reloads_done AS must_reload";
        let capabilities = ReplicaFeature::ALL.map(ReplicaFeature::name).join(" ");
        if one(self.write(sql!(upsert, self.replica, place, self.lease, capabilities)).await?)?.get("must_reload")? {
            self.local.subscribers.wake(Signal::Reload);
        }
        Ok(())
    }

    pub fn replica(&self) -> ReplicaId {
        self.replica
    }

    /// Those that may be alive.
    pub async fn replicas(&self) -> Result<Vec<ReplicaId>, DbError> {
        let select = sql!("SELECT id FROM replicas WHERE expires_at > {now} - $1", self.lease * SILENT_LEASES);
        each(&self.read(select).await?, |replica| replica.get("id"))
    }

    /// False while a replica that lacks the feature may be alive.
    pub async fn all_replicas_have(&self, feature: ReplicaFeature) -> Result<bool, DbError> {
        let select =
            sql!("SELECT capabilities FROM replicas WHERE expires_at > {now} - $1", self.lease * SILENT_LEASES);
        let announced: Vec<String> = each(&self.read(select).await?, |replica| replica.get("capabilities"))?;
        Ok(announced.iter().all(|names| names.split(' ').any(|name| name == feature.name())))
    }

    /// Fails unless they all have it. `what` is what the error message calls it.
    pub async fn require_of_all_replicas(&self, feature: ReplicaFeature, what: &str) -> Result<(), DbError> {
        if self.all_replicas_have(feature).await? {
            return Ok(());
        }
        Err(DbErrorKind::UpgradeUnfinished.because(format!(
            "{what} is off while replicas of an older release are running; finish the upgrade, then try again"
        )))
    }

    /// Whether there can be other replicas.
    pub fn is_shared(&self) -> bool {
        matches!(self.pools, Pools::Postgres { .. })
    }

    pub async fn leave(&self) -> Result<(), DbError> {
        self.write(sql!("DELETE FROM replicas WHERE id = $1", self.replica)).await.map(drop)
    }

    /// Forgets all replicas and makes their sessions due at once, without waiting for their leases to run out. Only a
    /// process that knows it is the sole replica may call this.
    pub async fn succeed_all_replicas(&self) -> Result<(), DbError> {
        self.write(sql!("DELETE FROM replicas")).await?;
        self.write(sql!("UPDATE sessions SET due_at = {now} WHERE due_at > {now}")).await.map(drop)
    }

    pub async fn forget_dead_replicas(&self) -> Result<(), DbError> {
        self.write(sql!("DELETE FROM replicas WHERE expires_at < {now} - $1", self.lease * SILENT_LEASES))
            .await
            .map(drop)
    }
}
