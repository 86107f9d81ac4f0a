//! `SessionService`.

use cairn_shared::Reason;
use cairn_shared::proto::v1::session_service_server::SessionService;
use cairn_shared::proto::v1::*;
use tonic::{Request, Streaming};

use super::paging::Page;
use super::{Api, Reply, open, reply};
use crate::checkpoint::without_conversation;
use crate::db::CheckpointRef;
use crate::name::Name;

#[tonic::async_trait]
impl SessionService for Api {
    async fn get_session(&self, request: Request<GetSessionRequest>) -> Reply<GetSessionResponse> {
        let (owner, request) = open(request)?;
        let session = self.coordinator.db.session(&owner, &Name::parse("sessions", &request.name)?).await?;
        reply(GetSessionResponse { session: Some(session.summary) })
    }

    async fn list_sessions(&self, request: Request<ListSessionsRequest>) -> Reply<ListSessionsResponse> {
        let (owner, request) = open(request)?;
        let page = Page::new(request.page_size, &request.page_token)?;
        let found = self.coordinator.db.sessions(&owner, page.after_name()?, page.limit()).await?;
        let (sessions, next_page_token) = page.fill(found.into_iter().map(|it| (it.name.to_string(), it.summary)));
        reply(ListSessionsResponse { sessions, next_page_token })
    }

    async fn stop_session(&self, request: Request<StopSessionRequest>) -> Reply<StopSessionResponse> {
        let (owner, request) = open(request)?;
        let session = self.coordinator.db.stop_session(&owner, &Name::parse("sessions", &request.name)?).await?;
        self.coordinator.sandboxes.await_destruction(session.id).await;
        reply(StopSessionResponse { session: Some(session.summary) })
    }

    async fn delete_session(&self, request: Request<DeleteSessionRequest>) -> Reply<DeleteSessionResponse> {
        let (owner, request) = open(request)?;
        let id = self.coordinator.db.delete_session(&owner, &Name::parse("sessions", &request.name)?).await?;
        self.coordinator.sandboxes.await_destruction(id).await;
        reply(DeleteSessionResponse {})
    }

    async fn import_session(&self, request: Request<Streaming<ImportSessionRequest>>) -> Reply<ImportSessionResponse> {
        let (owner, parts) = open(request)?;
        reply(ImportSessionResponse { session: Some(self.import(&owner, parts).await?.summary) })
    }

    async fn fork_session(&self, request: Request<ForkSessionRequest>) -> Reply<ForkSessionResponse> {
        let (owner, request) = open(request)?;
        let name = Name::parse_optional("sessions", &request.session)?.unwrap_or_else(Name::random);
        let source = self.coordinator.db.checkpoint(&owner, &CheckpointRef::parse(&request.checkpoint)?).await?;
        let agent = Name::parse_optional("agents", &request.agent)?.unwrap_or_else(|| source.agent.clone());
        let harness = self.coordinator.config.agent(agent.as_str())?.harness();
        let manifest = match source.harness() {
            _ if request.files_only => without_conversation(source.manifest.clone()),
            Some(its) if its != harness => {
                let message = format!("a {its} conversation cannot go on with {harness}; fork it with --files-only");
                return Err(Reason::HarnessMismatch.because(message).into());
            }
            _ => source.manifest.clone(),
        };
        let session = self.coordinator.storage.fork(&source, manifest, &name, &agent).await?;
        reply(ForkSessionResponse { session: Some(session.summary) })
    }

    async fn rewind_session(&self, request: Request<RewindSessionRequest>) -> Reply<RewindSessionResponse> {
        let (owner, request) = open(request)?;
        let target = self.coordinator.db.checkpoint(&owner, &CheckpointRef::parse(&request.checkpoint)?).await?;
        reply(RewindSessionResponse { session: Some(self.coordinator.db.rewind(&target).await?.summary) })
    }
}
