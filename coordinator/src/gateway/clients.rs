//! Pooled HTTP clients for the servers that the operator has named: model APIs and git hosts.

use std::sync::Arc;
use std::time::Duration;

use cairn_shared::Failure;
use reqwest::{Client, redirect};
use rustls::ClientConfig;

use crate::support::tls::trusting_this_hosts_roots;

const CONNECT: Duration = Duration::from_secs(10);
/// A model may think for minutes before its first byte.
const SILENCE: Duration = Duration::from_secs(600);

pub struct Clients {
    pub tls: Arc<ClientConfig>,
    /// Honours the coordinator's own `HTTPS_PROXY`.
    distant: Client,
    loopback: Client,
}

impl Clients {
    pub fn new() -> Result<Self, Failure> {
        let tls = trusting_this_hosts_roots()?;
        let builder = || {
            Client::builder()
                .tls_backend_preconfigured(tls.clone())
                // A connection to each response, so that a sandbox that stops reading holds up nobody else.
                .http1_only()
                .redirect(redirect::Policy::none())
                .user_agent(concat!("git/cairn-", env!("CARGO_PKG_VERSION")))
                .tcp_nodelay(true)
                .connect_timeout(CONNECT)
                .read_timeout(SILENCE)
        };
        let distant = builder().build().map_err(Failure::internal)?;
        let loopback = builder().no_proxy().build().map_err(Failure::internal)?;
        Ok(Self { tls: Arc::new(tls), distant, loopback })
    }

    pub fn choose(&self, is_loopback: bool) -> Client {
        if is_loopback { self.loopback.clone() } else { self.distant.clone() }
    }
}
