//! Proves that every kept checkpoint is whole.

use std::collections::{HashMap, HashSet};

use cairn_shared::format::Digest;
use cairn_shared::proto::v1::{CheckSummary, Damage};
use cairn_shared::{Failure, Reason};
use tokio::sync::mpsc;

use super::descent::Descent;
use super::{Reader, Storage, pack};
use crate::db::{PinScope, StoredCheckpoint, signed};

/// The checking of one lineage.
struct Check {
    reader: Reader,
    /// Objects that are whole, with all below them.
    sound: HashSet<Digest>,
    /// Why a pack has damaged objects.
    faults: HashMap<i64, Failure>,
    used_packs: HashSet<i64>,
    live_bytes: u64,
}

impl Storage {
    /// Reads every node, and checks that every chunk's pack is there at its size. `read_data` hashes the chunks too.
    pub async fn check(&self, read_data: bool, damage: mpsc::Sender<Damage>) -> Result<CheckSummary, Failure> {
        let sizes = self.pack_sizes().await?;
        let (mut summary, mut after) = (CheckSummary::default(), 0);
        loop {
            let lineages = self.db.lineages(after).await?;
            let Some(last) = lineages.last() else { return Ok(summary) };
            after = *last;
            for lineage in lineages {
                let reader = self.read_lineage(lineage, PinScope::Lineage).await?;
                let checkpoints = self.db.kept_checkpoints(&reader.pin).await?;
                let mut check = Check::new(reader);
                check.audit_packs(|pack| read_data || sizes.get(&pack.name) != Some(&pack.size)).await?;
                for checkpoint in checkpoints {
                    summary.checkpoints += 1;
                    if let Some(found) = check.checkpoint(&checkpoint).await? {
                        summary.damaged_checkpoints += 1;
                        damage.send(found).await.map_err(Failure::internal)?;
                    }
                }
                summary.objects += signed(check.sound.len() as u64);
                summary.packs += signed(check.used_packs.len() as u64);
                summary.live_bytes += signed(check.live_bytes);
                check.reader.pin.release().await?;
            }
        }
    }

    async fn pack_sizes(&self) -> Result<HashMap<String, u64>, Failure> {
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
        Self { reader, sound: HashSet::new(), faults: HashMap::new(), used_packs: HashSet::new(), live_bytes: 0 }
    }

    async fn audit_packs(&mut self, is_suspect: impl Fn(&crate::db::Pack) -> bool) -> Result<(), Failure> {
        for pack in self.reader.storage.db.held_packs(&self.reader.pin).await? {
            if is_suspect(&pack) {
                self.audit(pack.id).await?;
            }
        }
        Ok(())
    }

    async fn audit(&mut self, pack: i64) -> Result<(), Failure> {
        let audit = self.reader.audit(pack).await?;
        if !audit.damaged.is_empty() {
            self.faults.insert(pack, audit.failure);
        }
        Ok(())
    }

    async fn checkpoint(&mut self, checkpoint: &StoredCheckpoint) -> Result<Option<Damage>, Failure> {
        match self.descend(checkpoint).await {
            Ok(()) => Ok(None),
            Err(failure) if matches!(failure.reason, Reason::ObjectMissing | Reason::ObjectDamaged) => {
                Ok(Some(Damage {
                    owner: checkpoint.owner.to_string(),
                    checkpoint: checkpoint.summary.name.clone(),
                    reason: failure.reason.to_string(),
                    message: failure.message.split(';').next().unwrap_or_default().to_owned(),
                }))
            }
            Err(failure) => Err(failure),
        }
    }

    /// Checks what the checkpoint adds to those that were found sound.
    async fn descend(&mut self, checkpoint: &StoredCheckpoint) -> Result<(), Failure> {
        let mut descent = Descent::default();
        descent.skip = std::mem::take(&mut self.sound);
        descent.add(checkpoint.digest, &checkpoint.manifest);
        let descended = descent.finish(&self.reader).await;
        self.sound = descent.skip;
        descended?;

        let found: Vec<_> = descent.found.into_iter().collect();
        let locations = self.reader.locate(&found).await?;
        for damaged in locations.iter().filter(|location| location.damaged) {
            // It may have been marked long ago, and put right since from a backup.
            if !self.faults.contains_key(&damaged.pack) {
                self.audit(damaged.pack).await?;
            }
            if let Some(failure) = self.faults.get(&damaged.pack) {
                return Err(failure.clone());
            }
        }
        self.used_packs.extend(locations.iter().map(|location| location.pack));
        self.live_bytes += locations.iter().map(|location| location.size).sum::<u64>();
        self.sound.extend(found);
        Ok(())
    }
}
