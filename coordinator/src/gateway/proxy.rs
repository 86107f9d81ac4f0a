//! The HTTP proxy that `HTTP_PROXY` and `HTTPS_PROXY` lead to. `Egress::open` checks each destination against the
//! agent's allowed hosts.

use cairn_shared::limits::KIB;
use http::header::HOST;
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderValue, StatusCode, Uri, Version};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::egress::{Destination, Egress};
use super::message::{Rejection, Request, Response};
use super::{egress, message};
use crate::support::Pipe;

const BUFFER_BYTES: usize = 64 * KIB;

/// A granted `CONNECT`, whose bytes flow once the sandbox has had its answer.
pub struct Tunnel {
    sandbox: OnUpgrade,
    upstream: Box<dyn Pipe>,
}

impl Tunnel {
    pub async fn carry(mut self) {
        let Ok(sandbox) = self.sandbox.await else { return };
        let mut sandbox = TokioIo::new(sandbox);
        // An error needs no handling, since both ends see their connection close.
        let _ = tokio::io::copy_bidirectional_with_sizes(&mut sandbox, &mut self.upstream, BUFFER_BYTES, BUFFER_BYTES)
            .await;
    }
}

pub async fn connect(egress: &Egress, request: Request) -> Result<Tunnel, Rejection> {
    let upstream = egress.open(&destination(request.uri(), 443)?).await?;
    Ok(Tunnel { sandbox: hyper::upgrade::on(request), upstream })
}

/// Passes on one plain HTTP request. A redirect goes back to the client, whose next request is checked afresh.
pub async fn forward(egress: &Egress, mut request: Request) -> Result<Response, Rejection> {
    let uri = request.uri().clone();
    if uri.scheme() != Some(&Scheme::HTTP) {
        return Err(Rejection::new(StatusCode::BAD_REQUEST, "the proxy takes http:// URLs, and CONNECT for the rest"));
    }
    let destination = destination(&uri, 80)?;
    let upstream = egress.open(&destination).await?;

    // The `Host` header is rewritten to the host that was checked, whatever the sandbox put there.
    let mut headers = message::pass_on(request.headers(), |name, _| name != "host");
    headers.extend(HeaderValue::try_from(destination.authority(80)).map(|authority| (HOST, authority)));
    *request.headers_mut() = headers;
    *request.uri_mut() = uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/")).into();
    *request.version_mut() = Version::HTTP_11;
    let (head, body) = egress::exchange(upstream, &destination, request).await?.into_parts();
    let without_hop_by_hop = message::pass_on(&head.headers, |_, _| true);
    Ok(message::streamed(head.status, without_hop_by_hop, body))
}

fn destination(uri: &Uri, default_port: u16) -> Result<Destination, Rejection> {
    Destination::parse(uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(default_port))
}
