//! The API's socket, with TLS if it is configured.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::identity::crypto;
use cairn_shared::{Failure, Reason};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::api::{Connection, Connections, Dispatcher};
use crate::config::{Config, Tls};
use crate::engine::Coordinator;

const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a client has to acknowledge that its connection is being closed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// One owner may have 64 imports open (see `api/quotas.rs`), each with a full stream window of unread data. This is
/// larger than all of those together, so that they cannot block the connection's other calls.
const CONNECTION_WINDOW_BYTES: u32 = 80 * STREAM_WINDOW_BYTES;
/// The most that is buffered for a call whose client is not reading.
const SEND_BUFFER_BYTES: usize = 64 << 10;

pub struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

/// What every connection needs.
struct Server {
    tls: Option<TlsAcceptor>,
    http: http2::Builder<TokioExecutor>,
    dispatcher: Dispatcher,
    stopping: CancellationToken,
}

impl Listener {
    pub async fn bind(config: &Config) -> Result<Self, Failure> {
        let tls = if let Some(tls) = &config.tls { Some(load_tls(tls).await?) } else { None };
        let (socket, address) = bind("listen", &config.listen).await?;
        if !address.ip().is_loopback() && config.tls.is_none() && !config.allow_plaintext {
            return Err(invalid(format!(
                "listening on {} would send tokens over the network in clear; add a [tls] table, or set \
                 allow_plaintext = true behind a proxy that has TLS",
                config.listen
            )));
        }
        Ok(Self { address, socket, tls })
    }

    /// Accepts and serves connections. Returns once the replica is stopping and its calls have ended.
    pub async fn serve(self, coordinator: Arc<Coordinator>, dispatcher: Dispatcher, max_connections: usize) {
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_send_buf_size(SEND_BUFFER_BYTES)
            // An owner's quota is half of this, so one call too many gets an error instead of queueing in the client.
            .max_concurrent_streams(u32::try_from(coordinator.config.limits.calls).ok());
        let server = Arc::new(Server { tls: self.tls, http, dispatcher, stopping: coordinator.stopping.clone() });
        let connections = Connections::new(max_connections, coordinator.metrics.connections.clone());
        let (serving, mut task) = (TaskTracker::new(), coordinator.metrics.task("accept"));
        while let Some(accepted) = server.stopping.run_until_cancelled(self.socket.accept()).await {
            let cannot = |error| Reason::ServerBusy.because(format!("cannot accept a connection: {error}"));
            let Some((socket, peer)) = task.report(accepted.map_err(cannot)) else {
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let (server, connection) = (server.clone(), connections.admit(peer.ip()));
            serving
                .spawn(async move { connection.evicted.run_until_cancelled(server.serve(socket, &connection)).await });
            // At the limit, `admit` evicts the oldest unauthenticated connection. Let that close before accepting more.
            tokio::task::yield_now().await;
        }
        drop(self.socket);
        serving.close();
        serving.wait().await;
    }
}

impl Server {
    /// Serves one connection until it closes or idles, or the replica stops. Its errors concern only its client, so
    /// they are not logged.
    async fn serve(self: Arc<Self>, socket: TcpStream, connection: &Arc<Connection>) {
        let _ = socket.set_nodelay(true);
        let mut idle = std::pin::pin!(connection.idle());
        let stream = match &self.tls {
            None => Either::Left(socket),
            Some(tls) => tokio::select! {
                secured = tls.accept(socket) => if let Ok(secured) = secured { Either::Right(secured) } else { return },
                () = &mut idle => return,
            },
        };
        let service = service_fn(|request| {
            let (server, connection) = (self.clone(), connection.clone());
            async move { Ok::<_, Infallible>(server.dispatcher.answer(&connection, request).await) }
        });
        let mut served = std::pin::pin!(self.http.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            _ = &mut served => return,
            () = idle => {}
            () = self.stopping.cancelled() => {}
        }
        served.as_mut().graceful_shutdown();
        // A call that the client sent before it saw the GOAWAY frame is still answered.
        while timeout(CLOSE_TIMEOUT, &mut served).await.is_err() && connection.has_calls() {}
    }
}

/// Listens on `address`. `key` is the setting that it came from, which an error names.
pub async fn bind(key: &str, address: &str) -> Result<(TcpListener, SocketAddr), Failure> {
    let bound = TcpListener::bind(address).await.and_then(|socket| socket.local_addr().map(|local| (socket, local)));
    bound
        .map_err(|error| invalid(format!("cannot listen on {address}: {error}; stop what is there, or change `{key}`")))
}

async fn load_tls(tls: &Tls) -> Result<TlsAcceptor, Failure> {
    let (certificates, key) = (read("certificate", &tls.certificate).await?, read("key", &tls.key).await?);
    let client_ca = if let Some(path) = &tls.client_ca { Some(read("client_ca", path).await?) } else { None };
    let configure = || -> Result<_, Box<dyn std::error::Error>> {
        let (provider, mut verifier) = (Arc::new(crypto()), WebPkiClientVerifier::no_client_auth());
        if let Some(client_ca) = &client_ca {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(client_ca).collect::<Result<Vec<_>, _>>()?);
            verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        }
        let chain = CertificateDer::pem_slice_iter(&certificates).collect::<Result<_, _>>()?;
        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        Ok(builder.with_client_cert_verifier(verifier).with_single_cert(chain, PrivateKeyDer::from_pem_slice(&key)?)?)
    };
    let mut config =
        configure().map_err(|error| invalid(format!("cannot use the [tls] files, which must be PEM: {error}")))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}

async fn read(key: &str, path: &Path) -> Result<Vec<u8>, Failure> {
    tokio::fs::read(path)
        .await
        .map_err(|error| invalid(format!("cannot read tls.{key} at {}: {error}", path.display())))
}

fn invalid(message: String) -> Failure {
    Reason::ConfigInvalid.because(message)
}
