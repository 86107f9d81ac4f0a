//! The public API. A handler turns wire types into domain types, calls the coordinator, and turns them back.

mod access;
mod agents;
mod audit;
mod bodies;
mod browser;
mod caller;
mod changes;
mod checkpoints;
mod configuration;
mod connect;
mod connections;
mod console;
mod dispatcher;
mod environments;
mod import;
mod keep_alive;
mod messages;
mod overview;
mod paging;
mod publishing;
mod quotas;
mod requests;
mod runs;
mod schedules;
mod search;
mod sessions;
mod sign_ins;
mod store;
mod tokens;
mod usage;
mod visits;
mod webhooks;

use std::pin::Pin;
use std::sync::Arc;

use cairn_shared::limits::MIB;
use cairn_shared::proto::v1::agent_service_server::AgentServiceServer;
use cairn_shared::proto::v1::audit_service_server::AuditServiceServer;
use cairn_shared::proto::v1::checkpoint_service_server::CheckpointServiceServer;
use cairn_shared::proto::v1::configuration_service_server::ConfigurationServiceServer;
use cairn_shared::proto::v1::environment_service_server::EnvironmentServiceServer;
use cairn_shared::proto::v1::overview_service_server::OverviewServiceServer;
use cairn_shared::proto::v1::publish_service_server::PublishServiceServer;
use cairn_shared::proto::v1::request_service_server::RequestServiceServer;
use cairn_shared::proto::v1::run_service_server::RunServiceServer;
use cairn_shared::proto::v1::schedule_service_server::ScheduleServiceServer;
use cairn_shared::proto::v1::session_service_server::SessionServiceServer;
use cairn_shared::proto::v1::sign_in_service_server::SignInServiceServer;
use cairn_shared::proto::v1::store_service_server::StoreServiceServer;
use cairn_shared::proto::v1::token_service_server::TokenServiceServer;
use cairn_shared::proto::v1::usage_service_server::UsageServiceServer;
use cairn_shared::proto::v1::visit_service_server::VisitServiceServer;
use cairn_shared::proto::v1::webhook_service_server::WebhookServiceServer;
use cairn_shared::{Failure, Reason};
pub use connections::{Connection, Connections};
pub use dispatcher::Dispatcher;
use futures::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use self::caller::{Caller, Need};
use crate::engine::Coordinator;
use crate::support::quota::Share;
use crate::support::reply::ReplySender;

/// The largest request that is decoded. It is well above the limits on prompts and attachments, so that a request that
/// breaks one of those gets an error that names it.
const MAX_REQUEST_BYTES: usize = 16 * MIB;

type Reply<T> = Result<Response<T>, Status>;
type ReplyStream<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Implements every service.
#[derive(Clone)]
struct Api {
    coordinator: Arc<Coordinator>,
    quotas: Arc<quotas::Quotas>,
}

fn routes(api: Api) -> Routes {
    Routes::new(AgentServiceServer::new(api.clone()))
        .add_service(EnvironmentServiceServer::new(api.clone()))
        .add_service(SessionServiceServer::new(api.clone()))
        .add_service(RunServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(RequestServiceServer::new(api.clone()))
        .add_service(VisitServiceServer::new(api.clone()))
        .add_service(PublishServiceServer::new(api.clone()))
        .add_service(CheckpointServiceServer::new(api.clone()))
        .add_service(ScheduleServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(OverviewServiceServer::new(api.clone()))
        .add_service(SignInServiceServer::new(api.clone()))
        .add_service(UsageServiceServer::new(api.clone()))
        .add_service(WebhookServiceServer::new(api.clone()))
        .add_service(AuditServiceServer::new(api.clone()))
        .add_service(ConfigurationServiceServer::new(api.clone()))
        .add_service(TokenServiceServer::new(api.clone()))
        .add_service(StoreServiceServer::new(api))
}

fn reply<T>(message: T) -> Reply<T> {
    Ok(Response::new(message))
}

impl Api {
    /// Who a request is from, and its message.
    fn open<T>(&self, request: Request<T>) -> Result<(Caller, T), Failure> {
        let (_, mut extensions, message) = request.into_parts();
        let identity =
            extensions.remove().ok_or_else(|| Failure::internal("a request reached its handler unauthenticated"))?;
        Ok((Caller::new(&self.coordinator, identity), message))
    }

    fn take_visit_slot(&self, caller: &Caller) -> Result<Share, Failure> {
        self.quotas.visits.resize(caller.config().limits.visits);
        self.quotas.visits.try_take(caller.quota_name().as_str(), 1)
    }

    /// Runs `produce` in a task and streams what it sends. The task ends if the client leaves or loses its right to
    /// the call, or if the replica stops.
    fn stream<T, F>(&self, caller: Caller, produce: impl FnOnce(ReplySender<T>) -> F) -> Reply<ReplyStream<T>>
    where
        T: prost::Message + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let (sender, messages) = mpsc::channel(2);
        let replies = ReplySender {
            sender: sender.clone(),
            size_of: T::encoded_len,
            caller: caller.quota_name().to_string(),
            unread_bytes: self.quotas.unread_bytes.clone(),
            downloads: self.quotas.downloads.clone(),
            slot: None,
        };
        let (work, stopping) = (produce(replies), self.coordinator.stopping.clone());
        tokio::spawn(async move {
            let ended = tokio::select! {
                ended = work => ended,
                failure = caller.until_withdrawn() => Err(failure),
                () = sender.closed() => Ok(()),
                () = stopping.cancelled() => {
                    Err(Reason::ServerUnreachable.because("the server is stopping; reconnect"))
                }
            };
            if let Err(failure) = ended {
                let _ = sender.send(Err(failure)).await;
            }
        });
        reply(Box::pin(ReceiverStream::new(messages).map(|queued| Ok(queued?.0))))
    }
}
