//! Sends a session's head to a new sandbox.

use cairn_shared::format::Object;
use cairn_shared::proto::supervisor::v1::RestoreRequest;
use cairn_shared::{Failure, Reason};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::checkpoint::{Restore, Storage};
use crate::config::Agent;
use crate::db::{PinScope, StoredCheckpoint};
use crate::sandbox::{Link, SLOW, lost};

/// The head, being read from the store a few batches ahead of the sandbox.
pub struct Restoring {
    head: StoredCheckpoint,
    batches: mpsc::Receiver<Vec<Object>>,
    reading: AbortOnDropHandle<Result<Restore, Failure>>,
}

impl Restoring {
    pub fn begin(storage: &Storage, head: StoredCheckpoint) -> Self {
        let (sender, batches) = mpsc::channel(8);
        let (storage, checkpoint) = (storage.clone(), head.clone());
        let reading = tokio::spawn(async move {
            let reader = storage.read_lineage(checkpoint.lineage, PinScope::Upload).await?;
            let mut restore = Restore::new(reader, &checkpoint);
            restore.send(sender).await.map(|()| restore)
        });
        Self { head, batches, reading: AbortOnDropHandle::new(reading) }
    }

    pub async fn finish(self, link: &Link, epoch: i64, agent: &Agent) -> Result<(), Failure> {
        let Self { head, mut batches, reading } = self;
        let mut next = RestoreRequest {
            epoch,
            sequence: 1,
            roots: Some((&head.manifest.roots).into()),
            harness: agent.harness().to_string(),
            ..RestoreRequest::default()
        };
        let send = |request: RestoreRequest| async move {
            let request = &request;
            link.call(SLOW, |mut client| async move { client.restore(request.clone()).await }).await.map(drop)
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
        let restore = reading.await??;
        if sent.is_ok() {
            sent = send(RestoreRequest { last: true, ..next }).await;
        }
        match sent {
            // The sandbox's word is not enough to call the store damaged.
            Err(failure)
                if matches!(
                    failure.reason,
                    Reason::ObjectDamaged | Reason::ObjectMissing | Reason::CheckpointInvalid
                ) =>
            {
                restore.find_damage().await?;
                Err(lost(&format!("it could not restore the head ({})", failure.message)))
            }
            sent => sent,
        }
    }
}
