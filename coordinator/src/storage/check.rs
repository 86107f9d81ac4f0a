//! Checks that every kept checkpoint can still be read in full.

use std::collections::{HashMap, HashSet};

use cairn_shared::format::Digest;
use tokio::sync::mpsc;

use super::traversal::Traversal;
use super::{Reader, Storage, pack};
use crate::db::PinScope;
use crate::model::{Checkpoint, CheckpointName, LineageId, Name, PackId};
use crate::storage::StorageError;

/// A checkpoint that cannot be restored.
pub struct Damage {
    pub owner: Name,
    pub checkpoint: CheckpointName,
    pub error: StorageError,
}

/// What a check of the whole store looked at.
#[derive(Default)]
pub struct CheckSummary {
    pub checkpoints: u64,
    pub damaged_checkpoints: u64,
    /// The objects that sound checkpoints need, their stored size, and the packs that hold them.
    pub objects: u64,
    pub live_bytes: u64,
    pub packs: u64,
}

/// The state of checking one lineage.
struct Check {
    reader: Reader,
    /// Objects that are intact, as is everything that they link to.
    sound: HashSet<Digest>,
    /// The error to report for each pack that has damaged objects.
    pack_errors: HashMap<PackId, StorageError>,
    /// The lineage's own packs. A base's are counted with the base.
    own_packs: HashSet<PackId>,
    used_packs: HashSet<PackId>,
    objects: u64,
    live_bytes: u64,
}

impl Storage {
    /// Checks the whole store, and sends each damaged checkpoint to `damage`. It reads every node, and checks that
    /// every pack is there with the right size. With `read_data` it hashes the chunks too.
    pub async fn check(&self, read_data: bool, damage: mpsc::Sender<Damage>) -> Result<CheckSummary, StorageError> {
        let sizes = self.pack_sizes().await?;
        let mut summary = CheckSummary::default();
        // Bases come first, so that damage to their packs is on record when their sessions are checked.
        for have_base in [false, true] {
            let mut after = LineageId::default();
            loop {
                let lineages = self.db.lineages(have_base, after).await?;
                let Some(last) = lineages.last() else { break };
                after = *last;
                for lineage in lineages {
                    let mut check = Check::new(self.read_lineage(lineage, PinScope::Lineage).await?);
                    check
                        .run(|pack| read_data || sizes.get(&pack.name) != Some(&pack.size), &mut summary, &damage)
                        .await?;
                }
            }
        }
        Ok(summary)
    }

    async fn pack_sizes(&self) -> Result<HashMap<String, u64>, StorageError> {
        let (mut sizes, mut after) = (HashMap::new(), None);
        loop {
            let listed = self.store.list(pack::FOLDER, after.as_deref()).await?;
            let Some(last) = listed.last() else { return Ok(sizes) };
            after = Some(last.key.clone());
            sizes
                .extend(listed.iter().filter_map(|object| Some((pack::name_in(&object.key)?.to_owned(), object.size))));
        }
    }
}

impl Check {
    fn new(reader: Reader) -> Self {
        let (sound, pack_errors, own_packs, used_packs) = Default::default();
        Self { reader, sound, pack_errors, own_packs, used_packs, objects: 0, live_bytes: 0 }
    }

    async fn run(
        &mut self,
        is_suspect: impl Fn(&crate::db::Pack) -> bool,
        summary: &mut CheckSummary,
        damage: &mpsc::Sender<Damage>,
    ) -> Result<(), StorageError> {
        let (db, pin) = (self.reader.storage.db.clone(), self.reader.pin.clone());
        let checkpoints = db.kept_checkpoints(&pin).await?;
        for pack in db.held_packs(&pin).await? {
            self.own_packs.insert(pack.id);
            if is_suspect(&pack) {
                self.audit(pack.id).await?;
            }
        }
        for checkpoint in checkpoints {
            summary.checkpoints += 1;
            if let Some(found) = self.checkpoint(&checkpoint).await? {
                summary.damaged_checkpoints += 1;
                damage
                    .send(found)
                    .await
                    .map_err(|_| StorageError::internal("nobody is reading the check's results"))?;
            }
        }
        summary.objects += self.objects;
        summary.packs += self.used_packs.len() as u64;
        summary.live_bytes += self.live_bytes;
        Ok(pin.release().await?)
    }

    async fn audit(&mut self, pack: PackId) -> Result<(), StorageError> {
        let audit = self.reader.audit(pack).await?;
        if !audit.damaged.is_empty() {
            self.pack_errors.insert(pack, audit.error);
        }
        Ok(())
    }

    async fn checkpoint(&mut self, checkpoint: &Checkpoint) -> Result<Option<Damage>, StorageError> {
        match self.traverse(checkpoint).await {
            Ok(()) => Ok(None),
            Err(error) if error.kind.is_data_loss() => {
                Ok(Some(Damage { owner: checkpoint.owner.clone(), checkpoint: checkpoint.summary.name.clone(), error }))
            }
            Err(error) => Err(error),
        }
    }

    /// Checks the checkpoint's objects, skipping those that an earlier checkpoint showed to be sound.
    async fn traverse(&mut self, checkpoint: &Checkpoint) -> Result<(), StorageError> {
        let mut traversal = Traversal::default();
        traversal.skip = std::mem::take(&mut self.sound);
        traversal.add(checkpoint.summary.digest, &checkpoint.manifest);
        let traversed = traversal.finish(&self.reader).await;
        self.sound = traversal.skip;
        traversed?;

        let found: Vec<_> = traversal.found.into_iter().collect();
        let locations = self.reader.locate(&found).await?;
        for damaged in locations.iter().filter(|location| location.damaged) {
            // The mark may be old, and the pack since restored from a backup, so read it again.
            if !self.pack_errors.contains_key(&damaged.pack) {
                self.audit(damaged.pack).await?;
            }
            if let Some(error) = self.pack_errors.get(&damaged.pack) {
                return Err(error.clone());
            }
        }
        for location in locations.iter().filter(|location| self.own_packs.contains(&location.pack)) {
            self.used_packs.insert(location.pack);
            (self.objects, self.live_bytes) = (self.objects + 1, self.live_bytes + location.size);
        }
        self.sound.extend(found);
        Ok(())
    }
}
