//! `StoreService`.

use cairn_shared::Failure;
use cairn_shared::proto::v1;
use cairn_shared::proto::v1::check_store_response::Item;
use cairn_shared::proto::v1::store_service_server::StoreService;
use cairn_shared::proto::v1::{CheckStoreRequest, CheckStoreResponse, CollectGarbageRequest, CollectGarbageResponse};
use futures::TryFutureExt;
use tokio::sync::mpsc;
use tonic::Request;

use super::{Api, Reply, ReplyStream, open, reply};
use crate::engine::environment;
use crate::storage::CollectionReport;

#[tonic::async_trait]
impl StoreService for Api {
    type CheckStoreStream = ReplyStream<CheckStoreResponse>;

    async fn check_store(&self, request: Request<CheckStoreRequest>) -> Reply<Self::CheckStoreStream> {
        let (owner, CheckStoreRequest { read_data }) = open(request)?;
        let storage = self.coordinator.storage.clone();
        self.stream(owner, |mut replies| async move {
            replies.take_slot().await?;
            let (sender, mut found) = mpsc::channel(1);
            let report = async {
                while let Some(damage) = found.recv().await {
                    replies.send(CheckStoreResponse { item: Some(Item::Damage(v1::Damage::from(damage))) }).await?;
                }
                Ok(())
            };
            let (summary, ()) = tokio::try_join!(storage.check(read_data, sender).err_into::<Failure>(), report)?;
            replies.send(CheckStoreResponse { item: Some(Item::Summary(summary.into())) }).await
        })
    }

    async fn collect_garbage(&self, request: Request<CollectGarbageRequest>) -> Reply<CollectGarbageResponse> {
        let (storage, delay) = (&self.coordinator.storage, self.coordinator.config.gc_delay.0);
        let (dry_run, mut report) = (request.get_ref().dry_run, CollectionReport::default());
        let mut collected = storage.collect(delay, dry_run, &mut report).await;
        // A base can be given up only once the lineages that had it have been collected.
        if !dry_run && environment::tidy(&self.coordinator).await? {
            collected = collected.and(storage.collect(delay, dry_run, &mut report).await);
        }
        // Orphans are deleted even if the collection failed, since a full store may be why it failed.
        collected.and(storage.delete_orphans(delay, dry_run, &mut report).await)?;
        reply(report.into())
    }
}
