//! TLS towards outside servers.

use std::sync::Arc;

use cairn_shared::Failure;
use cairn_shared::identity::crypto;
use rustls::{ClientConfig, RootCertStore};

/// A client configuration that trusts the host's certificate authorities, or those of `SSL_CERT_FILE`. It reads files,
/// so it blocks.
pub fn trusting_this_hosts_roots() -> Result<ClientConfig, Failure> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let config = ClientConfig::builder_with_provider(Arc::new(crypto())).with_safe_default_protocol_versions();
    Ok(config.map_err(Failure::internal)?.with_root_certificates(roots).with_no_client_auth())
}
