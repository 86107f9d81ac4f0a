//! Moves the live objects of sparse and tiny packs into full ones.

use std::collections::HashSet;

use cairn_shared::limits::MIB;

use super::reader::read_groups;
use super::{Reader, Storage, Upload, pack};
use crate::db::failpoint;
use crate::model::PackId;
use crate::storage::StorageError;

const TINY_BYTES: u64 = MIB as u64;
/// Tiny packs are left until there are this many, so that the same bytes are not copied at every collection.
const TINY_PACKS: usize = 8;

pub struct PackUsage {
    pub pack: PackId,
    pub size: u64,
    pub live_bytes: u64,
    pub live_objects: usize,
}

/// Chooses the packs to repack, so that afterwards at least two thirds of every pack is live.
pub fn worth_repacking(packs: Vec<PackUsage>) -> Vec<PackId> {
    let is_sparse = |usage: &PackUsage| 3 * (usage.live_bytes + pack::HEADER_BYTES as u64) < 2 * usage.size;
    let is_tiny = |usage: &PackUsage| usage.size < TINY_BYTES && usage.live_objects < pack::FULL_OBJECTS / 2;
    if !packs.iter().any(is_sparse) && packs.iter().filter(|usage| is_tiny(usage)).count() < TINY_PACKS {
        return Vec::new();
    }
    packs.iter().filter(|usage| is_sparse(usage) || is_tiny(usage)).map(|usage| usage.pack).collect()
}

impl Storage {
    /// Copies the live objects of `packs` into new packs, which then replace them. Every object is verified as it is
    /// copied, and stays held throughout. False if the collector's pin has lapsed, and then nothing is replaced.
    pub(super) async fn repack(&self, reader: &Reader, packs: &[PackId]) -> Result<bool, StorageError> {
        if packs.is_empty() {
            return Ok(true);
        }
        let (mut upload, mut copied) = (Upload::new(reader.clone()), HashSet::new());
        for pack in packs {
            let mut objects = self.db.objects_in(&[*pack]).await?;
            objects.retain(|object| copied.insert(object.digest));
            for group in read_groups(objects) {
                let verified = reader.read_verified(group.clone(), |object, _| object).await?;
                for (object, location) in verified.iter().zip(group) {
                    upload.pack(object, location.facts).await?;
                }
            }
        }
        upload.flush().await?;
        failpoint::hit("before_replace_packs").await?;
        Ok(self.db.replace_packs(&reader.pin, packs).await?)
    }
}
