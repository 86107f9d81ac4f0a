//! `StoreService`.

use std::time::Duration;

use cairn_shared::proto::v1;
use cairn_shared::proto::v1::check_store_response::Item;
use cairn_shared::proto::v1::store_service_server::StoreService;
use cairn_shared::proto::v1::{
    CheckStoreRequest, CheckStoreResponse, CollectGarbageRequest, CollectGarbageResponse, ExpireSessionsRequest,
    ExpireSessionsResponse,
};
use cairn_shared::{Failure, Reason};
use futures::TryFutureExt;
use tokio::sync::mpsc;
use tonic::Request;

use super::{Api, Reply, ReplyStream, messages, reply};
use crate::engine::environment;
use crate::engine::retention::IdleSessions;
use crate::storage::CollectionReport;
use crate::support::units::LONGEST_SPAN;

#[tonic::async_trait]
impl StoreService for Api {
    type CheckStoreStream = ReplyStream<CheckStoreResponse>;
    type ExpireSessionsStream = ReplyStream<ExpireSessionsResponse>;

    async fn check_store(&self, request: Request<CheckStoreRequest>) -> Reply<Self::CheckStoreStream> {
        let (caller, CheckStoreRequest { read_data }) = self.open(request)?;
        let storage = caller.storage.clone();
        self.stream(caller, |mut replies| async move {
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
        let (storage, delay) = (&self.coordinator.storage, self.coordinator.config().gc_delay.0);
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

    async fn expire_sessions(&self, request: Request<ExpireSessionsRequest>) -> Reply<Self::ExpireSessionsStream> {
        let (caller, ExpireSessionsRequest { idle_for, dry_run }) = self.open(request)?;
        let idle_for = match idle_for {
            Some(given) => given.try_into().ok().filter(|time: &Duration| !time.is_zero() && *time <= LONGEST_SPAN),
            None => caller.config().retention.sessions.map(|span| span.0),
        };
        let unusable =
            "say how long a session must have been idle, from above zero to 100 years, or set retention.sessions";
        let (idle_for, db) = (idle_for.ok_or_else(|| Reason::InvalidArgument.because(unusable))?, caller.db.clone());
        caller.owner_or_all("sessions", true).await?;
        self.stream(caller, |replies| async move {
            let mut idle = IdleSessions::new(&db, idle_for).await?;
            while let Some(session) = if dry_run { idle.next().await? } else { idle.remove_next().await? } {
                replies.send(ExpireSessionsResponse { session: Some(messages::session(&session, 0)) }).await?;
            }
            Ok(())
        })
    }
}
