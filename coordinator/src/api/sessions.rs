//! `SessionService`.

use std::time::Duration;

use cairn_shared::Reason;
use cairn_shared::proto::v1::session_service_server::SessionService;
use cairn_shared::proto::v1::*;
use tokio::time::{Instant, sleep};
use tonic::{Request, Streaming};

use super::paging::Page;
use super::{Api, Reply, messages, open, reply};
use crate::db::Database;
use crate::engine::layers::{self, LayerNeed};
use crate::model::{CheckpointRef, Name, Session, SessionId};
use crate::storage::{Fork, without_conversation};

const DESTRUCTION_TIMEOUT: Duration = Duration::from_secs(3);

#[tonic::async_trait]
impl SessionService for Api {
    async fn get_session(&self, request: Request<GetSessionRequest>) -> Reply<GetSessionResponse> {
        let (owner, request) = open(request)?;
        let session = self.coordinator.db.session(&owner, &Name::parse("sessions", &request.name)?).await?;
        let unfinished = self.coordinator.db.count_unfinished(std::slice::from_ref(&session)).await?;
        reply(GetSessionResponse { session: Some(messages::session(&session, unfinished.into_values().sum())) })
    }

    async fn list_sessions(&self, request: Request<ListSessionsRequest>) -> Reply<ListSessionsResponse> {
        let (owner, request) = open(request)?;
        let page = Page::new(request.page_size, &request.page_token)?;
        let found = self.coordinator.db.sessions(&owner, page.after_name()?, page.limit()).await?;
        let unfinished = self.coordinator.db.count_unfinished(&found).await?;
        let show = |session: &Session| messages::session(session, unfinished.get(&session.id).copied().unwrap_or(0));
        let (sessions, next_page_token) = page.fill(found.iter().map(|it| (it.name.as_str(), show(it))));
        reply(ListSessionsResponse { sessions, next_page_token })
    }

    async fn stop_session(&self, request: Request<StopSessionRequest>) -> Reply<StopSessionResponse> {
        let (owner, request) = open(request)?;
        let session = self.coordinator.db.stop_session(&owner, &Name::parse("sessions", &request.name)?).await?;
        await_destruction(&self.coordinator.db, session.id).await;
        reply(StopSessionResponse { session: Some(messages::session(&session, 0)) })
    }

    async fn delete_session(&self, request: Request<DeleteSessionRequest>) -> Reply<DeleteSessionResponse> {
        let (owner, request) = open(request)?;
        let db = self.coordinator.db.clone();
        let id = db.remove_session(&owner, &Name::parse("sessions", &request.name)?).await?;
        // A task, so that it goes on if the client leaves. If it fails, a background loop finishes it.
        let _ = tokio::spawn(async move { db.purge_session(id).await }).await;
        await_destruction(&self.coordinator.db, id).await;
        reply(DeleteSessionResponse {})
    }

    async fn import_session(&self, request: Request<Streaming<ImportSessionRequest>>) -> Reply<ImportSessionResponse> {
        let (owner, parts) = open(request)?;
        reply(self.import(&owner, parts).await?)
    }

    async fn fork_session(&self, request: Request<ForkSessionRequest>) -> Reply<ForkSessionResponse> {
        let (owner, request) = open(request)?;
        let name = Name::parse_optional("sessions", &request.session)?.unwrap_or_else(Name::random);
        let source = self.coordinator.db.checkpoint(&owner, &CheckpointRef::parse(&request.checkpoint)?).await?;
        let agent = Name::parse_optional("agents", &request.agent)?.unwrap_or_else(|| source.agent.clone());
        let settings = self.coordinator.config.agent(&agent)?;
        let harness = settings.harness.kind;
        let manifest = match source.harness() {
            _ if request.files_only => without_conversation(source.manifest.clone()),
            Some(its) if its != harness => {
                let message = format!("a {its} conversation cannot go on with {harness}; fork its files alone");
                return Err(Reason::HarnessMismatch.because(message).into());
            }
            _ => source.manifest.clone(),
        };
        self.coordinator.db.require_new_session(&owner, &name).await?;
        let reader = self.coordinator.storage.read_checkpoint(&source).await?;
        let edited_paths = if request.files_only { Vec::new() } else { source.summary.edited_paths.clone() };
        let fork = Fork { source: &source, manifest, edited_paths, session: &name, agent: &agent };
        let session = self.coordinator.storage.fork(&reader, fork).await?;
        layers::fill_soon(&self.coordinator, &agent, settings, &source, LayerNeed::IfNoneIsNear).await;
        reply(ForkSessionResponse { session: Some(messages::session(&session, 0)) })
    }

    async fn rewind_session(&self, request: Request<RewindSessionRequest>) -> Reply<RewindSessionResponse> {
        let (owner, request) = open(request)?;
        let target = self.coordinator.db.checkpoint(&owner, &CheckpointRef::parse(&request.checkpoint)?).await?;
        reply(RewindSessionResponse {
            session: Some(messages::session(&self.coordinator.db.rewind(&target).await?, 0)),
        })
    }
}

/// Waits briefly for the reconciler to destroy a session's sandbox, so that it is usually gone when the call returns.
async fn await_destruction(db: &Database, session_id: SessionId) {
    let give_up = Instant::now() + DESTRUCTION_TIMEOUT;
    while Instant::now() < give_up && db.has_retired_sandbox(session_id).await.unwrap_or(false) {
        sleep(Duration::from_millis(25)).await;
    }
}
