//! Pooled HTTP clients for the servers that the operator has named: model APIs and git hosts.

use std::sync::Arc;
use std::time::Duration;

use cairn_shared::Failure;
use cairn_shared::identity::crypto;
use reqwest::{Client, redirect};
use rustls::{ClientConfig, RootCertStore};

const CONNECT: Duration = Duration::from_secs(10);
/// A model may think for minutes before its first byte.
const SILENCE: Duration = Duration::from_secs(600);

pub struct Clients {
    /// Trusts the host's certificate authorities, or those of `SSL_CERT_FILE`.
    pub tls: Arc<ClientConfig>,
    /// Honours the coordinator's own `HTTPS_PROXY`.
    distant: Client,
    loopback: Client,
}

impl Clients {
    pub fn new() -> Result<Self, Failure> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let tls = ClientConfig::builder_with_provider(Arc::new(crypto()))
            .with_safe_default_protocol_versions()
            .map_err(Failure::internal)?
            .with_root_certificates(roots)
            .with_no_client_auth();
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
