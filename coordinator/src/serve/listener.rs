//! The API's socket, with TLS if it is configured.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::failure::chain;
use cairn_shared::proto::PUBLIC_DESCRIPTOR;
use cairn_shared::{Failure, Reason};
use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, Identity, Server, ServerTlsConfig};
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use crate::api::{self, AccessLayer};
use crate::config::{Config, Tls};
use crate::coordinator::Coordinator;

pub struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    server: Server,
}

impl Listener {
    pub async fn bind(config: &Config) -> Result<Self, Failure> {
        let mut server = Server::builder()
            .http2_keepalive_interval(Some(Duration::from_secs(30)))
            .http2_keepalive_timeout(Some(Duration::from_secs(60)));
        if let Some(tls) = &config.tls {
            let unusable = |error| invalid(format!("cannot use the [tls] files, which must be PEM: {}", chain(&error)));
            server = server.tls_config(load(tls).await?).map_err(unusable)?;
        }
        let (socket, address) = bind("listen", &config.listen).await?;
        if !address.ip().is_loopback() && config.tls.is_none() && !config.allow_plaintext {
            return Err(invalid(format!(
                "listening on {} would send tokens over the network in clear; add a [tls] table, or set \
                 allow_plaintext = true behind a proxy that has TLS",
                config.listen
            )));
        }
        Ok(Self { address, socket, server })
    }

    /// The future ends once the replica is stopping and its calls have.
    pub fn serve(
        self,
        coordinator: Arc<Coordinator>,
        admin_token: &str,
        health: HealthReporter,
    ) -> Result<impl Future<Output = ()> + use<>, Failure> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(PUBLIC_DESCRIPTOR)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                // So that a client with no stubs can read `ErrorInfo`.
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let routes = api::routes(coordinator.clone())
            .add_service(HealthServer::new(HealthService::from_health_reporter(health)))
            .add_service(reflection().build_v1().map_err(Failure::internal)?)
            .add_service(reflection().build_v1alpha().map_err(Failure::internal)?);
        let router = self.server.layer(AccessLayer::new(coordinator.db.clone(), admin_token)).add_routes(routes);
        let incoming = TcpIncoming::from(self.socket).with_nodelay(Some(true));
        Ok(async move {
            if let Err(error) = router.serve_with_incoming_shutdown(incoming, coordinator.stopping.cancelled()).await {
                tracing::error!(error = chain(&error), "the API has stopped");
            }
        })
    }
}

pub async fn bind(key: &str, address: &str) -> Result<(TcpListener, SocketAddr), Failure> {
    let bound = TcpListener::bind(address).await.and_then(|socket| socket.local_addr().map(|local| (socket, local)));
    bound
        .map_err(|error| invalid(format!("cannot listen on {address}: {error}; stop what is there, or change `{key}`")))
}

async fn load(tls: &Tls) -> Result<ServerTlsConfig, Failure> {
    let identity = Identity::from_pem(read("certificate", &tls.certificate).await?, read("key", &tls.key).await?);
    let config = ServerTlsConfig::new().identity(identity).timeout(Duration::from_secs(10));
    Ok(match &tls.client_ca {
        Some(path) => config.client_ca_root(Certificate::from_pem(read("client_ca", path).await?)),
        None => config,
    })
}

async fn read(key: &str, path: &Path) -> Result<Vec<u8>, Failure> {
    tokio::fs::read(path)
        .await
        .map_err(|error| invalid(format!("cannot read tls.{key} at {}: {error}", path.display())))
}

fn invalid(message: String) -> Failure {
    Reason::ConfigInvalid.because(message)
}
