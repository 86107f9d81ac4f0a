//! Opens the SigV4-signed WebSocket to a session, for which the SDK has no operation.

use std::error::Error;
use std::sync::Arc;
use std::time::SystemTime;

use aws_credential_types::provider::SharedCredentialsProvider;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use cairn_shared::Failure;
use cairn_shared::agentcore::websocket;
use rustls::pki_types::ServerName;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::handshake::client::Request;
use tokio_tungstenite::{client_async_with_config, tungstenite};
use url::{Position, Url};

use super::retry::AttemptError;
use crate::model::AgentCoreRuntime;
use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::aws::{CONNECT_TIMEOUT, CachedCredentials};
use crate::support::error::ErrorKind;
use crate::support::tls::trusting_this_hosts_roots;
use crate::support::{Pipe, tcp};

const SESSION_HEADER: &str = "x-amzn-bedrock-agentcore-runtime-session-id";

type AnyError = Box<dyn Error + Send + Sync>;

pub struct Dialer {
    endpoint: Url,
    tls: Option<TlsConnector>,
    credentials: CachedCredentials,
}

impl Dialer {
    pub async fn new(endpoint: &str, provider: SharedCredentialsProvider) -> Result<Self, SandboxError> {
        let invalid =
            |_| SandboxErrorKind::Misconfigured.because("agentcore.endpoint must be an http:// or https:// URL");
        let endpoint = Url::parse(endpoint).map_err(invalid)?;
        let misconfigured = |failure: Failure| SandboxErrorKind::Misconfigured.because(failure.message);
        let tls = match endpoint.scheme() {
            "http" => None,
            _ => Some(
                Arc::new(tokio::task::spawn_blocking(trusting_this_hosts_roots).await?.map_err(misconfigured)?).into(),
            ),
        };
        Ok(Self { endpoint, tls, credentials: CachedCredentials::new(provider) })
    }

    /// Opens a pipe to a runtime session. As a side effect, AgentCore boots a microVM if the session has none.
    pub async fn open(&self, runtime: &AgentCoreRuntime, session: &str) -> Result<Box<dyn Pipe>, AttemptError> {
        let prepared = async { Ok((self.signed_request(runtime, session).await?, self.connect().await?)) };
        let (request, stream) = prepared.await.map_err(|error: AnyError| AttemptError::unanswered(&*error))?;
        let (socket, _) =
            client_async_with_config(request, stream, Some(websocket::config())).await.map_err(handshake_error)?;
        let (pipe, carry) = websocket::pipe(socket);
        let session = session.to_owned();
        tokio::spawn(async move {
            if let Err(error) = carry.await {
                tracing::info!(session, %error, "a tunnel to AgentCore was cut");
            }
        });
        Ok(Box::new(pipe))
    }

    async fn signed_request(&self, runtime: &AgentCoreRuntime, session: &str) -> Result<Request, AnyError> {
        let scheme = if self.tls.is_some() { "wss" } else { "ws" };
        let host = &self.endpoint[Position::BeforeHost..Position::AfterPort];
        let url =
            format!("{scheme}://{host}{}{}", self.endpoint.path().trim_end_matches('/'), runtime.websocket_path());

        let identity = self.credentials.get().await?.into();
        let signer = SigningParams::builder().identity(&identity).region(&runtime.region).name("bedrock-agentcore");
        let signer = signer.time(SystemTime::now()).settings(SigningSettings::default()).build()?;
        let headers = [("host", host), (SESSION_HEADER, session)];
        let signable = SignableRequest::new("GET", &url, headers.into_iter(), SignableBody::empty())?;
        let (signature, _) = sign(signable, &signer.into())?.into_parts();

        let mut request = url.into_client_request()?;
        request.headers_mut().insert(SESSION_HEADER, session.try_into()?);
        request.headers_mut().insert("user-agent", concat!("cairn/", env!("CARGO_PKG_VERSION")).try_into()?);
        signature.apply_to_request_http1x(&mut request);
        Ok(request)
    }

    async fn connect(&self) -> Result<Box<dyn Pipe>, AnyError> {
        let host = self.endpoint.host_str().unwrap_or_default().trim_matches(['[', ']']);
        // Unlike WebSocket pings, the probes of TCP do not count as activity for AgentCore.
        let stream = timeout(CONNECT_TIMEOUT, tcp::connect(self.endpoint.as_str().parse()?)).await??;
        Ok(match &self.tls {
            Some(tls) => Box::new(tls.connect(ServerName::try_from(host.to_owned())?, stream).await?),
            None => Box::new(stream),
        })
    }
}

fn handshake_error(error: tungstenite::Error) -> AttemptError {
    let tungstenite::Error::Http(response) = error else { return AttemptError::unanswered(&error) };
    let name = response.headers().get("x-amzn-errortype").and_then(|name| name.to_str().ok()?.split(':').next());
    let body: serde_json::Value =
        serde_json::from_slice(response.body().as_deref().unwrap_or_default()).unwrap_or_default();
    let message = body["message"].as_str().or(body["Message"].as_str());
    AttemptError::from_status(response.status().as_u16(), name.unwrap_or_default(), message.unwrap_or_default())
}
