//! The API's certificate and key.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cairn_shared::identity::crypto;
use cairn_shared::{Failure, Reason};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

impl Tls {
    /// Reads the files, so it blocks.
    pub fn load(&self) -> Result<Arc<ServerConfig>, Failure> {
        let (certificates, key) = (read("certificate", &self.certificate)?, read("key", &self.key)?);
        let client_ca = self.client_ca.as_deref().map(|path| read("client_ca", path)).transpose()?;
        let configure = || -> Result<_, Box<dyn std::error::Error>> {
            let (provider, mut verifier) = (Arc::new(crypto()), WebPkiClientVerifier::no_client_auth());
            if let Some(client_ca) = &client_ca {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(
                    CertificateDer::pem_slice_iter(client_ca).collect::<Result<Vec<_>, _>>()?,
                );
                verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
            }
            let chain = CertificateDer::pem_slice_iter(&certificates).collect::<Result<_, _>>()?;
            let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
            Ok(builder
                .with_client_cert_verifier(verifier)
                .with_single_cert(chain, PrivateKeyDer::from_pem_slice(&key)?)?)
        };
        let mut config = configure().map_err(|error| {
            Reason::ConfigInvalid.because(format!("cannot use the [tls] files, which must be PEM: {error}"))
        })?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(config.into())
    }
}

fn read(key: &str, path: &Path) -> Result<Vec<u8>, Failure> {
    std::fs::read(path)
        .map_err(|error| Reason::ConfigInvalid.because(format!("cannot read tls.{key} at {}: {error}", path.display())))
}
