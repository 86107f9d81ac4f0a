//! TLS towards outside servers.

use std::error::Error;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use cairn_shared::failure::chain;
use cairn_shared::identity::crypto;
use cairn_shared::{Failure, Reason};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

pub const UNTRUSTED_REMEDY: &str = "check the server's name, or add its certificate authority with ca_certificates";

/// The content of `ca_certificates`. Like the host's own authorities, it holds for the whole process.
static ADDED_AUTHORITIES: OnceLock<Vec<u8>> = OnceLock::new();

/// Call it before any client is made.
pub async fn add_authorities(file: Option<&Path>) -> Result<(), Failure> {
    let Some(file) = file else { return Ok(()) };
    let invalid = |cause: String| {
        Reason::ConfigInvalid
            .because(format!("ca_certificates must be a PEM file of certificates: {}: {cause}", file.display()))
    };
    let text = tokio::fs::read_to_string(file).await.map_err(|error| invalid(error.to_string()))?;
    let (pem, mut roots) = (text.trim_start_matches('\u{feff}').as_bytes(), RootCertStore::empty());
    for certificate in CertificateDer::pem_slice_iter(pem) {
        roots
            .add(certificate.map_err(|error| invalid(error.to_string()))?)
            .map_err(|error| invalid(error.to_string()))?;
    }
    if roots.is_empty() {
        return Err(invalid("it has none".to_owned()));
    }
    ADDED_AUTHORITIES.get_or_init(|| pem.to_vec());
    Ok(())
}

/// As PEM.
pub fn added_authorities() -> Option<&'static [u8]> {
    ADDED_AUTHORITIES.get().map(Vec::as_slice)
}

/// A client configuration that trusts the host's certificate authorities, or those of `SSL_CERT_FILE`, and the added
/// ones. It reads files, so it blocks.
pub fn trusting_this_hosts_roots() -> Result<ClientConfig, Failure> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(added_authorities().unwrap_or_default()).flatten());
    let config = ClientConfig::builder_with_provider(Arc::new(crypto())).with_safe_default_protocol_versions();
    Ok(config.map_err(Failure::internal)?.with_root_certificates(roots).with_no_client_auth())
}

/// Whether a server's certificate was refused, which no retry can mend.
pub fn is_untrusted(error: &(dyn Error + 'static)) -> bool {
    // Matched as text, because the `io::Error` around it hides rustls's error from `source`.
    chain(error).contains("invalid peer certificate")
}
