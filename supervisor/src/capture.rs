//! Captures the files of a turn or a visit that has ended. An attempt runs in the background, and waits whenever its
//! outbox is full.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use cairn_shared::Failure;
use cairn_shared::format::Object;
use cairn_shared::proto::supervisor::v1 as wire;
use cairn_shared::sync::lock;

use crate::checkpoint::{Captured, Disk};
use crate::failure::stale;
use crate::job::blocking;
use crate::outbox::Outbox;

/// The attempts to capture one turn or visit. Only the latest runs.
pub struct Captures {
    disk: Arc<Mutex<Disk>>,
    /// Set once the files have stopped changing.
    at_rest: OnceLock<AtRest>,
    current: Mutex<Option<Arc<Capture>>>,
}

#[derive(Clone)]
struct AtRest {
    native_root: PathBuf,
    /// The pids of the agent's frozen processes.
    frozen: Vec<u32>,
}

pub struct Capture {
    /// The coordinator's name for this attempt.
    name: String,
    outbox: Outbox<wire::Object, Result<wire::Captured, Failure>>,
}

impl Captures {
    pub fn new(disk: Arc<Mutex<Disk>>) -> Self {
        Self { disk, at_rest: OnceLock::new(), current: Mutex::default() }
    }

    /// Lets captures begin. Every process of the agent must be dead, or be frozen and listed in `frozen`.
    pub fn allow(&self, native_root: PathBuf, frozen: Vec<u32>) {
        self.at_rest.get_or_init(|| AtRest { native_root, frozen });
    }

    /// Returns the attempt with this name. A new name abandons the current attempt and starts another.
    pub fn attempt(&self, name: &str, full: bool) -> Result<Arc<Capture>, Failure> {
        let at_rest = self.at_rest.get().ok_or_else(|| stale("holds no completed turn"))?;
        let mut current = lock(&self.current);
        if let Some(replaced) = current.take_if(|capture| capture.name != name) {
            replaced.abandon();
        }
        Ok(current.get_or_insert_with(|| Capture::begin(name, self.disk.clone(), at_rest.clone(), full)).clone())
    }

    pub fn has_succeeded(&self) -> bool {
        lock(&self.current).as_ref().is_some_and(|capture| matches!(capture.outbox.end(), Some(Ok(_))))
    }
}

impl Capture {
    fn begin(name: &str, disk: Arc<Mutex<Disk>>, at_rest: AtRest, full: bool) -> Arc<Self> {
        let capture = Arc::new(Self { name: name.to_owned(), outbox: Outbox::batching() });
        let (producer, finisher) = (capture.clone(), capture.clone());
        let work = blocking(move || {
            let mut disk = lock(&disk);
            // Stop if this attempt was abandoned while it waited for the lock. Its replacement may have run already,
            // and running now would overwrite what the `Disk` remembers of that capture.
            producer.outbox.end().transpose()?;
            disk.capture(&at_rest.native_root, &at_rest.frozen, full, &|object| producer.emit(object))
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
    fn abandon(&self) {
        self.outbox.finish(Err(Failure::internal("a newer capture has replaced this one")));
    }
}

fn to_wire(captured: Captured) -> wire::Captured {
    let Captured { roots, skipped_paths, read_bytes, scanned, is_layered } = captured;
    wire::Captured { roots: Some((&roots).into()), skipped_paths, read_bytes, scanned, is_layered }
}
