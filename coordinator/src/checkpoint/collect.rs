//! Garbage collection, online.
//!
//! For each lineage: mark what its kept checkpoints reach, drop the rest in one transaction, and repack. That
//! transaction is refused if a checkpoint came or went since the marking, or if anyone else has a pin, so it cannot
//! take what a capture, restore, fork or reader relies on. Bytes are deleted last, `gc_delay` after their rows.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use cairn_shared::format::Digest;
use cairn_shared::proto::v1::CollectGarbageResponse as Report;
use cairn_shared::{Failure, Reason};
use tokio::time::{Instant, sleep};

use super::descent::Descent;
use super::repack::{Usage, worth_repacking};
use super::{Reader, Storage, pack};
use crate::db::{Location, Pack, Sweep, signed};
use crate::failpoint;

/// How long to look for a quiet moment in one lineage.
const PATIENCE: Duration = Duration::from_secs(3);

/// What the held packs of a lineage contain.
#[derive(Default)]
struct Inventory {
    marks: Descent,
    /// The manifests that have been marked from, and whether any of them is no longer kept.
    marked: HashSet<Digest>,
    has_stale_marks: bool,
    packs: HashMap<i64, (Pack, Vec<Held>)>,
}

struct Held {
    digest: Digest,
    size: u64,
    damaged: bool,
}

impl Storage {
    pub async fn collect(&self, delay: Duration, dry_run: bool) -> Result<Report, Failure> {
        let (mut report, mut after, mut first_failure) = (Report::default(), 0, None);
        loop {
            let lineages = self.db.lineages_to_collect(after).await?;
            let Some(last) = lineages.last() else { break };
            after = *last;
            for lineage in lineages {
                match self.collect_lineage(lineage, dry_run, &mut report).await {
                    Err(failure) if matches!(failure.reason, Reason::ObjectMissing | Reason::ObjectDamaged) => {
                        tracing::warn!(%failure, "not collecting a damaged lineage");
                        report.damaged_lineages += 1;
                    }
                    // The rest must go on: deleting is what mends a full store.
                    Err(failure) => drop(first_failure.get_or_insert(failure)),
                    Ok(()) => {}
                }
            }
        }
        self.delete_dropped(delay, dry_run, &mut report).await?;
        self.delete_orphans(delay, dry_run, &mut report).await?;
        first_failure.map_or(Ok(report), Err)
    }

    async fn collect_lineage(&self, lineage: i64, dry_run: bool, report: &mut Report) -> Result<(), Failure> {
        let Some(pin) = self.db.pin_as_collector(lineage).await? else {
            report.busy_lineages += 1;
            return Ok(());
        };
        let reader = Reader::new(self.clone(), pin);
        let collected = self.sweep_and_repack(&reader, dry_run, report).await;
        reader.pin.release().await.and(collected)
    }

    async fn sweep_and_repack(&self, reader: &Reader, dry_run: bool, report: &mut Report) -> Result<(), Failure> {
        let (mut inventory, mut give_up) = (Inventory::default(), None);
        let (sweep, usage) = loop {
            let version = inventory.update(reader).await?;
            let (sweep, usage) = inventory.plan();
            failpoint::hit("before_sweep").await?;
            if dry_run || self.db.sweep(&reader.pin, version, &sweep).await? {
                break (sweep, usage);
            }
            if Instant::now() > *give_up.get_or_insert(Instant::now() + PATIENCE) {
                report.busy_lineages += 1;
                return Ok(());
            }
            sleep(Duration::from_millis(rand::random_range(5..40))).await;
        };
        failpoint::hit("after_sweep").await?;
        let in_packs = sweep.packs.iter().filter_map(|id| inventory.packs.get(id)).map(|(_, objects)| objects.len());
        let dropped: usize = in_packs.chain(sweep.objects.iter().map(|(_, digests)| digests.len())).sum();
        report.dropped_objects += signed(dropped as u64);
        drop(inventory);

        let chosen = worth_repacking(usage);
        let is_repacked = dry_run
            || match self.repack(reader, &chosen).await {
                Err(failure) if failure.reason == Reason::StoreFull => false,
                is_repacked => is_repacked?,
            };
        let repacked = if is_repacked { chosen.len() } else { 0 };
        report.repacked_packs += signed(repacked as u64);
        report.dropped_packs += signed((sweep.packs.len() + repacked) as u64);
        Ok(())
    }

    async fn delete_dropped(&self, delay: Duration, dry_run: bool, report: &mut Report) -> Result<(), Failure> {
        if !dry_run {
            self.db.drop_stray_packs().await?;
        }
        let mut after = 0;
        loop {
            let packs = self.db.deletable_packs(delay, after).await?;
            let Some(last) = packs.last() else { return Ok(()) };
            after = last.id;
            for dropped in packs {
                if !dry_run {
                    self.store.delete(&pack::key(&dropped)).await?;
                    failpoint::hit("after_delete_pack").await?;
                    self.db.forget_pack(&dropped).await?;
                }
                report.deleted_packs += 1;
                report.deleted_bytes += signed(dropped.size);
            }
        }
    }

    /// A pack has its row before it is stored, so one that is listed and has none is of no use to this database.
    async fn delete_orphans(&self, delay: Duration, dry_run: bool, report: &mut Report) -> Result<(), Failure> {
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
                report.deleted_bytes += signed(orphan.size);
            }
        }
        if !dry_run {
            self.store.remove_unfinished(before(Duration::from_secs(3600))).await?;
        }
        Ok(())
    }
}

impl Inventory {
    /// Takes in the checkpoints and packs that are new since the last call, and returns the version that they are of.
    async fn update(&mut self, reader: &Reader) -> Result<i64, Failure> {
        let db = &reader.storage.db;
        let kept = db.kept(&reader.pin).await?;
        let manifests: HashSet<_> = kept.checkpoints.iter().map(|checkpoint| checkpoint.digest).collect();
        // Marking afresh would take so long that a busy session's next commit always came first.
        self.has_stale_marks |= !self.marked.is_subset(&manifests);
        self.marked = manifests;
        kept.checkpoints.iter().for_each(|checkpoint| self.marks.add(checkpoint));
        self.marks.finish(reader).await?;
        self.marks.chunks.clear();
        for pack in db.held_packs(&reader.pin).await? {
            if let Entry::Vacant(new) = self.packs.entry(pack.id) {
                let held = |Location { digest, size, damaged, .. }| Held { digest, size, damaged };
                let objects = db.objects_in(pack.id).await?.into_iter().map(held).collect();
                new.insert((pack, objects));
            }
        }
        Ok(kept.version)
    }

    /// What to drop, and how full each pack is after that.
    fn plan(&self) -> (Sweep, Vec<Usage>) {
        let all = || self.packs.values().flat_map(|(_, objects)| objects);
        let mut unmended: HashSet<_> = all().filter(|object| object.damaged).map(|object| object.digest).collect();
        for sound in all().filter(|object| !object.damaged) {
            unmended.remove(&sound.digest);
        }
        let (mut sweep, mut usage) = (Sweep { leaves_garbage: self.has_stale_marks, ..Sweep::default() }, Vec::new());
        for (pack, objects) in self.packs.values() {
            // A damaged copy goes once there is a sound one. Sound twins both stay, in case one is damaged unnoticed.
            let is_live = |object: &&Held| {
                self.marks.found.contains(&object.digest) && (!object.damaged || unmended.contains(&object.digest))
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
                usage.push(Usage { pack: pack.id, size: pack.size, live_bytes, live_objects: live.len() });
            }
        }
        (sweep, usage)
    }
}
