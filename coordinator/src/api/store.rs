//! `StoreService`.

use cairn_shared::proto::v1::check_store_response::Item;
use cairn_shared::proto::v1::store_service_server::StoreService;
use cairn_shared::proto::v1::{CheckStoreRequest, CheckStoreResponse, CollectGarbageRequest, CollectGarbageResponse};
use tokio::sync::mpsc;
use tonic::Request;

use super::{Api, Reply, ReplyStream, reply};

#[tonic::async_trait]
impl StoreService for Api {
    type CheckStoreStream = ReplyStream<CheckStoreResponse>;

    async fn check_store(&self, request: Request<CheckStoreRequest>) -> Reply<Self::CheckStoreStream> {
        let (storage, read_data) = (self.coordinator.storage.clone(), request.get_ref().read_data);
        self.stream(|outlet| async move {
            let (sender, mut found) = mpsc::channel(1);
            let report = async {
                while let Some(damage) = found.recv().await {
                    outlet.send(CheckStoreResponse { item: Some(Item::Damage(damage)) }).await?;
                }
                Ok(())
            };
            let (summary, ()) = tokio::try_join!(storage.check(read_data, sender), report)?;
            outlet.send(CheckStoreResponse { item: Some(Item::Summary(summary)) }).await
        })
    }

    async fn collect_garbage(&self, request: Request<CollectGarbageRequest>) -> Reply<CollectGarbageResponse> {
        reply(self.coordinator.storage.collect(self.coordinator.config.gc_delay.0, request.get_ref().dry_run).await?)
    }
}
