//! Reads a finished turn's files from its sandbox, then verifies and stores them, ready for the commit in `finish.rs`.

use std::time::Duration;

use cairn_shared::format::{FormatError, Manifest, Object, Origin, Roots};
use cairn_shared::limits::{LISTED_ITEM_BYTES, LISTED_ITEMS};
use cairn_shared::proto::supervisor::v1 as wire;
use cairn_shared::proto::supervisor::v1::ReadCaptureRequest;
use cairn_shared::{Failure, Reason};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::execute::Executed;
use super::{EMPTY_READ_INTERVAL, Turn};
use crate::db::{PinScope, failpoint};
use crate::engine::turn::error::TurnError;
use crate::model::Name;
use crate::sandbox::{CALL_TIMEOUT, Sandbox, SupervisorConnection};
use crate::storage::{Reader, StorageError, Upload, Walk, require_restorable, verify_transcript};

/// Enough for the largest checkpoint over the slowest tunnel.
const CAPTURE_TIMEOUT: Duration = Duration::from_secs(4 * 3600);

/// A checkpoint that is verified and durable, and not yet committed.
pub struct Captured {
    /// Holds the pin that keeps the checkpoint's objects from the garbage collector until the commit.
    pub reader: Reader,
    pub manifest: Manifest,
    pub stored_bytes: u64,
    pub changed_files: u64,
}

impl Turn {
    /// Captures the sandbox's files. Normally only new objects are sent, and the rest are expected to be in the store.
    /// If that turns out to be wrong, it tries once more with every object.
    pub(super) async fn capture(
        &mut self,
        sandbox: &Sandbox,
        executed: &Executed,
        scope: PinScope<'_>,
    ) -> Result<Captured, TurnError> {
        failpoint::hit("before_capture").await?;
        let capture = async {
            // If damage was found in the lineage, a full capture replaces the damaged objects with sound copies.
            match self.capture_once(sandbox, executed, scope, self.leased.has_new_damage).await {
                // An object that the sandbox left out as already stored may be damaged, or collected meanwhile.
                Err(error) if error.is_object_fault() => {
                    self.capture_once(sandbox, executed, PinScope::Lineage, true).await
                }
                captured => captured,
            }
        };
        let too_long = |_| Reason::TurnTimeout.because("the sandbox took more than four hours to send its files");
        tokio::time::timeout(CAPTURE_TIMEOUT, capture).await.map_err(too_long)?
    }

    /// Receives and stores the objects, and checks that the checkpoint can be restored and continues its parent's
    /// transcript. With `full`, the sandbox sends every object and not only the new ones.
    async fn capture_once(
        &mut self,
        sandbox: &Sandbox,
        executed: &Executed,
        scope: PinScope<'_>,
        full: bool,
    ) -> Result<Captured, TurnError> {
        let (sender, mut batches) = mpsc::channel(2);
        let store = async {
            let reader = self.coordinator.storage.read_lineage(self.leased.session.lineage, scope).await?;
            let mut upload = Upload::new(reader);
            while let Some(batch) = batches.recv().await {
                upload.add(batch).await?;
                failpoint::hit("during_capture").await?;
            }
            Ok(upload)
        };
        let (mut captured, upload) = tokio::try_join!(self.receive(&sandbox.connection, full, sender), store)?;
        if captured.scanned {
            self.coordinator.metrics.scans.inc();
        }
        tracing::debug!(read_bytes = captured.read_bytes, scanned = captured.scanned, "captured");
        captured.skipped_paths.truncate(LISTED_ITEMS);
        captured.skipped_paths.iter_mut().for_each(|path| path.truncate(LISTED_ITEM_BYTES));
        self.leased.run.state.skipped_paths = captured.skipped_paths;

        let parent = self.leased.session.head.as_ref();
        let manifest = Manifest {
            origin: Origin::Turn,
            parent: parent.map(|parent| parent.summary.digest),
            session: self.leased.session.name.to_string(),
            roots: captured
                .roots
                .ok_or(FormatError("it has no roots"))
                .and_then(Roots::try_from)
                .map_err(StorageError::from)?,
            run: self.leased.run.name.to_string(),
            generation: sandbox.generation.0.unsigned_abs(),
            conversation: Some(executed.conversation.clone()),
            repository: executed.repository.clone(),
        };
        let reader = upload.reader().cached();
        let stored_bytes = upload.finish(&manifest).await?;
        let parent = parent.map(|parent| &parent.manifest);
        require_restorable(&reader, &manifest, parent, self.leased.agent.provider.capacity()).await?;
        verify_transcript(&reader, &manifest, parent).await?;
        let before = parent.map(|parent| &parent.roots.workspace);
        let changed_files =
            Walk::new((&reader, before), (&reader, Some(&manifest.roots.workspace)), b"").count_files().await?;
        self.log.flush().await?;
        Ok(Captured { reader, manifest, stored_bytes, changed_files })
    }

    /// Reads objects from the supervisor into `batches`, and returns the summary that ends the capture.
    async fn receive(
        &self,
        connection: &SupervisorConnection,
        full: bool,
        batches: mpsc::Sender<Vec<Object>>,
    ) -> Result<wire::Captured, TurnError> {
        let mut request = ReadCaptureRequest {
            epoch: self.leased.lease.epoch.0,
            run: self.leased.run.name.to_string(),
            capture: Name::random().to_string(),
            after: 0,
            full,
        };
        loop {
            let (asked, requested_at) = (&request, Instant::now());
            let read = connection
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
