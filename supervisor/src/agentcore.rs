//! The HTTP server that AgentCore requires of a container: `/ping` for health, `/invocations` for the claim, and `/ws`
//! for the WebSockets that carry byte pipes.
//!
//! The agent's processes can reach this port too, which is harmless. They start only after the sandbox is claimed, so
//! their claims are refused, and they lack the coordinator's key, so they cannot complete the TLS handshake.

use std::convert::Infallible;
use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use bytes::Bytes;
use cairn_shared::agentcore::{self, INVOCATION_BYTES, websocket};
use cairn_shared::proto::supervisor::v1::ClaimReply;
use http::header::{CONNECTION, CONTENT_TYPE, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, UPGRADE};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use crate::service;
use crate::supervisor::Supervisor;
use crate::unauthenticated::{Listener, Slot};

const PORT: u16 = 8080;

struct Server {
    supervisor: Arc<Supervisor>,
    /// When the sandbox was last in use, in Unix seconds. It stays 0 until the claim: AgentCore may snapshot an
    /// unclaimed microVM, and a time read before the snapshot would be out of date in every clone.
    last_active: AtomicU64,
}

/// Accepts connections forever. It returns only if it cannot listen on the port.
pub async fn serve(supervisor: Arc<Supervisor>) -> io::Result<()> {
    let mut listener = Listener::bind((Ipv4Addr::UNSPECIFIED, PORT).into())?;
    let server = Arc::new(Server { supervisor, last_active: AtomicU64::new(0) });
    loop {
        let (socket, slot) = listener.accept().await;
        tokio::spawn(server.clone().serve_socket(socket, slot));
    }
}

impl Server {
    /// Answers HTTP requests on one connection, and serves gRPC if it is upgraded to a WebSocket. The connection can be
    /// evicted until the TLS handshake has proved that the peer is the coordinator.
    async fn serve_socket(self: Arc<Self>, socket: TcpStream, mut slot: Slot) -> Option<()> {
        let socket = slot.unless_evicted(self.answer_until_upgraded(socket)).await??;
        let socket = WebSocketStream::from_raw_socket(socket, Role::Server, Some(websocket::config())).await;
        let (pipe, carry) = websocket::pipe(socket);
        let serve = async {
            let handshake = self.supervisor.authenticate(pipe, |_| false);
            let connection = slot.unless_evicted(handshake).await?.ok()?;
            drop(slot);
            self.note_activity();
            service::serve(self.supervisor.clone(), connection).await;
            self.note_activity();
            Some(())
        };
        // When the socket closes, `serve` reads the end of the pipe and returns. Let it finish, rather than cancelling
        // it from here.
        let carry = async {
            carry.await.ok();
            std::future::pending().await
        };
        tokio::select! {
            served = serve => served,
            never = carry => never,
        }
    }

    async fn answer_until_upgraded(&self, socket: TcpStream) -> Option<TokioIo<hyper::upgrade::Upgraded>> {
        let upgrade = OnceLock::new();
        let service = service_fn(|request| self.answer(request, &upgrade));
        let mut http = http1::Builder::new();
        http.max_buf_size(INVOCATION_BYTES)
            .serve_connection(TokioIo::new(socket), service)
            .with_upgrades()
            .await
            .ok()?;
        upgrade.into_inner()?.await.ok().map(TokioIo::new)
    }

    async fn answer(
        &self,
        request: Request<Incoming>,
        upgrade: &OnceLock<OnUpgrade>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        Ok(match (request.method(), request.uri().path()) {
            (&Method::GET, "/ping") => json_response(self.health()),
            (&Method::POST, "/invocations") => json_response(agentcore::encode(&self.claim(request.into_body()).await)),
            (&Method::GET, "/ws") => accept_websocket(request, upgrade),
            _ => empty_response(StatusCode::NOT_FOUND),
        })
    }

    /// The body of `/ping`. Descriptions of AgentCore disagree on whether it judges idleness by `status` or by
    /// `time_of_last_update`. To suit both, the time advances while the sandbox is busy and stands still otherwise.
    fn health(&self) -> Vec<u8> {
        let is_busy = self.supervisor.is_busy();
        if is_busy {
            self.note_activity();
        }
        let mut health = json!({ "status": if is_busy { "HealthyBusy" } else { "Healthy" } });
        if let seconds @ 1.. = self.last_active.load(Ordering::Relaxed) {
            health["time_of_last_update"] = seconds.into();
        }
        health.to_string().into()
    }

    /// Even a refusal is sent with status 200, because AgentCore drops the body of any other answer.
    async fn claim(&self, body: Incoming) -> ClaimReply {
        let body = Limited::new(body, INVOCATION_BYTES).collect().await.ok();
        let Some(claim) = body.and_then(|body| agentcore::decode(&body.to_bytes())) else {
            let refusal = "this runtime accepts only claims from a Cairn coordinator".to_owned();
            return ClaimReply { refusal, ..ClaimReply::default() };
        };
        let reply = self.supervisor.claim(&claim);
        if reply.refusal.is_empty() {
            self.note_activity();
        }
        reply
    }

    fn note_activity(&self) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.last_active.store(now.as_secs(), Ordering::Relaxed);
    }
}

fn accept_websocket(mut request: Request<Incoming>, upgrade: &OnceLock<OnUpgrade>) -> Response<Full<Bytes>> {
    let key = request.headers().get(SEC_WEBSOCKET_KEY).map(|key| derive_accept_key(key.as_bytes()));
    let accept = key.and_then(|key| HeaderValue::try_from(key).ok());
    let Some((accept, pending)) = accept.zip(request.extensions_mut().remove::<OnUpgrade>()) else {
        return empty_response(StatusCode::BAD_REQUEST);
    };
    upgrade.get_or_init(|| pending);
    let mut response = empty_response(StatusCode::SWITCHING_PROTOCOLS);
    response.headers_mut().extend([
        (CONNECTION, HeaderValue::from_static("Upgrade")),
        (UPGRADE, HeaderValue::from_static("websocket")),
        (SEC_WEBSOCKET_ACCEPT, accept),
    ]);
    response
}

fn json_response(body: Vec<u8>) -> Response<Full<Bytes>> {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

fn empty_response(status: StatusCode) -> Response<Full<Bytes>> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
