//! The API's socket, with TLS if it is configured.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use cairn_shared::{Failure, Reason};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustix::net::sockopt;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::api::{Connection, Connections, Dispatcher};
use crate::config::Config;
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
}

/// What every connection needs.
struct Server {
    /// A reload replaces it, for the connections that follow.
    tls: Arc<ArcSwapOption<ServerConfig>>,
    http: auto::Builder<TokioExecutor>,
    dispatcher: Dispatcher,
    stopping: CancellationToken,
}

impl Listener {
    pub async fn bind(config: &Config) -> Result<Self, Failure> {
        let (socket, address) = bind("listen", &config.listen).await?;
        if !address.ip().is_loopback() && config.tls.is_none() && !config.allow_plaintext {
            return Err(invalid(format!(
                "listening on {} would send tokens over the network in clear; add a [tls] table, or set \
                 allow_plaintext = true behind a proxy that has TLS",
                config.listen
            )));
        }
        Ok(Self { address, socket })
    }

    /// Accepts and serves connections. Returns once the replica is stopping and its calls have ended.
    pub async fn serve(self, coordinator: Arc<Coordinator>, dispatcher: Dispatcher, max_connections: usize) {
        let mut http = auto::Builder::new(TokioExecutor::new());
        // `Connection::idle` limits the wait for a request, in both versions of HTTP.
        http.http1().header_read_timeout(None).max_buf_size(SEND_BUFFER_BYTES);
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_send_buf_size(SEND_BUFFER_BYTES)
            // An owner's quota is half of this, so one call too many gets an error instead of queueing in the client.
            .max_concurrent_streams(u32::try_from(coordinator.config().limits.calls).ok());
        let server =
            Arc::new(Server { tls: coordinator.tls.clone(), http, dispatcher, stopping: coordinator.stopping.clone() });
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
        // HTTP/1.1 has no pings, so TCP's own must find a client that has vanished.
        let _ = sockopt::set_socket_keepalive(&socket, true)
            .and_then(|()| sockopt::set_tcp_keepidle(&socket, PING_INTERVAL))
            .and_then(|()| sockopt::set_tcp_keepintvl(&socket, PING_TIMEOUT / 8));
        let mut idle = std::pin::pin!(connection.idle());
        let stream = match self.tls.load_full() {
            None => Either::Left(socket),
            Some(tls) => tokio::select! {
                secured = TlsAcceptor::from(tls).accept(socket) => if let Ok(secured) = secured { Either::Right(secured) } else { return },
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

fn invalid(message: String) -> Failure {
    Reason::ConfigInvalid.because(message)
}
