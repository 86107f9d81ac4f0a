//! Every request comes in here. A call, by gRPC or by Connect, is authenticated, counted against its caller, and then
//! routed. Any other `GET` is for the console.

use std::sync::{Arc, Mutex};

use cairn_shared::Failure;
use cairn_shared::proto::PUBLIC_DESCRIPTOR;
use cairn_shared::sync::lock;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{Method, Request, Response};
use hyper::body::Incoming;
use prost_reflect::DescriptorPool;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tower::ServiceExt;

use super::access::{Access, role_needed};
use super::bodies::{Call, RequestBody, ResponseBody};
use super::browser::Site;
use super::connect::{self, Exchange};
use super::connections::Connection;
use super::console::Console;
use super::keep_alive::{WatchedBody, announce_close};
use super::quotas::Quotas;
use super::{Api, routes};
use crate::engine::Coordinator;
use crate::support::reply::SMALL_MESSAGE_BYTES;

pub struct Dispatcher {
    coordinator: Arc<Coordinator>,
    access: Access,
    quotas: Arc<Quotas>,
    routes: Routes,
    rpcs: DescriptorPool,
    console: Console,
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
        let routes = routes(Api { coordinator: coordinator.clone(), quotas: quotas.clone() })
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
        let rpcs = DescriptorPool::decode(PUBLIC_DESCRIPTOR).map_err(Failure::internal)?;
        Ok(Self { coordinator, access, quotas, routes: routes.prepare(), rpcs, console: Console::new()? })
    }

    pub async fn answer(&self, connection: &Arc<Connection>, request: Request<Incoming>) -> Response<Body> {
        announce_close(request, |request| self.dispatch(connection, request)).await
    }

    async fn dispatch(&self, connection: &Arc<Connection>, request: Request<WatchedBody>) -> Response<Body> {
        let (head, body) = request.into_parts();
        if head.headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc")) {
            self.answer_grpc(connection, head, body).await
        } else if [Method::GET, Method::HEAD].contains(&head.method) && !head.uri.path().starts_with("/cairn.v1.") {
            self.serve_console(connection, &head).unwrap_or_else(connect::refuse)
        } else {
            self.answer_connect(connection, head, body).await
        }
    }

    async fn answer_grpc(&self, connection: &Arc<Connection>, mut head: Parts, body: WatchedBody) -> Response<Body> {
        let (call, body) = match self.admit(connection, &mut head, body).await {
            Ok(admitted) => admitted,
            Err(failure) => return Status::from(failure).into_http(),
        };
        self.route(head, Body::new(body), &call).await.map(|body| Body::new(ResponseBody::new(body, call)))
    }

    async fn answer_connect(&self, connection: &Arc<Connection>, mut head: Parts, body: WatchedBody) -> Response<Body> {
        let exchange = match Exchange::of(&head, &self.rpcs) {
            Ok(exchange) => exchange,
            Err(refusal) => return *refusal,
        };
        let (call, body) = match self.admit(connection, &mut head, body).await {
            Ok(admitted) => admitted,
            Err(failure) => return exchange.failure(&failure.into()),
        };
        let body = exchange.request(body, call.clone());
        exchange.respond(self.route(head, body, &call), call.clone()).await
    }

    fn serve_console(&self, connection: &Arc<Connection>, head: &Parts) -> Result<Response<Body>, Failure> {
        let _in_use = connection.begin_call(false)?;
        Site::of(head, &self.coordinator.config())?;
        self.console.serve(head)
    }

    /// Authenticates a call, charges it to its quotas, and attaches its sender to the request for the handler.
    async fn admit(
        &self,
        connection: &Arc<Connection>,
        head: &mut Parts,
        body: WatchedBody,
    ) -> Result<(Arc<Call>, RequestBody), Failure> {
        let role = role_needed(head.uri.path());
        let guard = connection.begin_call(role.is_some())?;
        let (mut caller, mut share) = (String::new(), None);
        if let Some(role) = role {
            let _lookup = self.quotas.token_lookups.try_take(&connection.peer.to_string(), 1)?;
            let identity = self.access.admit(head, role, &self.coordinator.config()).await?;
            connection.assign_to(identity.quota_name())?;
            caller = identity.quota_name().to_string();
            share = Some(self.quotas.calls.try_take(&caller, 1)?);
            head.extensions.insert(identity);
        }
        let call = Arc::new(Call {
            caller,
            quotas: self.quotas.clone(),
            _slots: (guard, share),
            request_bytes: Mutex::default(),
        });
        // A visitor may type nothing for hours while a command prints. A visit has a limit of its own on idle time.
        let may_fall_silent = head.uri.path() == "/cairn.v1.VisitService/Visit";
        Ok((call.clone(), RequestBody::new(body, call, may_fall_silent)))
    }

    async fn route(&self, head: Parts, body: Body, call: &Call) -> Response<Body> {
        let Ok(response) = self.routes.clone().oneshot(Request::from_parts(head, body)).await;
        *lock(&call.request_bytes) = None;
        response
    }
}
