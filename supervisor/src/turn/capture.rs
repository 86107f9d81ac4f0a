//! One attempt to capture a completed turn's files. It runs in the background, and waits whenever its outbox is full.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use cairn_shared::Failure;
use cairn_shared::format::Object;
use cairn_shared::proto::supervisor::v1 as wire;
use cairn_shared::sync::lock;

use crate::checkpoint::{Captured, Disk};
use crate::job::blocking;
use crate::outbox::Outbox;

/// What a capture needs to know about the turn that completed.
#[derive(Clone)]
pub struct Completed {
    pub native_root: PathBuf,
    /// The pids of the agent's frozen processes.
    pub frozen: Vec<u32>,
}

pub struct Capture {
    /// The coordinator's name for this attempt.
    pub name: String,
    outbox: Outbox<wire::Object, Result<wire::Captured, Failure>>,
}

impl Capture {
    pub(super) fn begin(name: &str, disk: Arc<Mutex<Disk>>, turn: Completed, full: bool) -> Arc<Self> {
        let capture = Arc::new(Self { name: name.to_owned(), outbox: Outbox::batching() });
        let (producer, finisher) = (capture.clone(), capture.clone());
        let work = blocking(move || {
            let mut disk = lock(&disk);
            // Stop if this attempt was abandoned while it waited for the lock. Its replacement may have run already,
            // and running now would overwrite what the `Disk` remembers of that capture.
            producer.outbox.end().transpose()?;
            disk.capture(&turn.native_root, &turn.frozen, full, &|object| producer.emit(object))
        });
        tokio::spawn(async move { finisher.outbox.finish(work.await.map(to_wire)) });
        capture
    }

    fn emit(&self, object: Object) -> io::Result<()> {
        let bytes = object.wire_bytes();
        futures::executor::block_on(self.outbox.push(object.into(), bytes)).map_err(io::Error::other)
    }

    pub async fn read(&self, after: u64) -> Result<wire::ReadCaptureResponse, Failure> {
        let (objects, end) = self.outbox.read(after).await?;
        Ok(wire::ReadCaptureResponse { objects, captured: end.transpose()? })
    }

    /// Ends the outbox with an error, which also stops the background work when it next sends an object.
    pub fn abandon(&self) {
        self.outbox.finish(Err(Failure::internal("a newer capture has replaced this one")));
    }

    pub fn has_succeeded(&self) -> bool {
        matches!(self.outbox.end(), Some(Ok(_)))
    }
}

fn to_wire(captured: Captured) -> wire::Captured {
    let Captured { roots, skipped_paths, read_bytes, scanned } = captured;
    wire::Captured { roots: Some((&roots).into()), skipped_paths, read_bytes, scanned }
}
