//! Every call comes in here: it is authenticated, counted against its caller, and then routed.

use std::sync::{Arc, Mutex};

use cairn_shared::Failure;
use cairn_shared::proto::PUBLIC_DESCRIPTOR;
use cairn_shared::sync::lock;
use http::{Request, Response};
use hyper::body::Incoming;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tower::ServiceExt;

use super::access::{Access, role_needed};
use super::bodies::{Call, RequestBody, ResponseBody};
use super::connections::Connection;
use super::quotas::Quotas;
use super::{Api, routes};
use crate::engine::Coordinator;
use crate::support::reply::SMALL_MESSAGE_BYTES;

pub struct Dispatcher {
    access: Access,
    quotas: Arc<Quotas>,
    routes: Routes,
}

impl Dispatcher {
    pub fn new(coordinator: &Coordinator, admin_token: &str, health: HealthReporter) -> Result<Self, Failure> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(PUBLIC_DESCRIPTOR)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                // So that a client with no stubs can read `ErrorInfo`.
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let (coordinator, quotas) = (coordinator.for_clients(), Arc::new(Quotas::new(&coordinator.config().limits)));
        // Token lookups get a database connection of their own, so that a flood of bad tokens starves nothing else.
        let access = Access::new(coordinator.db.with_one_connection(), admin_token);
        // Health and reflection need no token, so their requests are capped below the size that counts against a quota.
        let routes = routes(Api { coordinator, quotas: quotas.clone() })
            .add_service(
                HealthServer::new(HealthService::from_health_reporter(health))
                    .max_decoding_message_size(SMALL_MESSAGE_BYTES),
            )
            .add_service(
                reflection().build_v1().map_err(Failure::internal)?.max_decoding_message_size(SMALL_MESSAGE_BYTES),
            )
            .add_service(
                reflection().build_v1alpha().map_err(Failure::internal)?.max_decoding_message_size(SMALL_MESSAGE_BYTES),
            );
        Ok(Self { access, quotas, routes: routes.prepare() })
    }

    pub async fn answer(&self, connection: &Arc<Connection>, mut request: Request<Incoming>) -> Response<Body> {
        let call = match self.admit(connection, &mut request).await {
            Ok(call) => Arc::new(call),
            Err(failure) => return Status::from(failure).into_http(),
        };
        // A visitor may type nothing for hours while a command prints. A visit has a limit of its own on idle time.
        let may_fall_silent = request.uri().path() == "/cairn.v1.VisitService/Visit";
        let request = request.map(|body| Body::new(RequestBody::new(body, call.clone(), may_fall_silent)));
        let Ok(response) = self.routes.clone().oneshot(request).await;
        *lock(&call.request_bytes) = None;
        response.map(|body| Body::new(ResponseBody::new(body, call)))
    }

    /// Authenticates a call, charges it to its quotas, and attaches its sender to the request for the handler.
    async fn admit(&self, connection: &Arc<Connection>, request: &mut Request<Incoming>) -> Result<Call, Failure> {
        let role = role_needed(request.uri().path());
        let guard = connection.begin_call(role.is_some())?;
        let (mut caller, mut share) = (String::new(), None);
        if let Some(role) = role {
            let _lookup = self.quotas.token_lookups.try_take(&connection.peer.to_string(), 1)?;
            let identity = self.access.admit(request.uri().path(), request.headers(), role).await?;
            connection.assign_to(identity.quota_name())?;
            caller = identity.quota_name().to_string();
            share = Some(self.quotas.calls.try_take(&caller, 1)?);
            request.extensions_mut().insert(identity);
        }
        Ok(Call { caller, quotas: self.quotas.clone(), _slots: (guard, share), request_bytes: Mutex::default() })
    }
}
