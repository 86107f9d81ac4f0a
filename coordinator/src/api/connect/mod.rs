//! The Connect protocol, which carries the same RPCs over any HTTP, as JSON or as Protobuf.
//!
//! A call is translated to gRPC and its reply back, by the descriptors of the `.proto` files. So it reaches the same
//! handlers, through the same authentication and quotas.

mod envelopes;
mod errors;
mod format;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cairn_shared::{Failure, Reason};
use futures::{StreamExt, TryStreamExt, stream};
use http::header::{CACHE_CONTROL, CONTENT_TYPE, SET_COOKIE};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::Frame;
use prost_reflect::{DescriptorPool, MethodDescriptor};
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use tonic::Status;
use tonic::body::Body;

use self::envelopes::{COMPRESSED, END_OF_STREAM, Envelopes, envelope, too_large};
use self::format::Format;
use super::MAX_REQUEST_BYTES;
use super::bodies::{Call, RequestBody};

/// Stands for no deadline.
const A_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// One call, as its head describes it.
#[derive(Clone)]
pub struct Exchange {
    method: MethodDescriptor,
    format: Format,
    is_gzipped: bool,
    deadline: Instant,
}

impl Exchange {
    /// Fails with the response to a request that is no call.
    pub fn of(request: &Parts, rpcs: &DescriptorPool) -> Result<Self, Box<Response<Body>>> {
        let refuse = |status, message: String| {
            Box::new(errors::response(status, &Reason::InvalidArgument.because(message).into()))
        };
        let header = |name: &str| request.headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let (service, name) = request.uri.path().trim_start_matches('/').split_once('/').unwrap_or_default();
        let method = rpcs.get_service_by_name(service).and_then(|it| it.methods().find(|method| method.name() == name));
        let Some(method) = method else {
            let unknown =
                Status::unimplemented("there is no such RPC; a path is like /cairn.v1.SessionService/ListSessions");
            return Err(Box::new(errors::response(StatusCode::NOT_FOUND, &unknown)));
        };
        if request.method != Method::POST {
            return Err(refuse(StatusCode::METHOD_NOT_ALLOWED, "call an RPC with POST".to_owned()));
        }
        let is_stream = is_stream(&method);
        let media_type = header("content-type").unwrap_or_default().split(';').next().unwrap_or_default().trim();
        let format = [Format::Json, Format::Proto]
            .into_iter()
            .find(|it| it.media_type(is_stream).eq_ignore_ascii_case(media_type));
        let Some(format) = format else {
            let message = format!("send {name} with the content type {}", Format::Json.media_type(is_stream));
            return Err(refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        };
        let mut exchange = Self { method, format, is_gzipped: false, deadline: Instant::now() + A_YEAR };
        match header(if is_stream { "connect-content-encoding" } else { "content-encoding" }) {
            None | Some("identity") => {}
            Some("gzip") => exchange.is_gzipped = true,
            Some(_) => {
                return Err(exchange
                    .failure(&Status::unimplemented("compress a request with gzip, or not at all"))
                    .into());
            }
        }
        if let Some(text) = header("connect-timeout-ms") {
            let invalid = |_| refuse(StatusCode::BAD_REQUEST, "connect-timeout-ms must be a whole number".to_owned());
            exchange.deadline = Instant::now() + Duration::from_millis(text.parse().map_err(invalid)?).min(A_YEAR);
        }
        Ok(exchange)
    }

    /// The request's messages, as a gRPC body.
    pub fn request(&self, body: RequestBody, call: Arc<Call>) -> Body {
        let (input, format, is_gzipped) = (self.method.input(), self.format, self.is_gzipped);
        let messages = if is_stream(&self.method) {
            let each = stream::try_unfold(Envelopes::new(body), async |mut envelopes| {
                Ok(envelopes.next().await?.map(|(flags, message)| ((flags & COMPRESSED != 0, message), envelopes)))
            });
            each.boxed()
        } else {
            let whole = Limited::new(body.unframed(), MAX_REQUEST_BYTES).collect();
            let explain = |error: Box<dyn std::error::Error + Send + Sync>| {
                error.downcast().map_or_else(|_| too_large(), |status| *status)
            };
            stream::once(async move { Ok((is_gzipped, whole.await.map_err(explain)?.to_bytes())) }).boxed()
        };
        let frames = messages.and_then(move |(is_compressed, message)| {
            let (input, call) = (input.clone(), call.clone());
            async move {
                let message = format.read(input, message, is_compressed).await?;
                call.charge_request(message.len())?;
                Ok::<_, Status>(Frame::data(envelope(0, &message)))
            }
        });
        Body::new(StreamBody::new(frames))
    }

    /// Translates what the handler answers.
    pub async fn respond(self, handled: impl Future<Output = Response<Body>>, call: Arc<Call>) -> Response<Body> {
        let (head, body) = match self.in_time(async { Ok(handled.await) }).await {
            Ok(response) => response.into_parts(),
            Err(status) => return self.failure(&status),
        };
        if let Some(status) = errors::in_headers(&head.headers) {
            return self.failure(&status);
        }
        let mut replies = Envelopes::new(body);
        let mut response = if is_stream(&self.method) {
            let pieces = stream::unfold(Some((self.clone(), replies, call)), async |state| {
                let (exchange, mut replies, call) = state?;
                Some(match exchange.next_reply(&mut replies, &call).await {
                    Ok(Some(reply)) => (reply, Some((exchange, replies, call))),
                    ended => (end_of_stream(ended.err().as_ref()), None),
                })
            });
            self.success(Body::new(StreamBody::new(pieces.map(|piece| Ok::<_, Infallible>(Frame::data(piece))))))
        } else {
            match self.next_reply(&mut replies, &call).await {
                Ok(reply) => self.success(Body::new(Full::new(reply.unwrap_or_default()))),
                Err(status) => self.failure(&status),
            }
        };
        response.headers_mut().extend(head.headers.get(SET_COOKIE).map(|cookie| (SET_COOKIE, cookie.clone())));
        response
    }

    /// A stream has its error at its end, and any other call has it in its status.
    pub fn failure(&self, status: &Status) -> Response<Body> {
        if is_stream(&self.method) {
            self.success(Body::new(Full::new(end_of_stream(Some(status)))))
        } else {
            errors::response(errors::name_and_status(status.code()).1, status)
        }
    }

    fn success(&self, body: Body) -> Response<Body> {
        let mut response = Response::new(body);
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(self.format.media_type(is_stream(&self.method))));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        // Otherwise nginx holds a stream's events back.
        headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
        response
    }

    async fn next_reply(&self, replies: &mut Envelopes<Body>, call: &Call) -> Result<Option<Bytes>, Status> {
        let Some((_, message)) = self.in_time(replies.next()).await? else { return Ok(None) };
        let message = self.format.write(self.method.output(), message).await?;
        Ok(Some(call.charge_reply(if is_stream(&self.method) { envelope(0, &message) } else { message })?))
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        let late = |_| Status::deadline_exceeded("the call took longer than its connect-timeout-ms");
        timeout_at(self.deadline, work).await.map_err(late)?
    }
}

/// Answers a request that has failed before it was known for a call or a page.
pub fn refuse(failure: Failure) -> Response<Body> {
    let status = Status::from(failure);
    errors::response(errors::name_and_status(status.code()).1, &status)
}

fn is_stream(method: &MethodDescriptor) -> bool {
    method.is_client_streaming() || method.is_server_streaming()
}

fn end_of_stream(error: Option<&Status>) -> Bytes {
    let end = error.map_or_else(|| json!({}), |status| json!({ "error": errors::describe(status) }));
    envelope(END_OF_STREAM, end.to_string().as_bytes())
}
