//! Connects to a server, and adds the caller's credentials to every call.

use std::time::Duration;

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status};
use url::Url;

use crate::{Client, Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A stream can be quiet for an hour, so only pings reveal a server that has frozen or vanished.
const PING_INTERVAL: Duration = Duration::from_secs(10);

pub type Transport = InterceptedService<Channel, Credentials>;

/// An open connection that has no credentials yet.
pub struct Connection(Channel);

/// For a server that asks for mutual TLS. Both parts are PEM.
pub struct ClientCertificate {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

#[derive(Clone)]
pub struct Credentials {
    authorization: AsciiMetadataValue,
    owner: Option<AsciiMetadataValue>,
}

impl Connection {
    /// For `https://`, `authority` is a PEM certificate to trust instead of the system's authorities.
    pub async fn open(server: &Url, authority: Option<Vec<u8>>, client: Option<ClientCertificate>) -> Result<Self> {
        let unusable = |source| Error::Unusable { server: server.to_string(), source };
        let mut endpoint = Endpoint::from_shared(server.to_string())
            .map_err(unusable)?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_INTERVAL);
        if server.scheme() == "https" {
            let mut tls = ClientTlsConfig::new().timeout(CONNECT_TIMEOUT);
            tls = match authority {
                Some(pem) => tls.ca_certificate(Certificate::from_pem(pem)),
                None => tls.with_native_roots(),
            };
            if let Some(ClientCertificate { certificate, key }) = client {
                tls = tls.identity(Identity::from_pem(certificate, key));
            }
            endpoint = endpoint.tls_config(tls).map_err(unusable)?;
        }
        let unreachable = |source| Error::Unreachable { server: server.origin().ascii_serialization(), source };
        endpoint.connect().await.map(Self).map_err(unreachable)
    }

    /// `owner` chooses whose sessions the client works on: any owner's with an administrator's token, and otherwise those
    /// that the owner has shared.
    pub fn with_token(self, token: &str, owner: Option<&str>) -> Result<Client> {
        let mut authorization = header("token", &format!("Bearer {}", token.trim()))?;
        authorization.set_sensitive(true);
        let owner = owner.map(|owner| header("owner", owner)).transpose()?;
        Ok(Client {
            names_owner: owner.is_some(),
            transport: InterceptedService::new(self.0, Credentials { authorization, owner }),
        })
    }
}

fn header(what: &'static str, value: &str) -> Result<AsciiMetadataValue> {
    value.parse().ok().filter(|_| value.is_ascii()).ok_or(Error::NotAscii(what))
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.authorization.clone());
        if let Some(owner) = &self.owner {
            request.metadata_mut().insert("cairn-owner", owner.clone());
        }
        Ok(request)
    }
}
