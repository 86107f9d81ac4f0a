//! The three calls, and what AgentCore demands of them.

use std::sync::Arc;

use anyhow::{Result, bail};
use bytes::Bytes;
use http::request::Parts;
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use super::sigv4::{Verifier, encode};
use super::{Call, Ending, Event, Fault, Platform, RUNTIME_ARN};
use crate::s3::{KEY_ID, REGION, SECRET};

const SESSION_HEADER: &str = "x-amzn-bedrock-agentcore-runtime-session-id";

/// An error's status and message.
pub struct Refusal(pub u16, pub String);

impl Refusal {
    /// Whatever the container did or said, this is all that the caller learns.
    pub fn masked() -> Self {
        Self(424, "Received an error from the runtime. Check its CloudWatch log".to_owned())
    }

    fn into_response(self) -> http::Result<Response<Full<Bytes>>> {
        let name = match self.0 {
            400 => "ValidationException",
            402 => "ServiceQuotaExceededException",
            403 => "AccessDeniedException",
            404 => "ResourceNotFoundException",
            409 => "RetryableConflictException",
            424 => "RuntimeClientError",
            429 => "ThrottlingException",
            _ => "InternalServerException",
        };
        let body = json!({ "message": self.1 }).to_string();
        Response::builder().status(self.0).header("x-amzn-errortype", name).body(body.into())
    }
}

type Answer = Result<http::Result<Response<Full<Bytes>>>, Refusal>;

impl Platform {
    /// An error closes the connection.
    pub(super) async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let call = match (&head.method, head.uri.path().rsplit('/').next()) {
            (&Method::POST, Some("invocations")) => Call::Invoke,
            (&Method::POST, Some("stopruntimesession")) => Call::Stop,
            (&Method::GET, Some("ws")) => Call::Connect,
            _ => return Ok(self.violation(400, format!("there is no operation at {}", head.uri)).into_response()?),
        };
        let fault = self.take_fault(call);
        let answer = match (self.admit(&head, &body), fault, call) {
            (Err(refusal), ..) => Err(refusal),
            (_, Some(Fault::Status(status)), _) => Err(Refusal(status, "Injected".to_owned())),
            (Ok(session), Some(Fault::Misroute), _) => self.invoke(&session, "/elsewhere", body).await,
            (Ok(session), _, Call::Invoke) => self.invoke(&session, "/invocations", body).await,
            (Ok(session), _, Call::Connect) => self.connect(&session, head).await,
            (Ok(session), _, Call::Stop) => self.stop(&session, &body).await,
        };
        if fault == Some(Fault::LoseReply) {
            self.record(Event::ReplyLost(call));
            bail!("the reply is lost");
        }
        Ok(answer.unwrap_or_else(|refusal| {
            self.record(Event::Refused(call, refusal.0));
            refusal.into_response()
        })?)
    }

    fn take_fault(&self, call: Call) -> Option<Fault> {
        let faults = &mut self.state().faults;
        faults.iter().position(|(spoilt, _)| *spoilt == call).map(|index| faults.remove(index).1)
    }

    /// Returns the session id.
    fn admit(&self, head: &Parts, body: &[u8]) -> Result<String, Refusal> {
        let verifier = Verifier { key_id: KEY_ID, secret: SECRET, region: REGION, service: "bedrock-agentcore" };
        verifier.verify(head, body, Timestamp::now()).map_err(|fault| self.violation(403, fault))?;

        // The stricter of the rules for the request's header and the response's.
        let session = head.headers.get(SESSION_HEADER).and_then(|id| id.to_str().ok()).unwrap_or_default();
        let is_plain = session.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !(33..=100).contains(&session.len()) || !is_plain || session.starts_with(['-', '_']) {
            return Err(self.violation(400, format!("{session:?} is not a session id")));
        }
        let runtime = head.uri.path().rsplit_once('/').map(|(runtime, _)| runtime);
        let has_endpoint = head.uri.query().is_none_or(|query| query == "qualifier=DEFAULT");
        if runtime != Some(&format!("/runtimes/{}", encode(RUNTIME_ARN))) || !has_endpoint {
            return Err(Refusal(404, "No such runtime or endpoint".to_owned()));
        }
        Ok(session.to_owned())
    }

    fn violation(&self, status: u16, fault: String) -> Refusal {
        self.record(Event::Violation(fault.clone()));
        Refusal(status, fault)
    }

    async fn invoke(self: &Arc<Self>, session: &str, path: &str, body: Bytes) -> Answer {
        let microvm = self.find_or_boot(session).await?;
        microvm.touch();
        let body = microvm.request(Method::POST, path, body).await.map_err(|_| Refusal::masked())?;
        Ok(Response::builder()
            .header("content-type", "application/json")
            .header(SESSION_HEADER, session)
            .body(body.into()))
    }

    async fn connect(self: &Arc<Self>, session: &str, mut head: Parts) -> Answer {
        let key =
            head.headers.get("sec-websocket-key").filter(|_| !head.headers.contains_key("sec-websocket-protocol"));
        let Some((key, upgrade)) = key.zip(head.extensions.remove::<OnUpgrade>()) else {
            return Err(self.violation(400, "this is not a plain WebSocket handshake".to_owned()));
        };
        let microvm = self.find_or_boot(session).await?;
        let inner = microvm.open_websocket().await.map_err(|_| Refusal::masked())?;
        self.spawn(self.clone().tunnel(upgrade, inner, microvm));
        let response = Response::builder().status(101).header("connection", "upgrade").header("upgrade", "websocket");
        Ok(response.header("sec-websocket-accept", derive_accept_key(key.as_bytes())).body(Full::default()))
    }

    async fn stop(self: &Arc<Self>, session: &str, body: &[u8]) -> Answer {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let token = body["clientToken"].as_str().map(str::to_owned);
        if token.as_ref().is_none_or(|token| !self.state().used_client_tokens.contains(token)) {
            self.end(session, Ending::Stopped).await?;
            self.state().used_client_tokens.extend(token);
        }
        Ok(Response::builder().header(SESSION_HEADER, session).body("{}".into()))
    }
}
