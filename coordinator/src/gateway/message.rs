//! HTTP types and helpers that all parts of the gateway share.

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub type Request = http::Request<Incoming>;
pub type Response = http::Response<UnsyncBoxBody<Bytes, BoxError>>;

/// Headers that describe one connection, and so are never passed on.
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// An error response from the gateway itself. It is plain text, which git, curl and both harnesses show to their user.
#[derive(Debug)]
pub struct Rejection {
    pub status: StatusCode,
    pub message: String,
}

impl Rejection {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn into_response(self) -> Response {
        whole(self.status, "text/plain; charset=utf-8", format!("cairn: {}\n", self.message))
    }
}

pub fn whole(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]);
    streamed(status, headers, Full::new(body.into()))
}

pub fn empty(status: StatusCode) -> Response {
    streamed(status, HeaderMap::new(), Full::default())
}

/// A response that streams `body`. If that fails, the connection closes early, so the client sees that it is truncated.
pub fn streamed<B>(status: StatusCode, headers: HeaderMap, body: B) -> Response
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let mut response = Response::new(body.map_err(Into::into).boxed_unsync());
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

/// The headers to forward: those that `keep` accepts, without the hop-by-hop ones.
pub fn pass_on(headers: &HeaderMap, keep: impl Fn(&str, &HeaderValue) -> bool) -> HeaderMap {
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let hop_by_hop: Vec<_> = listed.flat_map(|list| list.split(',')).map(str::trim).chain(HOP_BY_HOP).collect();
    let passed = headers.iter().filter(|(name, value)| {
        !hop_by_hop.iter().any(|hop| hop.eq_ignore_ascii_case(name.as_str())) && keep(name.as_str(), value)
    });
    passed.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// Reads at most `limit` bytes of a body, and says whether there was more.
pub async fn read_start<B: Body<Data = Bytes> + Unpin>(mut body: B, limit: usize) -> Result<(Vec<u8>, bool), B::Error> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
        if bytes.len() > limit {
            bytes.truncate(limit);
            return Ok((bytes, true));
        }
    }
    Ok((bytes, false))
}
