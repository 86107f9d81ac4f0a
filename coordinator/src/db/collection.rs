//! The garbage collector's queries. `storage::collect` decides what is garbage, and explains the races with commits and
//! readers.
//!
//! Only the replica that has a lineage's collector pin sweeps or repacks it. A pack that is no longer needed then goes
//! through three steps. Any replica may take the last two, and may repeat them after a crash:
//!
//! - **Hidden.** The sweep sets its `pin_id` to one that no pin has, so lookups stop finding its objects.
//! - **Dropped.** Its objects' rows are deleted, and `dropped_at` is set.
//! - **Deleted.** After `gc_delay`, its bytes are removed from the store, and then its row.
//!
//! A sweep locks the lineage's row, as a commit and a new pin do, so it comes wholly before or after each of them.

use std::collections::HashSet;
use std::time::Duration;

use cairn_shared::format::{Digest, Kind, Manifest};

use super::checkpoints::{SELECT_CHECKPOINTS, checkpoint};
use super::objects::pack;
use super::pins::uncancellable;
use super::salvages::SELECT_SALVAGES;
use super::{Database, Pack, Pin, PinScope, Row, Tx, each, one, sql};
use crate::db::DbError;
use crate::model::{Checkpoint, LineageId, LineageVersion, PackId, PinId};

const PAGE: usize = 500;
/// No pin has this id. Giving it to a pack hides all of the pack's objects at once, as an abandoned upload.
const NO_PIN: PinId = PinId(0);
/// One transaction deletes the rows of about this many objects.
const DROPPED_OBJECTS: u64 = 8192;

/// The garbage of one lineage, which stops being held in a single transaction.
#[derive(Default)]
pub struct Sweep {
    /// The lineage's version before anything was marked.
    pub version: LineageVersion,
    /// Packs that have no live object.
    pub packs: Vec<PackId>,
    /// Dead objects in packs that still have live ones.
    pub objects: Vec<(PackId, Vec<Digest>)>,
    /// The objects in `packs` and `objects` that the marking did not reach. The rest are damaged duplicates.
    pub unreached: HashSet<Digest>,
    /// Whether the lineage needs another collection even if nothing more changes.
    pub leaves_garbage: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Swept {
    Done,
    /// Done, but the lineage has other pins, so there may be more to drop once those are released.
    InUse,
    /// Nothing was dropped, since the marks are out of date or somebody has pinned the whole lineage.
    Refused,
}

impl Database {
    /// The next page of the lineages that have a base, or of those that have none.
    pub async fn lineages(&self, have_base: bool, after: LineageId) -> Result<Vec<LineageId>, DbError> {
        let select = "SELECT id FROM lineages WHERE id > $1 AND (base_id IS NOT NULL) = $3 ORDER BY id LIMIT $2";
        each(&self.read(sql!(select, after, PAGE, have_base)).await?, |row| row.get("id"))
    }

    /// The next page of lineages that have changed since they were collected, or have uploads. A base is left out while
    /// it is kept, since other lineages may link to any of its objects.
    pub async fn lineages_to_collect(&self, after: LineageId) -> Result<Vec<LineageId>, DbError> {
        let select = "SELECT id FROM (
                          SELECT id FROM lineages WHERE version > collected_version AND id > $1
                          UNION SELECT lineage_id FROM packs WHERE pin_id IS NOT NULL AND lineage_id > $1
                              AND EXISTS (SELECT 1 FROM lineages WHERE lineages.id = lineage_id)
                      ) AS changed WHERE NOT EXISTS (SELECT 1 FROM builds WHERE lineage_id = changed.id AND is_kept)
                      ORDER BY id LIMIT $2";
        each(&self.read(sql!(select, after, PAGE)).await?, |row| row.get("id"))
    }

    /// The lineage's version, which rises whenever its kept checkpoints change.
    pub async fn lineage_version(&self, pin: &Pin) -> Result<LineageVersion, DbError> {
        let rows = self.read(sql!("SELECT version FROM lineages WHERE id = $1", pin.lineage)).await?;
        rows.first().map_or(Ok(LineageVersion(0)), |row| row.get("version"))
    }

    /// The lineage's unexpired checkpoints and salvages.
    pub async fn kept_checkpoints(&self, pin: &Pin) -> Result<Vec<Checkpoint>, DbError> {
        // Salvages are read first, so that one which is recovered and then expires in between is found as a turn.
        let salvages =
            format!("{SELECT_SALVAGES} WHERE s.lineage_id = $1 AND NOT v.expired ORDER BY s.name, v.expires_at");
        let salvages = self.read(sql!(salvages, pin.lineage)).await?;
        let turns = format!("{SELECT_CHECKPOINTS} WHERE s.lineage_id = $1 AND NOT c.expired ORDER BY s.name, c.turn");
        self.read(sql!(turns, pin.lineage)).await?.iter().chain(&salvages).map(checkpoint).collect()
    }

    /// The checkpoints that are being read, each with its digest.
    pub async fn pinned_manifests(&self, pin: &Pin) -> Result<Vec<(Digest, Manifest)>, DbError> {
        let select = "SELECT DISTINCT manifest FROM pins WHERE lineage_id = $1 AND LENGTH(manifest) > 0";
        each(&self.read(sql!(select, pin.lineage)).await?, |row| {
            let encoded: Vec<u8> = row.get("manifest")?;
            Ok((Digest::of(Kind::Manifest, &encoded), Manifest::decode(&encoded)?))
        })
    }

    /// Takes the lineage's one collector pin. `None` if another collector has it, or the lineage is gone.
    pub async fn pin_as_collector(&self, lineage: LineageId) -> Result<Option<Pin>, DbError> {
        let (db, pin) = (self.clone(), Pin::new(self, lineage));
        uncancellable(async move {
            let mut tx = db.begin().await?;
            tx.lock_lineage(lineage).await?;
            let is_pinned = pin.inserted(&tx.run(pin.insertion(PinScope::Lineage, true)).await?)?;
            tx.commit().await?;
            Ok(is_pinned.then_some(pin))
        })
        .await
    }

    /// Drops the garbage in `sweep`, unless something may have begun to rely on it since it was marked.
    pub async fn sweep(&self, pin: &Pin, sweep: &Sweep) -> Result<Swept, DbError> {
        let mut tx = self.begin().await?;
        let Some(version) = tx.lock_lineage(pin.lineage).await? else { return Ok(Swept::Refused) };
        // The collector's pin must be the only one on the whole lineage. If it has lapsed, it is missing here.
        let pins = tx.run(sql!("SELECT id, is_narrow FROM pins WHERE lineage_id = $1", pin.lineage)).await?;
        let pins: Vec<(PinId, bool)> = each(&pins, |row| Ok((row.get("id")?, row.get("is_narrow")?)))?;
        let is_only_wide_pin = pins.iter().filter(|(_, is_narrow)| !is_narrow).map(|(id, _)| *id).eq([pin.id]);
        if !is_only_wide_pin || !tx.are_marks_current(pin.lineage, version, sweep).await? {
            return Ok(Swept::Refused);
        }
        tx.hide_packs(&sweep.packs).await?;
        for (pack, digests) in &sweep.objects {
            for digests in digests.chunks(1024) {
                let mut query = sql!("DELETE FROM objects WHERE pack_id = $1 AND digest IN ", *pack);
                query.push_list(digests);
                tx.run(query).await?;
            }
        }
        tx.run(sql!("DELETE FROM reuses WHERE lineage_id = $1", pin.lineage)).await?;
        let is_in_use = pins.len() > 1;
        if is_in_use && !sweep.unreached.is_empty() {
            tx.run(sql!("UPDATE pins SET was_swept = TRUE WHERE lineage_id = $1", pin.lineage)).await?;
        }
        if !is_in_use && !sweep.leaves_garbage && version == sweep.version {
            tx.run(sql!("UPDATE lineages SET collected_version = version WHERE id = $1", pin.lineage)).await?;
            let unused =
                "DELETE FROM lineages WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM sessions WHERE lineage_id = $1)";
            tx.run(sql!(unused, pin.lineage)).await?;
        }
        tx.commit().await?;
        Ok(if is_in_use { Swept::InUse } else { Swept::Done })
    }

    /// Replaces `old` with the pin's packs, which have the same live objects. False if the pin has lapsed.
    pub async fn replace_packs(&self, pin: &Pin, old: &[PackId]) -> Result<bool, DbError> {
        let mut tx = self.begin().await?;
        if tx.hold_packs(pin).await?.is_none() {
            return Ok(false);
        }
        tx.hide_packs(old).await?;
        // `hold_packs` raised the version. If nothing else has, the lineage needs no further collection.
        let collected =
            "UPDATE lineages SET collected_version = version WHERE id = $1 AND collected_version = version - 1";
        tx.run(sql!(collected, pin.lineage)).await?;
        tx.commit().await?;
        Ok(true)
    }

    /// Drops the packs whose pin is gone: those that a sweep hid, and uploads that will never be committed.
    pub async fn drop_abandoned_packs(&self) -> Result<(), DbError> {
        let select = "SELECT id, name, size FROM packs WHERE pin_id IS NOT NULL
                      AND NOT EXISTS (SELECT 1 FROM pins WHERE pins.id = pin_id) LIMIT 256";
        loop {
            let abandoned = each(&self.read(sql!(select)).await?, pack)?;
            let mut objects = 0;
            let has_room = |pack: &&Pack| {
                let had_room = objects < DROPPED_OBJECTS;
                // An estimate: an object takes at least about 64 bytes, and a pack has at most 4,096.
                objects += (pack.size / 64).min(4096);
                had_room
            };
            let ids: Vec<PackId> = abandoned.iter().take_while(has_room).map(|pack| pack.id).collect();
            if ids.is_empty() {
                return Ok(());
            }
            let mut tx = self.begin().await?;
            for head in [
                "UPDATE packs SET pin_id = NULL, dropped_at = {now} WHERE id IN ",
                "DELETE FROM objects WHERE pack_id IN ",
            ] {
                let mut query = sql!(head);
                query.push_list(&ids);
                tx.run(query).await?;
            }
            tx.commit().await?;
        }
    }

    /// The next page of packs that were dropped at least `delay` ago. A pack is left out while a reader that pinned its
    /// whole lineage before the drop is alive, since that reader may still use the pack's locations.
    pub async fn deletable_packs(&self, delay: Duration, after: PackId) -> Result<Vec<Pack>, DbError> {
        let select = "SELECT id, name, size FROM packs p WHERE dropped_at IS NOT NULL AND dropped_at <= {now} - $1
                      AND id > $2 AND NOT EXISTS (
                          SELECT 1 FROM pins JOIN replicas r ON r.id = pins.replica_id AND r.expires_at > {now}
                          WHERE pins.lineage_id = p.lineage_id AND pins.created_at <= p.dropped_at AND NOT collector
                          AND NOT is_narrow)
                      ORDER BY id LIMIT $3";
        each(&self.read(sql!(select, delay, after, PAGE)).await?, pack)
    }

    pub async fn forget_packs(&self, packs: &[Pack]) -> Result<(), DbError> {
        let mut delete = sql!("DELETE FROM packs WHERE id IN ");
        delete.push_list(&packs.iter().map(|pack| pack.id).collect::<Vec<_>>());
        self.write(delete).await.map(drop)
    }

    /// Which of these pack names the database has a row for.
    pub async fn known_packs(&self, names: &[&str]) -> Result<HashSet<String>, DbError> {
        let mut known = HashSet::new();
        for names in names.chunks(512) {
            let mut query = sql!("SELECT name FROM packs WHERE name IN ");
            query.push_list(names);
            known.extend(each(&self.read(query).await?, |row| row.get::<String>("name"))?);
        }
        Ok(known)
    }

    /// The bytes that held packs take.
    pub async fn held_bytes(&self) -> Result<u64, DbError> {
        if let Some(remembered) = self.local.held_bytes.add(0) {
            return Ok(remembered);
        }
        let select = "SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) AS bytes, COUNT(*) AS packs FROM packs
                      WHERE pin_id IS NULL AND dropped_at IS NULL";
        let row = one(self.read(sql!(select)).await?)?;
        Ok(self.local.held_bytes.remember(row.count("bytes")?, row.count("packs")?))
    }
}

impl Tx {
    /// Locks a lineage against commits and new pins, removes its lapsed pins, and returns its version.
    async fn lock_lineage(&mut self, lineage: LineageId) -> Result<Option<LineageVersion>, DbError> {
        let locked = self.run(sql!("SELECT version FROM lineages WHERE id = $1 {lock}", lineage)).await?;
        let lapsed = "DELETE FROM pins WHERE lineage_id = $1
                      AND replica_id NOT IN (SELECT id FROM replicas WHERE expires_at > {now})";
        self.run(sql!(lapsed, lineage)).await?;
        locked.first().map(|row| row.get("version")).transpose()
    }

    /// Whether the sweep is still safe: every change since the marking must be a commit that reused none of its
    /// garbage. Each such commit leaves a row in `reuses`. A session's removal, or a commit by an older release, raises
    /// the version without one, so the counts differ and the answer is no.
    async fn are_marks_current(
        &mut self,
        lineage: LineageId,
        version: LineageVersion,
        sweep: &Sweep,
    ) -> Result<bool, DbError> {
        let select = "SELECT digests FROM reuses WHERE lineage_id = $1 AND version > $2";
        let commits = self.run(sql!(select, lineage, sweep.version)).await?;
        let revives_garbage = |commit: &Row| {
            let digests: Vec<u8> = commit.get("digests")?;
            Ok(digests.as_chunks().0.iter().any(|digest| sweep.unreached.contains(&Digest(*digest))))
        };
        Ok(commits.len() as i64 == version.0 - sweep.version.0 && !each(&commits, revives_garbage)?.contains(&true))
    }

    async fn hide_packs(&mut self, packs: &[PackId]) -> Result<(), DbError> {
        for packs in packs.chunks(256) {
            let mut query = sql!("UPDATE packs SET pin_id = $1 WHERE id IN ", NO_PIN);
            query.push_list(packs);
            self.run(query).await?;
        }
        Ok(())
    }
}
