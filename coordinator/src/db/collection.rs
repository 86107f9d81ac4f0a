//! The collector's side of the objects and packs.

use std::collections::HashSet;
use std::time::Duration;

use cairn_shared::Failure;
use cairn_shared::format::Digest;

use super::checkpoints::{SELECT_CHECKPOINTS, checkpoint};
use super::objects::{pack, pinning};
use super::{Database, Pack, Pin, StoredCheckpoint, Tx, each, one, sql};

const PAGE: usize = 500;

/// A lineage's kept checkpoints. If its version is unchanged later, so are they.
pub struct Kept {
    pub version: i64,
    pub checkpoints: Vec<StoredCheckpoint>,
}

/// What stops being held, all at once.
#[derive(Default)]
pub struct Sweep {
    pub packs: Vec<i64>,
    /// Objects of packs that stay.
    pub objects: Vec<(i64, Vec<Digest>)>,
    /// Whether the lineage needs another collection even if nothing more changes.
    pub leaves_garbage: bool,
}

impl Database {
    /// The next page of lineages.
    pub async fn lineages(&self, after: i64) -> Result<Vec<i64>, Failure> {
        let rows = self.read(sql!("SELECT id FROM lineages WHERE id > $1 ORDER BY id LIMIT $2", after, PAGE)).await?;
        each(&rows, |row| row.get("id"))
    }

    /// The next page of lineages that have changed since they were collected, or have uploads.
    pub async fn lineages_to_collect(&self, after: i64) -> Result<Vec<i64>, Failure> {
        let select = "SELECT id FROM lineages WHERE id > $1 AND (version > collected_version
                      OR id IN (SELECT lineage_id FROM packs WHERE pin_id IS NOT NULL)) ORDER BY id LIMIT $2";
        each(&self.read(sql!(select, after, PAGE)).await?, |row| row.get("id"))
    }

    pub async fn kept(&self, pin: &Pin) -> Result<Kept, Failure> {
        let version = self.read(sql!("SELECT version FROM lineages WHERE id = $1", pin.lineage)).await?;
        let select = format!("{SELECT_CHECKPOINTS} WHERE s.lineage_id = $1 AND NOT c.expired ORDER BY s.name, c.turn");
        let checkpoints = each(&self.read(sql!(select, pin.lineage)).await?, checkpoint)?;
        Ok(Kept { version: version.first().map_or(Ok(0), |row| row.get("version"))?, checkpoints })
    }

    /// `None` if another collector has the lineage, or it is gone.
    pub async fn pin_as_collector(&self, lineage: i64) -> Result<Option<Pin>, Failure> {
        let (db, pin) = (self.clone(), Pin::new(self, lineage));
        pinning(async move {
            let mut tx = db.begin().await?;
            tx.lock_lineage(lineage).await?;
            let is_pinned = !tx.run(pin.insertion(true)).await?.is_empty();
            tx.commit().await?;
            Ok(is_pinned.then_some(pin))
        })
        .await
    }

    /// Applies a sweep and drops abandoned uploads. Refuses if the lineage has changed or anyone else has a pin.
    pub async fn sweep(&self, pin: &Pin, version: i64, sweep: &Sweep) -> Result<bool, Failure> {
        let mut tx = self.begin().await?;
        if tx.lock_lineage(pin.lineage).await? != Some(version) {
            return Ok(false);
        }
        let pins = tx.run(sql!("SELECT id FROM pins WHERE lineage_id = $1", pin.lineage)).await?;
        if each(&pins, |row| row.get::<i64>("id"))? != [pin.id] {
            return Ok(false);
        }
        let uploads = "SELECT id FROM packs WHERE lineage_id = $1 AND pin_id IS NOT NULL";
        let abandoned = each(&tx.run(sql!(uploads, pin.lineage)).await?, |row| row.get("id"))?;
        tx.drop_packs(&abandoned).await?;
        tx.drop_packs(&sweep.packs).await?;
        for (pack, digests) in &sweep.objects {
            for digests in digests.chunks(1024) {
                let mut query = sql!("DELETE FROM objects WHERE pack_id = $1 AND digest IN ", *pack);
                query.push_list(digests);
                tx.run(query).await?;
            }
        }
        if !sweep.leaves_garbage {
            tx.run(sql!("UPDATE lineages SET collected_version = version WHERE id = $1", pin.lineage)).await?;
            let unused =
                "DELETE FROM lineages WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM sessions WHERE lineage_id = $1)";
            tx.run(sql!(unused, pin.lineage)).await?;
        }
        tx.commit().await?;
        Ok(true)
    }

    /// Replaces `old` with the pin's packs, which hold the same objects. Refuses if the pin has lapsed.
    pub async fn replace_packs(&self, pin: &Pin, old: &[i64]) -> Result<bool, Failure> {
        let mut tx = self.begin().await?;
        if tx.hold_packs(pin).await?.is_none() {
            return Ok(false);
        }
        tx.drop_packs(old).await?;
        let collected =
            "UPDATE lineages SET collected_version = version WHERE id = $1 AND collected_version = version - 1";
        tx.run(sql!(collected, pin.lineage)).await?;
        tx.commit().await?;
        Ok(true)
    }

    /// Drops what an import went on uploading after its pin had lapsed and its lineage was removed.
    pub async fn drop_stray_packs(&self) -> Result<(), Failure> {
        let mut tx = self.begin().await?;
        let select = "SELECT id FROM packs WHERE pin_id IS NOT NULL
                      AND NOT EXISTS (SELECT 1 FROM lineages WHERE lineages.id = lineage_id)";
        let stray = each(&tx.run(sql!(select)).await?, |row| row.get("id"))?;
        tx.drop_packs(&stray).await?;
        tx.commit().await
    }

    /// The next page of packs that were dropped at least `delay` ago, and that no reader can still have located.
    pub async fn deletable_packs(&self, delay: Duration, after: i64) -> Result<Vec<Pack>, Failure> {
        let select = "SELECT id, name, size FROM packs p WHERE dropped_at IS NOT NULL AND dropped_at <= {now} - $1
                      AND id > $2 AND NOT EXISTS (
                          SELECT 1 FROM pins JOIN replicas r ON r.id = pins.replica_id AND r.expires_at > {now}
                          WHERE pins.lineage_id = p.lineage_id AND pins.created_at <= p.dropped_at AND NOT collector)
                      ORDER BY id LIMIT $3";
        each(&self.read(sql!(select, delay, after, PAGE)).await?, pack)
    }

    pub async fn forget_pack(&self, pack: &Pack) -> Result<(), Failure> {
        self.write(sql!("DELETE FROM packs WHERE id = $1", pack.id)).await.map(drop)
    }

    /// Those of `names` that have a row.
    pub async fn known_packs(&self, names: &[&str]) -> Result<HashSet<String>, Failure> {
        let mut known = HashSet::new();
        for names in names.chunks(512) {
            let mut query = sql!("SELECT name FROM packs WHERE name IN ");
            query.push_list(names);
            known.extend(each(&self.read(query).await?, |row| row.get::<String>("name"))?);
        }
        Ok(known)
    }

    /// The bytes that held packs take.
    pub async fn held_bytes(&self) -> Result<u64, Failure> {
        let select = "SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) AS bytes FROM packs
                      WHERE pin_id IS NULL AND dropped_at IS NULL";
        one(self.read(sql!(select)).await?)?.count("bytes")
    }
}

impl Tx {
    /// Locks a lineage against commits and new pins, removes its lapsed pins, and returns its version.
    async fn lock_lineage(&mut self, lineage: i64) -> Result<Option<i64>, Failure> {
        let locked = self.run(sql!("SELECT version FROM lineages WHERE id = $1 {lock}", lineage)).await?;
        let lapsed = "DELETE FROM pins WHERE lineage_id = $1
                      AND replica_id NOT IN (SELECT id FROM replicas WHERE expires_at > {now})";
        self.run(sql!(lapsed, lineage)).await?;
        locked.first().map(|row| row.get("version")).transpose()
    }

    async fn drop_packs(&mut self, packs: &[i64]) -> Result<(), Failure> {
        for packs in packs.chunks(256) {
            for head in [
                "DELETE FROM objects WHERE pack_id IN ",
                "UPDATE packs SET pin_id = NULL, dropped_at = {now} WHERE id IN ",
            ] {
                let mut query = sql!(head);
                query.push_list(packs);
                self.run(query).await?;
            }
        }
        Ok(())
    }
}
