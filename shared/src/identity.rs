//! Mutual TLS between a coordinator and one supervisor. Each side trusts the other's certificate and nothing else.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, client};

const NAME: &str = "sandbox.cairn.invalid";

#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    #[error("cannot make a certificate")]
    Generate(#[from] rcgen::Error),
    #[error("unusable certificate or key")]
    Tls(#[from] rustls::Error),
    #[error("unusable client certificate")]
    Verifier(#[from] rustls::server::VerifierBuilderError),
}

/// A self-signed certificate and its key, both in DER.
#[derive(Clone)]
pub struct Identity {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

/// The one TLS provider in Cairn's binaries.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs no C toolchain beyond cc")]
pub fn crypto() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

impl Identity {
    /// Makes a key from the kernel's generator, so that microVMs cloned from one snapshot still differ.
    pub fn generate() -> Result<Self, IdentityError> {
        let made = rcgen::generate_simple_self_signed([NAME.to_owned()])?;
        Ok(Self { certificate: made.cert.der().to_vec(), key: made.signing_key.serialize_der() })
    }

    /// The supervisor's side: a TLS acceptor that trusts only `client_certificate`.
    pub fn acceptor(&self, client_certificate: &[u8]) -> Result<TlsAcceptor, IdentityError> {
        let crypto = Arc::new(crypto());
        let verifier =
            WebPkiClientVerifier::builder_with_provider(only(client_certificate)?, crypto.clone()).build()?;
        let config = ServerConfig::builder_with_provider(crypto)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(self.chain(), self.private_key())?;
        Ok(TlsAcceptor::from(Arc::new(config)))
    }

    /// The coordinator's side: starts TLS on `pipe`, trusting only `server_certificate`.
    pub async fn connect<P>(&self, server_certificate: &[u8], pipe: P) -> std::io::Result<client::TlsStream<P>>
    where
        P: AsyncRead + AsyncWrite + Unpin,
    {
        let config = self.client_config(server_certificate).map_err(std::io::Error::other)?;
        let name = ServerName::try_from(NAME).map_err(std::io::Error::other)?;
        TlsConnector::from(Arc::new(config)).connect(name, pipe).await
    }

    fn client_config(&self, server_certificate: &[u8]) -> Result<ClientConfig, rustls::Error> {
        ClientConfig::builder_with_provider(Arc::new(crypto()))
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(only(server_certificate)?)
            .with_client_auth_cert(self.chain(), self.private_key())
    }

    fn chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.certificate.clone().into()]
    }

    fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key.clone().into())
    }
}

/// A trust store that holds only this certificate.
fn only(certificate: &[u8]) -> Result<Arc<RootCertStore>, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add(certificate.into())?;
    Ok(Arc::new(roots))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_side_accepts_only_the_trusted_certificate() {
        let [server, client, stranger] = [(); 3].map(|()| Identity::generate().unwrap());
        for (caller, trusted, accepted) in
            [(&client, &server, true), (&stranger, &server, false), (&client, &stranger, false)]
        {
            let (near, far) = tokio::io::duplex(1 << 16);
            let acceptor = server.acceptor(&client.certificate).unwrap();
            let (served, called) = tokio::join!(acceptor.accept(far), caller.connect(&trusted.certificate, near));
            assert_eq!(served.is_ok() && called.is_ok(), accepted);
        }
    }
}
