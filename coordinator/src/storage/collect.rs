//! Garbage collection, while sessions are being written and read.
//!
//! Any replica may collect, but each lineage has one collector at a time: the one with its collector pin. It *marks*
//! the objects that the kept and the pinned checkpoints reach, *sweeps* the rest out of sight in one transaction, and
//! repacks. A pack's bytes are deleted last, `gc_delay` after it is dropped. Nothing is locked during the marking or
//! the copying, so the races are:
//!
//! - **A commit lands between the marking and the sweep.** It records which held objects it reused. If the sweep would
//!   drop one of them, it is refused, and the collector marks again.
//! - **The sweep lands during an upload.** It flags the upload's pin. The commit then checks that all it reused is
//!   still held, and if not, the turn is captured again.
//! - **A pack is repacked under a reader.** The reader finds the pack gone, and looks its objects up again.
//!
//! A sweep is also refused while someone else has pinned the whole lineage, as a check of the store, a repeated capture
//! and older releases do. If refusals go on for a few seconds, the lineage is left for the next collection.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use cairn_shared::format::Digest;
use futures::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::repack::{PackUsage, worth_repacking};
use super::traversal::Traversal;
use super::{Reader, Storage, pack};
use crate::db::{Location, Pack, Sweep, Swept, failpoint};
use crate::model::{LineageId, LineageVersion, PackId};
use crate::storage::{StorageError, StorageErrorKind};

/// A sweep that is refused is tried again at least this often, and for at least this long.
const SWEEP_ATTEMPTS: u32 = 5;
const RETRY_SWEEP_FOR: Duration = Duration::from_secs(3);
/// How many packs are listed or deleted together. One at a time would not keep up with many sessions writing at once.
const PACKS_AT_ONCE: usize = 32;

/// What a collection did, or in a dry run would have done.
#[derive(Default)]
pub struct CollectionReport {
    /// Dropping removes objects from the database. A dropped pack's bytes are deleted `gc_delay` later.
    pub dropped_objects: u64,
    pub dropped_packs: u64,
    pub repacked_packs: u64,
    pub deleted_packs: u64,
    pub deleted_bytes: u64,
    /// Lineages that were in use, and so may still have garbage.
    pub busy_lineages: u64,
    /// Lineages that were left alone because they have lost data.
    pub damaged_lineages: u64,
}

/// What the held packs of a lineage contain, and which of those objects are marked as reachable.
#[derive(Default)]
struct Inventory {
    marks: Traversal,
    /// The manifests that have been marked from, and whether any of them is no longer kept.
    marked: HashSet<Digest>,
    has_stale_marks: bool,
    packs: HashMap<PackId, (Pack, Vec<HeldObject>)>,
}

struct HeldObject {
    digest: Digest,
    size: u64,
    damaged: bool,
}

impl Storage {
    /// Collects garbage, and deletes the packs that were dropped at least `delay` ago. It looks only at lineages that
    /// have changed, so idle sessions cost nothing.
    pub async fn collect(
        &self,
        delay: Duration,
        dry_run: bool,
        report: &mut CollectionReport,
    ) -> Result<(), StorageError> {
        self.verify_store().await?;
        let (mut after, mut first_error) = (LineageId::default(), None);
        if !dry_run {
            self.db.expire_salvages().await?;
        }
        loop {
            let lineages = self.db.lineages_to_collect(after).await?;
            let Some(last) = lineages.last() else { break };
            after = *last;
            for lineage in lineages {
                match self.collect_lineage(lineage, dry_run, report).await {
                    Err(error) if error.kind.is_data_loss() => {
                        tracing::warn!(failure = error.explain(), "not collecting a damaged lineage");
                        report.damaged_lineages += 1;
                    }
                    // Report the error at the end. If the store is full, only the deletions below can free space.
                    Err(error) => drop(first_error.get_or_insert(error)),
                    Ok(()) => {}
                }
            }
        }
        self.delete_dropped(delay, dry_run, report).await?;
        first_error.map_or(Ok(()), Err)
    }

    async fn collect_lineage(
        &self,
        lineage: LineageId,
        dry_run: bool,
        report: &mut CollectionReport,
    ) -> Result<(), StorageError> {
        let Some(pin) = self.db.pin_as_collector(lineage).await? else {
            report.busy_lineages += 1;
            return Ok(());
        };
        let reader = Reader::new(self.clone(), pin);
        let collected = self.sweep_and_repack(&reader, dry_run, report).await;
        reader.pin.release().await?;
        collected
    }

    async fn sweep_and_repack(
        &self,
        reader: &Reader,
        dry_run: bool,
        report: &mut CollectionReport,
    ) -> Result<(), StorageError> {
        let (mut inventory, mut refusals, mut give_up) = (Inventory::default(), 0, None);
        let (sweep, usage) = loop {
            let version = inventory.update(reader).await?;
            let (sweep, usage) = inventory.plan(version);
            failpoint::hit("before_sweep").await?;
            let swept = if dry_run { Swept::Done } else { self.db.sweep(&reader.pin, &sweep).await? };
            if swept != Swept::Refused {
                report.busy_lineages += u64::from(swept == Swept::InUse);
                break (sweep, usage);
            }
            refusals += 1;
            if Instant::now() > *give_up.get_or_insert(Instant::now() + RETRY_SWEEP_FOR) && refusals >= SWEEP_ATTEMPTS {
                let objects = sweep.unreached.len();
                tracing::warn!(
                    objects,
                    "garbage is left for next time: a check or an older replica is using its lineage"
                );
                report.busy_lineages += 1;
                return Ok(());
            }
            sleep(Duration::from_millis(rand::random_range(5..40))).await;
        };
        failpoint::hit("after_sweep").await?;
        let in_packs = sweep.packs.iter().filter_map(|id| inventory.packs.get(id)).map(|(_, objects)| objects.len());
        let dropped: usize = in_packs.chain(sweep.objects.iter().map(|(_, digests)| digests.len())).sum();
        report.dropped_objects += dropped as u64;
        drop(inventory);

        let chosen = worth_repacking(usage);
        let is_repacked = dry_run
            || match self.repack(reader, &chosen).await {
                Err(error) if error.kind == StorageErrorKind::StoreFull => false,
                is_repacked => is_repacked?,
            };
        let repacked = if is_repacked { chosen.len() } else { 0 };
        report.repacked_packs += repacked as u64;
        report.dropped_packs += (sweep.packs.len() + repacked) as u64;
        Ok(())
    }

    async fn delete_dropped(
        &self,
        delay: Duration,
        dry_run: bool,
        report: &mut CollectionReport,
    ) -> Result<(), StorageError> {
        if !dry_run {
            self.db.drop_abandoned_packs().await?;
        }
        let mut after = PackId::default();
        loop {
            let packs = self.db.deletable_packs(delay, after).await?;
            let Some(last) = packs.last() else { return Ok(()) };
            after = last.id;
            for dropped in packs.chunks(PACKS_AT_ONCE) {
                if !dry_run {
                    try_join_all(dropped.iter().map(async |it| self.store.delete(&pack::key(it)).await)).await?;
                    failpoint::hit("after_delete_pack").await?;
                    self.db.forget_packs(dropped).await?;
                }
                report.deleted_packs += dropped.len() as u64;
                report.deleted_bytes += dropped.iter().map(|pack| pack.size).sum::<u64>();
            }
        }
    }

    /// Deletes the packs in the store that have no row and are older than `delay`. A pack gets its row before it is
    /// stored, so no upload can be using them. This lists the whole store.
    pub async fn delete_orphans(
        &self,
        delay: Duration,
        dry_run: bool,
        report: &mut CollectionReport,
    ) -> Result<(), StorageError> {
        self.verify_store().await?;
        let before = |age: Duration| SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH);
        let (cutoff, mut after) = (before(delay), None);
        loop {
            let listed = self.store.list(pack::FOLDER, after.as_deref()).await?;
            let Some(last) = listed.last() else { break };
            after = Some(last.key.clone());
            let old = listed.iter().filter(|object| object.modified <= cutoff);
            let old: Vec<_> = old.filter_map(|object| Some((pack::name_in(&object.key)?, object))).collect();
            let known = self.db.known_packs(&old.iter().map(|(name, _)| *name).collect::<Vec<_>>()).await?;
            for (_, orphan) in old.into_iter().filter(|(name, _)| !known.contains(*name)) {
                if !dry_run {
                    self.store.delete(&orphan.key).await?;
                }
                report.deleted_packs += 1;
                report.deleted_bytes += orphan.size;
            }
        }
        if !dry_run {
            self.store.remove_unfinished(before(Duration::from_secs(3600))).await?;
        }
        Ok(())
    }
}

impl Inventory {
    /// Adds the packs and marks the checkpoints that are new since the last call. Returns the lineage's version from
    /// before it looked.
    ///
    /// The order of the reads matters. The version comes first, so any pack that is missed was committed after it, and
    /// the sweep checks what that commit reused. Kept checkpoints come before pinned ones: a reader goes ahead only if
    /// its checkpoint is still kept after pinning, so one that expires meanwhile is in at least one of the two lists.
    async fn update(&mut self, reader: &Reader) -> Result<LineageVersion, StorageError> {
        let (db, pin) = (&reader.storage.db, &reader.pin);
        let version = db.lineage_version(pin).await?;
        let mut new_packs = db.held_packs(pin).await?;
        new_packs.retain(|pack| !self.packs.contains_key(&pack.id));
        reader.remember_keys(&new_packs);
        for packs in new_packs.chunks(PACKS_AT_ONCE) {
            self.packs.extend(packs.iter().map(|pack| (pack.id, (pack.clone(), Vec::new()))));
            let ids: Vec<_> = packs.iter().map(|pack| pack.id).collect();
            for Location { pack, digest, size, damaged, .. } in db.objects_in(&ids).await? {
                self.packs.entry(pack).and_modify(|(_, objects)| objects.push(HeldObject { digest, size, damaged }));
            }
        }
        let kept: Vec<_> =
            db.kept_checkpoints(pin).await?.into_iter().map(|it| (it.summary.digest, it.manifest)).collect();
        let pinned = db.pinned_manifests(pin).await?;
        for (digest, manifest) in kept.iter().chain(&pinned) {
            self.marks.add(*digest, manifest);
            self.marked.insert(*digest);
        }
        // Marks are never taken back, so that each attempt has less to do than the last.
        self.has_stale_marks = self.marked != kept.iter().map(|(digest, _)| *digest).collect();
        self.marks.finish(reader).await?;
        self.marks.chunks.clear();
        Ok(version)
    }

    /// What to drop, and how full each pack is after that.
    fn plan(&self, version: LineageVersion) -> (Sweep, Vec<PackUsage>) {
        let all = || self.packs.values().flat_map(|(_, objects)| objects);
        let mut only_damaged: HashSet<_> = all().filter(|object| object.damaged).map(|object| object.digest).collect();
        for sound in all().filter(|object| !object.damaged) {
            only_damaged.remove(&sound.digest);
        }
        let unreached = all().map(|object| object.digest).filter(|digest| !self.marks.found.contains(digest)).collect();
        let mut sweep = Sweep { version, unreached, leaves_garbage: self.has_stale_marks, ..Sweep::default() };
        let mut usage = Vec::new();
        for (pack, objects) in self.packs.values() {
            // Drop a damaged copy once there is a sound one. Keep duplicate sound copies, in case one has unnoticed
            // damage.
            let is_live = |object: &&HeldObject| {
                self.marks.found.contains(&object.digest) && (!object.damaged || only_damaged.contains(&object.digest))
            };
            let (live, dead): (Vec<_>, Vec<_>) = objects.iter().partition(is_live);
            if live.is_empty() {
                sweep.packs.push(pack.id);
                continue;
            }
            if !dead.is_empty() {
                sweep.objects.push((pack.id, dead.iter().map(|object| object.digest).collect()));
            }
            if live.iter().all(|object| !object.damaged) {
                let live_bytes = live.iter().map(|object| object.size).sum();
                usage.push(PackUsage { pack: pack.id, size: pack.size, live_bytes, live_objects: live.len() });
            }
        }
        (sweep, usage)
    }
}
