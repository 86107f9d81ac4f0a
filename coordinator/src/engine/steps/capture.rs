//! Reads the files of a turn or a visit that has ended, then verifies and stores them, ready to be committed.

use std::time::Duration;

use cairn_shared::format::{Conversation, FormatError, Manifest, Object, Origin, Roots};
use cairn_shared::limits::{LISTED_ITEM_BYTES, LISTED_ITEMS};
use cairn_shared::proto::supervisor::v1 as wire;
use cairn_shared::proto::supervisor::v1::ReadCaptureRequest;
use cairn_shared::{Failure, Reason};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::{EMPTY_READ_INTERVAL, TurnError};
use crate::db::{NewCheckpoint, PinScope, failpoint};
use crate::engine::Coordinator;
use crate::model::repository::Revision;
use crate::model::{Agent, Checkpoint, CheckpointOrigin, Epoch, Generation, LineageId, Name};
use crate::sandbox::{CALL_TIMEOUT, SupervisorConnection};
use crate::storage::{Reader, StorageError, Upload, Walk, require_restorable, require_room, verify_transcript};

/// Enough for the largest checkpoint over the slowest tunnel.
const CAPTURE_TIMEOUT: Duration = Duration::from_secs(4 * 3600);

/// Which sandbox to capture, and what its checkpoint will say.
pub struct Capture<'a> {
    pub coordinator: &'a Coordinator,
    pub connection: &'a SupervisorConnection,
    pub epoch: Epoch,
    pub agent: &'a Agent,
    pub session: &'a Name,
    pub lineage: LineageId,
    pub parent: Option<&'a Checkpoint>,
    /// The run and its sandbox's generation. `None` for a visit.
    pub run: Option<(&'a Name, Generation)>,
    pub repository: Option<Revision>,
    pub transcript: Transcript,
    /// A salvage is kept even if it is over the agent's sizes, since it can be read. It cannot then be recovered.
    pub is_salvage: bool,
}

/// Where a new checkpoint's conversation comes from.
#[derive(Clone)]
pub enum Transcript {
    /// The sandbox's, which must begin with the parent's.
    Continued(Conversation),
    /// The sandbox's, which replaces the parent's.
    New(Conversation),
    /// The parent's, whatever the sandbox holds.
    Parents,
    /// There is none yet.
    None,
}

/// A checkpoint that is verified and durable, and not yet committed.
pub struct Captured {
    /// Holds the pin that keeps the checkpoint's objects from the garbage collector until the commit.
    pub reader: Reader,
    pub manifest: Manifest,
    pub stored_bytes: u64,
    pub changed_files: u64,
    /// The paths of the first of those files.
    pub changed_paths: Vec<Vec<u8>>,
    /// Sockets and devices, which a checkpoint cannot hold.
    pub skipped_paths: Vec<Vec<u8>>,
}

impl Captured {
    pub fn to_commit(&self, origin: CheckpointOrigin, edited_paths: Vec<Vec<u8>>) -> NewCheckpoint<'_> {
        let Self { ref reader, ref manifest, stored_bytes, changed_files, .. } = *self;
        NewCheckpoint { pin: reader.pin(), manifest, stored_bytes, changed_files, origin, edited_paths }
    }

    /// Whether anything in the workspace or the home differs from `parent`.
    pub fn has_changes(&self, parent: Option<&Checkpoint>) -> bool {
        let Roots { workspace, home, .. } = &self.manifest.roots;
        match parent.map(|parent| &parent.manifest.roots) {
            // Only what is inside counts. A root's own time changes with any temporary file.
            Some(before) => workspace.body != before.workspace.body || home.body != before.home.body,
            None => self.changed_files > 0,
        }
    }
}

impl Capture<'_> {
    /// Captures the sandbox's files. Unless it is `full`, only new objects are sent, and the rest are expected to be in
    /// the store. If that turns out to be wrong, it tries once more with every object.
    pub async fn run(&self, scope: PinScope<'_>, full: bool) -> Result<Captured, TurnError> {
        failpoint::hit("before_capture").await?;
        let capture = async {
            match self.attempt(scope, full).await {
                // An object that the sandbox left out as already stored may be damaged, or collected meanwhile.
                Err(error) if error.is_object_fault() => self.attempt(PinScope::Lineage, true).await,
                captured => captured,
            }
        };
        let too_long = |_| Reason::TurnTimeout.because("the sandbox took more than four hours to send its files");
        tokio::time::timeout(CAPTURE_TIMEOUT, capture).await.map_err(too_long)?
    }

    /// Receives and stores the objects, and checks that the checkpoint can be restored and has its transcript.
    async fn attempt(&self, scope: PinScope<'_>, full: bool) -> Result<Captured, TurnError> {
        let (sender, mut batches) = mpsc::channel(2);
        let store = async {
            let mut upload = Upload::new(self.coordinator.storage.read_lineage(self.lineage, scope).await?);
            while let Some(batch) = batches.recv().await {
                upload.add(batch).await?;
                failpoint::hit("during_capture").await?;
            }
            Ok(upload)
        };
        let (captured, mut upload) = tokio::try_join!(self.receive(full, sender), store)?;
        if captured.scanned {
            self.coordinator.metrics.scans.inc();
        }
        tracing::debug!(read_bytes = captured.read_bytes, scanned = captured.scanned, "captured");

        let roots = captured.roots.ok_or(FormatError("it has no roots")).and_then(Roots::try_from);
        let (manifest, reader) = (self.manifest(roots.map_err(StorageError::from)?), upload.reader().cached());
        upload.add_if_empty(&manifest.roots.native).await?;
        let stored_bytes = upload.finish(&manifest).await?;
        let parent = self.parent.map(|parent| &parent.manifest);
        require_restorable(&reader, &manifest, parent, self.agent.provider.capacity()).await?;
        if captured.is_layered && !self.is_salvage {
            require_room(&reader, &manifest, parent, self.agent.provider.capacity()).await?;
        }
        match self.transcript {
            Transcript::Continued(_) => verify_transcript(&reader, &manifest, parent).await?,
            Transcript::New(_) => verify_transcript(&reader, &manifest, None).await?,
            Transcript::Parents | Transcript::None => {}
        }
        let (before, mut changed_paths) = (parent.map(|parent| &parent.roots.workspace), Vec::new());
        let changes = Walk::new((&reader, before), (&reader, Some(&manifest.roots.workspace)), b"");
        let changed_files = changes.list_files(&mut changed_paths, LISTED_ITEMS).await?;
        let [changed_paths, skipped_paths] = [changed_paths, captured.skipped_paths].map(shortened);
        Ok(Captured { reader, manifest, stored_bytes, changed_files, changed_paths, skipped_paths })
    }

    fn manifest(&self, mut roots: Roots) -> Manifest {
        let conversation = match &self.transcript {
            Transcript::Continued(conversation) | Transcript::New(conversation) => Some(conversation.clone()),
            Transcript::None => None,
            Transcript::Parents => {
                roots.native =
                    self.parent.map_or_else(Roots::empty_root, |parent| parent.manifest.roots.native.clone());
                self.parent.and_then(|parent| parent.manifest.conversation.clone())
            }
        };
        Manifest {
            origin: Origin::Turn,
            parent: self.parent.map(|parent| parent.summary.digest),
            session: self.session.to_string(),
            roots,
            run: self.run.map(|(run, _)| run.to_string()).unwrap_or_default(),
            generation: self.run.map_or(0, |(_, generation)| generation.0.unsigned_abs()),
            conversation,
            repository: self.repository.clone(),
        }
    }

    /// Reads objects from the supervisor into `batches`, and returns the summary that ends the capture.
    async fn receive(&self, full: bool, batches: mpsc::Sender<Vec<Object>>) -> Result<wire::Captured, TurnError> {
        let mut request = ReadCaptureRequest {
            epoch: self.epoch.0,
            run: self.run.map(|(run, _)| run.to_string()).unwrap_or_default(),
            capture: Name::random().to_string(),
            after: 0,
            full,
        };
        loop {
            let (asked, requested_at) = (&request, Instant::now());
            let read = self
                .connection
                .call(CALL_TIMEOUT, |mut client| async move { client.read_capture(asked.clone()).await })
                .await?;
            if read.objects.is_empty() && read.captured.is_none() {
                sleep_until(requested_at + EMPTY_READ_INTERVAL).await;
            }
            request.after += read.objects.len() as u64;
            let objects =
                read.objects.into_iter().map(Object::try_from).collect::<Result<_, _>>().map_err(StorageError::from)?;
            batches.send(objects).await.map_err(Failure::internal)?;
            if let Some(captured) = read.captured {
                return Ok(captured);
            }
        }
    }
}

fn shortened(mut paths: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    paths.truncate(LISTED_ITEMS);
    paths.iter_mut().for_each(|path| path.truncate(LISTED_ITEM_BYTES));
    paths
}
