//! Sends a checkpoint to a new sandbox: all of it, or only what differs from the files that the sandbox has.

use cairn_shared::format::Object;
use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::BATCH_BYTES;
use cairn_shared::proto::supervisor::v1::{RestoreRequest, RestoreResponse};
use futures::TryStreamExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::db::PinScope;
use crate::engine::steps::TurnError;
use crate::model::{Checkpoint, Epoch, Layer, NAME_BYTES, Name};
use crate::sandbox::{LONG_CALL_TIMEOUT, SandboxError, SupervisorConnection};
use crate::storage::{Difference, Reader, Restore, Storage, StorageError, without_conversation};

/// The head, being read from the store a few batches ahead of the sandbox.
pub struct Restoring {
    /// The first request, but for its objects.
    first: RestoreRequest,
    batches: mpsc::Receiver<Vec<Object>>,
    reading: AbortOnDropHandle<Result<Restore, StorageError>>,
}

impl Restoring {
    /// The checkpoint must be its session's head, or be pinned by the caller.
    pub fn begin(storage: &Storage, head: Checkpoint) -> Self {
        Self::read(storage, head, Restore::new)
    }

    /// Like `begin`, for a sandbox that fills this layer.
    pub fn for_layer(storage: &Storage, mut checkpoint: Checkpoint, layer: &Layer) -> Self {
        checkpoint.manifest = without_conversation(checkpoint.manifest);
        let mut restoring = Self::read(storage, checkpoint, Restore::for_layer);
        restoring.first.fill_layer.clone_from(&layer.secret);
        restoring
    }

    fn read(storage: &Storage, checkpoint: Checkpoint, start: fn(Reader, &Checkpoint) -> Restore) -> Self {
        let first = RestoreRequest { roots: Some((&checkpoint.manifest.roots).into()), ..RestoreRequest::default() };
        let ((sender, batches), storage) = (mpsc::channel(8), storage.clone());
        let reading = tokio::spawn(async move {
            let mut restore = start(storage.read_lineage(checkpoint.lineage, PinScope::Upload).await?, &checkpoint);
            restore.send(sender).await.map(|()| restore)
        });
        Self { first, batches, reading: AbortOnDropHandle::new(reading) }
    }

    /// Sends the batches to the supervisor, and then an empty one that completes the restore.
    pub async fn finish(
        self,
        connection: &SupervisorConnection,
        epoch: Epoch,
        harness: HarnessKind,
    ) -> Result<(), TurnError> {
        let Self { first, mut batches, reading } = self;
        let mut sender = BatchSender::new(connection, epoch, harness, first);
        let mut sent = Ok(());
        while sent.is_ok()
            && let Some(batch) = batches.recv().await
        {
            sent = sender.send(batch, false).await.map(drop);
        }
        drop(batches);
        let restore = reading.await.map_err(StorageError::from)??;
        if sent.is_ok() {
            sent = sender.send(Vec::new(), true).await.map(drop);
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

/// Has the supervisor open its layer, if one is given, and then turn its files into the checkpoint's, if one is given.
/// Returns about how much differed, in the measure of a layer's size.
pub async fn restore_difference(
    storage: &Storage,
    (connection, epoch, harness): (&SupervisorConnection, Epoch, HarnessKind),
    layer: Option<&Layer>,
    checkpoint: Option<&Checkpoint>,
) -> Result<u64, TurnError> {
    let first = RestoreRequest {
        roots: checkpoint.map(|checkpoint| (&checkpoint.manifest.roots).into()),
        only_difference: true,
        open_layer: layer.map(|layer| layer.secret.clone()).unwrap_or_default(),
        ..RestoreRequest::default()
    };
    let mut sender = BatchSender::new(connection, epoch, harness, first);
    let mut wanted = sender.send(Vec::new(), true).await?.wanted;
    let Some(checkpoint) = checkpoint.filter(|_| !wanted.is_empty()) else { return Ok(0) };
    let reader = storage.read_lineage(checkpoint.lineage, PinScope::Upload).await?;
    let (mut difference, mut size) = (Difference::new(reader, &checkpoint.manifest.roots), 0);
    while !wanted.is_empty() {
        let (mut groups, mut batch) = (std::pin::pin!(difference.read(&wanted).await?), Vec::new());
        while let Some(objects) = groups.try_next().await? {
            difference.note_sent(&objects).await?;
            size += objects.iter().map(|object| u64::from(object.length) + NAME_BYTES).sum::<u64>();
            batch.extend(objects);
            if batch.iter().map(Object::wire_bytes).sum::<usize>() >= BATCH_BYTES {
                sender.send(std::mem::take(&mut batch), false).await?;
            }
        }
        wanted = sender.send(batch, true).await?.wanted;
    }
    // A long transcript is restored every time, and says nothing about the layer.
    Ok(size.saturating_sub(
        checkpoint.manifest.roots.native.link().map_or(0, |link| link.data_bytes + link.pieces * NAME_BYTES),
    ))
}

/// Numbers the requests of one restore.
struct BatchSender<'a> {
    connection: &'a SupervisorConnection,
    next: RestoreRequest,
}

impl<'a> BatchSender<'a> {
    fn new(
        connection: &'a SupervisorConnection,
        Epoch(epoch): Epoch,
        harness: HarnessKind,
        first: RestoreRequest,
    ) -> Self {
        let (name, harness) = (Name::random().to_string(), harness.to_string());
        Self { connection, next: RestoreRequest { epoch, sequence: 1, name, harness, ..first } }
    }

    async fn send(&mut self, objects: Vec<Object>, last: bool) -> Result<RestoreResponse, SandboxError> {
        let RestoreRequest { epoch, sequence, ref name, .. } = self.next;
        let following =
            RestoreRequest { epoch, sequence: sequence + 1, name: name.clone(), ..RestoreRequest::default() };
        let objects = objects.into_iter().map(Into::into).collect();
        let request = &RestoreRequest { objects, last, ..std::mem::replace(&mut self.next, following) };
        self.connection.call(LONG_CALL_TIMEOUT, |mut client| async move { client.restore(request.clone()).await }).await
    }
}
