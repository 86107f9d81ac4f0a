//! Gathers the objects that an import makes into batches for its upload.

use std::io;
use std::sync::Mutex;

use cairn_shared::Failure;
use cairn_shared::format::{Digest, Kind, Object, Sink};
use cairn_shared::limits::BATCH_BYTES;
use cairn_shared::sync::lock;
use tokio::sync::mpsc;

/// Collects objects into batches. A [`Sink`] cannot await, so the caller calls [`Self::flush_if_full`] between steps.
pub struct Batcher {
    sender: mpsc::Sender<Vec<Object>>,
    /// The objects that have not been sent, and their size in bytes.
    batch: Mutex<(Vec<Object>, usize)>,
}

impl Batcher {
    pub fn new(sender: mpsc::Sender<Vec<Object>>) -> Self {
        Self { sender, batch: Mutex::default() }
    }

    pub async fn flush_if_full(&self) -> Result<(), Failure> {
        let is_full = lock(&self.batch).1 >= BATCH_BYTES;
        if is_full { self.flush().await } else { Ok(()) }
    }

    pub async fn flush(&self) -> Result<(), Failure> {
        let (objects, _) = std::mem::take(&mut *lock(&self.batch));
        self.sender.send(objects).await.map_err(|_| Failure::internal("the import was abandoned"))
    }
}

impl Sink for Batcher {
    fn put(&self, kind: Kind, digest: Digest, content: &[u8]) -> io::Result<()> {
        let object = Object::seal(kind, digest, content);
        let (objects, bytes) = &mut *lock(&self.batch);
        *bytes += object.wire_bytes();
        objects.push(object);
        Ok(())
    }
}
