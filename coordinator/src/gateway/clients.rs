//! Pooled HTTP clients for the servers that the operator has named: model APIs and git hosts.

use std::sync::Arc;
use std::time::Duration;

use cairn_shared::Failure;
use reqwest::{Client, redirect};
use rustls::ClientConfig;

use crate::support::tls::trusting_this_hosts_roots;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest gap between reads. A model may think for minutes before its first byte.
const READ_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Clients {
    pub tls: Arc<ClientConfig>,
    /// Honours the coordinator's own `HTTPS_PROXY`.
    remote: Client,
    loopback: Client,
}

impl Clients {
    pub fn new() -> Result<Self, Failure> {
        let tls = trusting_this_hosts_roots()?;
        let builder = || {
            Client::builder()
                .tls_backend_preconfigured(tls.clone())
                // HTTP/1 gives each response its own connection, so a sandbox that stops reading stalls no other.
                .http1_only()
                .redirect(redirect::Policy::none())
                .user_agent(concat!("git/cairn-", env!("CARGO_PKG_VERSION")))
                .tcp_nodelay(true)
                .connect_timeout(CONNECT_TIMEOUT)
                .read_timeout(READ_TIMEOUT)
        };
        let remote = builder().build().map_err(Failure::internal)?;
        let loopback = builder().no_proxy().build().map_err(Failure::internal)?;
        Ok(Self { tls: Arc::new(tls), remote, loopback })
    }

    pub fn choose(&self, is_loopback: bool) -> Client {
        if is_loopback { self.loopback.clone() } else { self.remote.clone() }
    }
}
