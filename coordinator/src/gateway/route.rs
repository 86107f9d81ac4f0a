//! Serves one connection from a sandbox, and sends its request to the part that deals with it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::gateway::{GIT, MCP};
use cairn_shared::limits::KIB;
use http::header::CONNECTION;
use http::{HeaderValue, Method, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::{Mutex, mpsc};

use super::budget::Budget;
use super::egress::{Egress, HostQuestion};
use super::git::{PushPermit, Remote};
use super::message::{Rejection, Request, Response};
use super::model::Model;
use super::proxy::Tunnel;
use super::service::Service;
use super::upstreams::CurrentUpstreams;
use super::web_fetch::WebFetch;
use super::{git, message, proxy};
use crate::gateway::RemoteError;
use crate::support::Pipe;

const MAX_HEADER_BYTES: usize = 64 * KIB;
const HEADER_TIMEOUT: Duration = Duration::from_secs(15);

/// All that one run's sandbox can reach.
pub struct Route {
    pub(super) model: Option<Model>,
    /// An error if the session's repository is not one that this agent may use, as after a fork to another agent.
    pub(super) remote: Option<Result<Remote, RemoteError>>,
    /// Set only for a visit that publishes.
    pub(super) push: Option<Arc<PushPermit>>,
    /// The names of the services that it may call.
    pub(super) services: Vec<String>,
    pub(super) upstreams: CurrentUpstreams,
    pub(super) egress: Arc<Egress>,
    pub(super) web_fetch: Option<WebFetch>,
    pub(super) budget: Budget,
}

impl Route {
    /// From now on, if the agent has `ask_hosts`, a connection to an unlisted public host waits for the answer to a
    /// question that is sent here. Until then such a host is refused.
    pub fn host_questions(&self) -> mpsc::Receiver<HostQuestion> {
        self.egress.questions()
    }

    /// Serves one connection to its end. Dropping the future ends all of its work.
    pub async fn serve(self: Arc<Self>, connection: impl Pipe + 'static) {
        let tunnel = Mutex::new(None);
        let service = service_fn(|request| async { Ok::<_, Infallible>(self.answer(request, &tunnel).await) });
        let served = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(connection), service)
            .with_upgrades()
            .await;
        if let Err(error) = served {
            tracing::debug!(%error, "a connection from a sandbox ended early");
        } else if let Some(tunnel) = tunnel.into_inner() {
            tunnel.carry().await;
        }
    }

    async fn answer(&self, request: Request, tunnel: &Mutex<Option<Tunnel>>) -> Response {
        let answer = if request.method() == Method::CONNECT {
            match proxy::connect(&self.egress, request).await {
                Ok(opened) => {
                    *tunnel.lock().await = Some(opened);
                    return message::empty(StatusCode::OK);
                }
                Err(rejection) => Err(rejection),
            }
        } else {
            self.dispatch(request).await
        };
        let mut response = answer.unwrap_or_else(Rejection::into_response);
        // Without keep-alive, an open connection always means a request in flight, which a draining replica waits for.
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        response
    }

    async fn dispatch(&self, request: Request) -> Result<Response, Rejection> {
        let path = request.uri().path();
        if request.uri().authority().is_some() {
            proxy::forward(&self.egress, request).await
        } else if let Some((model, endpoint)) = self.model.as_ref().and_then(|it| Some((it, it.endpoint(&request)?))) {
            model.forward(endpoint, request, &self.budget).await
        } else if let Some(remote) = self.remote.as_ref().filter(|_| path.starts_with(GIT)) {
            git::forward(remote.as_ref().map_err(git::rejection)?, self.push.as_deref(), request, &self.budget).await
        } else if let Some(name) = self.services.iter().find(|name| Service::serves(name, path)) {
            let service = self.upstreams.load().service(name);
            service.map_err(|failure| Rejection::new(StatusCode::BAD_GATEWAY, failure.message))?.forward(request).await
        } else if let Some(web_fetch) = self.web_fetch.as_ref().filter(|_| path == MCP) {
            web_fetch.serve(request, &self.budget).await
        } else {
            Err(Rejection::new(StatusCode::NOT_FOUND, "the gateway serves no such request for this agent"))
        }
    }
}
