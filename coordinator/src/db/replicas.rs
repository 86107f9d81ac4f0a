//! The deployment, and the replicas that serve it.

use cairn_shared::Failure;

use super::{Database, one, sql};
use crate::name::Name;

impl Database {
    /// The deployment's id, made on first use, and whether the store has been marked with it.
    pub async fn deployment(&self) -> Result<(String, bool), Failure> {
        let insert =
            "INSERT INTO deployment (singleton, id, store_marked) VALUES (1, $1, FALSE) ON CONFLICT DO NOTHING";
        self.write(sql!(insert, &Name::random())).await?;
        let row = one(self.read(sql!("SELECT id, store_marked FROM deployment")).await?)?;
        Ok((row.get("id")?, row.get("store_marked")?))
    }

    pub async fn record_store_marked(&self) -> Result<(), Failure> {
        self.write(sql!("UPDATE deployment SET store_marked = TRUE")).await.map(drop)
    }

    /// Says that this replica is alive for another lease, and which Docker daemon it reaches.
    pub async fn heartbeat(&self, place: &str) -> Result<(), Failure> {
        let upsert = "INSERT INTO replicas (id, place, expires_at) VALUES ($1, $2, {now} + $3)
                      ON CONFLICT (id) DO UPDATE SET place = excluded.place, expires_at = excluded.expires_at";
        self.write(sql!(upsert, self.replica, place, self.lease)).await.map(drop)
    }

    pub async fn leave(&self) -> Result<(), Failure> {
        self.write(sql!("DELETE FROM replicas WHERE id = $1", self.replica)).await.map(drop)
    }

    /// For a process that knows it is the only one: ends its predecessor's leases without waiting for them.
    pub async fn succeed_all_replicas(&self) -> Result<(), Failure> {
        self.write(sql!("DELETE FROM replicas")).await?;
        self.write(sql!("UPDATE sessions SET due_at = {now} WHERE due_at > {now}")).await.map(drop)
    }

    pub async fn forget_dead_replicas(&self) -> Result<(), Failure> {
        self.write(sql!("DELETE FROM replicas WHERE expires_at < {now}")).await.map(drop)
    }
}
