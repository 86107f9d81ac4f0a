//! Sends a checkpoint to a new sandbox.

use cairn_shared::format::Object;
use cairn_shared::harness::HarnessKind;
use cairn_shared::proto::supervisor::v1::RestoreRequest;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::db::PinScope;
use crate::engine::steps::TurnError;
use crate::model::{Checkpoint, Epoch};
use crate::sandbox::{LONG_CALL_TIMEOUT, SandboxError, SupervisorConnection};
use crate::storage::{Restore, Storage, StorageError};

/// The head, being read from the store a few batches ahead of the sandbox.
pub struct Restoring {
    head: Checkpoint,
    batches: mpsc::Receiver<Vec<Object>>,
    reading: AbortOnDropHandle<Result<Restore, StorageError>>,
}

impl Restoring {
    /// The checkpoint must be its session's head, or be pinned by the caller.
    pub fn begin(storage: &Storage, head: Checkpoint) -> Self {
        let (sender, batches) = mpsc::channel(8);
        let (storage, checkpoint) = (storage.clone(), head.clone());
        let reading = tokio::spawn(async move {
            let reader = storage.read_lineage(checkpoint.lineage, PinScope::Upload).await?;
            let mut restore = Restore::new(reader, &checkpoint);
            restore.send(sender).await.map(|()| restore)
        });
        Self { head, batches, reading: AbortOnDropHandle::new(reading) }
    }

    /// Sends the batches to the supervisor as numbered requests. The first also carries the roots, and a final empty
    /// one completes the restore.
    pub async fn finish(
        self,
        connection: &SupervisorConnection,
        Epoch(epoch): Epoch,
        harness: HarnessKind,
    ) -> Result<(), TurnError> {
        let Self { head, mut batches, reading } = self;
        let mut next = RestoreRequest {
            epoch,
            sequence: 1,
            roots: Some((&head.manifest.roots).into()),
            harness: harness.to_string(),
            ..RestoreRequest::default()
        };
        let send = |request: RestoreRequest| async move {
            let request = &request;
            connection
                .call(LONG_CALL_TIMEOUT, |mut client| async move { client.restore(request.clone()).await })
                .await
                .map(drop)
        };
        let mut sent = Ok(());
        while sent.is_ok()
            && let Some(batch) = batches.recv().await
        {
            let following = RestoreRequest { epoch, sequence: next.sequence + 1, ..RestoreRequest::default() };
            let objects = batch.into_iter().map(Into::into).collect();
            sent = send(RestoreRequest { objects, ..std::mem::replace(&mut next, following) }).await;
        }
        drop(batches);
        let restore = reading.await.map_err(StorageError::from)??;
        if sent.is_ok() {
            sent = send(RestoreRequest { last: true, ..next }).await;
        }
        match sent.map_err(TurnError::from) {
            // A sandbox is untrusted, so its complaint counts as damage only if the store's own copy is damaged too.
            Err(error) if error.is_object_fault() => {
                restore.find_damage().await?;
                Err(SandboxError::lost(&format!("it could not restore the head ({error})")).into())
            }
            sent => sent,
        }
    }
}
