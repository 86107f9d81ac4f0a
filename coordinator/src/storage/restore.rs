//! The objects of a checkpoint, in the order that a supervisor wants them: nodes from the top down, then chunks.

use std::collections::BTreeSet;
use std::mem;

use cairn_shared::format::{Kind, Object, Roots};
use cairn_shared::limits::BATCH_BYTES;
use futures::TryStreamExt;
use tokio::sync::mpsc;

use super::Reader;
use super::traversal::Traversal;
use crate::model::Checkpoint;
use crate::storage::StorageError;

/// How many chunks are located at once. They are found in the tree's order, which is close to their order in the packs.
const WINDOW: usize = 32_768;

pub struct Restore {
    reader: Reader,
    traversal: Traversal,
    batch: Vec<Object>,
    batch_bytes: usize,
}

impl Restore {
    pub fn new(reader: Reader, checkpoint: &Checkpoint) -> Self {
        let mut traversal = Traversal::default();
        traversal.add(checkpoint.summary.digest, &checkpoint.manifest);
        Self { reader, traversal, batch: Vec::new(), batch_bytes: 0 }
    }

    /// Leaves out the listing of an empty folder, which a layer's checkpoint has for its transcripts and need not hold.
    pub fn for_layer(reader: Reader, checkpoint: &Checkpoint) -> Self {
        let mut traversal = Traversal::default();
        traversal.skip.extend(Roots::empty_root().link().map(|link| link.digest));
        traversal.add(checkpoint.summary.digest, &checkpoint.manifest);
        Self { reader, traversal, batch: Vec::new(), batch_bytes: 0 }
    }

    /// Sends all of the checkpoint's objects, or stops early if the receiver is gone. Chunks are sent unverified, since
    /// the supervisor hashes them.
    pub async fn send(&mut self, batches: mpsc::Sender<Vec<Object>>) -> Result<(), StorageError> {
        while let Some(objects) = self.traversal.next(&self.reader).await? {
            // The manifest is not sent. It was read only to prove that the store has the one that was committed.
            let nodes = objects.into_iter().filter(|object| object.kind != Kind::Manifest).collect();
            if !self.push(nodes, &batches).await {
                return Ok(());
            }
        }
        // The supervisor can make the folders while the chunks are being located.
        self.flush(&batches).await;
        for start in (0..self.traversal.chunks.len()).step_by(WINDOW) {
            let window = &self.traversal.chunks[start..self.traversal.chunks.len().min(start + WINDOW)];
            let mut groups = std::pin::pin!(self.reader.stored(self.reader.locate(window).await?));
            while let Some(objects) = groups.try_next().await? {
                if !self.push(objects, &batches).await {
                    return Ok(());
                }
            }
        }
        self.flush(&batches).await;
        Ok(())
    }

    /// Audits the packs of the checkpoint's chunks, and fails if any of those chunks is damaged. Call it when a
    /// supervisor has refused what it was sent, to learn whether the store is at fault.
    pub async fn find_damage(&self) -> Result<(), StorageError> {
        for window in self.traversal.chunks.chunks(WINDOW) {
            let locations = self.reader.locate(window).await?;
            for pack in locations.iter().map(|location| location.pack).collect::<BTreeSet<_>>() {
                let audit = self.reader.audit(pack).await?;
                if locations.iter().any(|at| at.pack == pack && audit.damaged.contains(&at.digest)) {
                    return Err(audit.error);
                }
            }
        }
        Ok(())
    }

    /// Adds objects to the batch, sending it whenever it is full. False if the receiver is gone.
    async fn push(&mut self, objects: Vec<Object>, batches: &mpsc::Sender<Vec<Object>>) -> bool {
        for object in objects {
            self.batch_bytes += object.wire_bytes();
            self.batch.push(object);
            if self.batch_bytes >= BATCH_BYTES && !self.flush(batches).await {
                return false;
            }
        }
        true
    }

    async fn flush(&mut self, batches: &mpsc::Sender<Vec<Object>>) -> bool {
        self.batch_bytes = 0;
        self.batch.is_empty() || batches.send(mem::take(&mut self.batch)).await.is_ok()
    }
}
