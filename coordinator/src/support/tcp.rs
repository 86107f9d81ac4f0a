//! Outgoing connections that last: through the host's proxy if it has one, and checked for silence.

use std::error::Error;
use std::time::Duration;
use std::{env, io};

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tower::ServiceExt;

const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// How long sent data or keepalive probes may go unacknowledged before the connection is dropped.
const USER_TIMEOUT_MILLIS: u32 = 40_000;

/// `HTTPS_PROXY`. It is never used for plain HTTP, which is how a cloud's own credentials are fetched.
pub struct HttpsProxy {
    pub url: String,
    /// `NO_PROXY`, and loopback.
    pub exceptions: String,
}

impl HttpsProxy {
    pub fn from_environment() -> Option<Self> {
        let read =
            |name: &str| env::var(name).or_else(|_| env::var(name.to_lowercase())).ok().filter(|it| !it.is_empty());
        let url = read("HTTPS_PROXY").map(|url| if url.contains("://") { url } else { format!("http://{url}") })?;
        Some(Self { url, exceptions: format!("localhost,127.0.0.0/8,::1,{}", read("NO_PROXY").unwrap_or_default()) })
    }
}

/// A connection to the host of `url`, without its TLS.
pub async fn connect(url: Uri) -> Result<TcpStream, Box<dyn Error + Send + Sync>> {
    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    let rules =
        HttpsProxy::from_environment().map(|proxy| Matcher::builder().https(proxy.url).no(proxy.exceptions).build());
    let stream = match rules.and_then(|rules| rules.intercept(&url)) {
        None => direct.oneshot(url).await?,
        Some(proxy) => {
            let tunnel = Tunnel::new(proxy.uri().clone(), direct);
            proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth).oneshot(url).await?
        }
    };
    notice_silence(stream.inner())?;
    Ok(stream.into_inner())
}

/// Sends without delay, and has the kernel detect a dead connection.
pub fn notice_silence(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(stream, PROBE_INTERVAL)?;
    Ok(sockopt::set_tcp_user_timeout(stream, USER_TIMEOUT_MILLIS)?)
}
