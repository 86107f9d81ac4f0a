//! Carries the agent's connections from the supervisor to the gateway.
//!
//! A sandbox cannot call the coordinator. So the coordinator keeps one `Tunnel` call waiting, and the supervisor
//! answers it with the agent's next connection. That call then carries the connection's bytes in both directions.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use cairn_shared::proto::supervisor::v1::{TunnelRequest, TunnelResponse};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tonic::Streaming;
use tracing::Instrument;

use crate::gateway::Route;
use crate::model::Epoch;
use crate::sandbox::SupervisorConnection;
use crate::support::backoff::Backoff;

/// The most gateway connections that one sandbox may have open. Further ones queue in the supervisor.
const MAX_CONNECTIONS: usize = 64;
const BUFFER_BYTES: usize = 64 * 1024;
/// The largest tunnel message that is accepted. A supervisor's are far smaller.
const MAX_MESSAGE_BYTES: usize = 1024 * 1024;
/// Once one direction of a connection has ended, how long the other has to finish.
const LINGER_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const LONGEST_RETRY_DELAY: Duration = Duration::from_millis(500);
/// In effect no timeout: a `Tunnel` call waits until the agent next connects.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// The connections of one turn.
#[derive(Clone, Default)]
pub struct Tunnels {
    closing: CancellationToken,
    open: TaskTracker,
}

/// Keeps a turn's tunnels open. Dropping it cuts every connection.
pub type TunnelGuard = AbortOnDropHandle<()>;

impl Tunnels {
    pub fn serve(&self, connection: &Arc<SupervisorConnection>, epoch: Epoch, route: &Arc<Route>) -> TunnelGuard {
        let (tunnels, connection, route) = (self.clone(), connection.clone(), route.clone());
        let serve = async move {
            let mut connections = JoinSet::new();
            tunnels.closing.run_until_cancelled(tunnels.accept(&connection, epoch, &route, &mut connections)).await;
            while connections.join_next().await.is_some() {}
        };
        AbortOnDropHandle::new(tokio::spawn(serve.in_current_span()))
    }

    /// Waits for `stopping`, then stops accepting connections and waits up to `limit` for the open ones to end.
    pub async fn drained(&self, stopping: &CancellationToken, limit: Duration) {
        stopping.cancelled().await;
        self.closing.cancel();
        self.open.close();
        let _ = timeout(limit, self.open.wait()).await;
    }

    async fn accept(
        &self,
        connection: &SupervisorConnection,
        Epoch(epoch): Epoch,
        route: &Arc<Route>,
        connections: &mut JoinSet<()>,
    ) {
        let new_backoff = || Backoff::new(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY);
        let mut backoff = new_backoff();
        loop {
            while connections.try_join_next().is_some() {}
            if connections.len() >= MAX_CONNECTIONS {
                connections.join_next().await;
            }
            let (to_agent, requests) = mpsc::channel(2);
            let _ = to_agent.try_send(TunnelRequest { epoch, ..TunnelRequest::default() });
            let call = connection.call_once(ACCEPT_TIMEOUT, |client| async move {
                client.max_decoding_message_size(MAX_MESSAGE_BYTES).tunnel(ReceiverStream::new(requests)).await
            });
            // The first message says that the agent has connected. Errors are only retried here, since the turn's other
            // calls find out whether the sandbox is lost.
            if let Ok(mut from_agent) = call.await
                && let Ok(Some(_)) = from_agent.message().await
            {
                connections.spawn(self.open.track_future(carry(route.clone(), to_agent, from_agent)).in_current_span());
                backoff = new_backoff();
            } else {
                backoff.wait().await;
            }
        }
    }
}

/// Copies one connection's bytes between its `Tunnel` call and the gateway.
async fn carry(route: Arc<Route>, to_agent: mpsc::Sender<TunnelRequest>, mut from_agent: Streaming<TunnelResponse>) {
    let (gateway_end, tunnel_end) = tokio::io::duplex(BUFFER_BYTES);
    let (mut responses, mut requests) = tokio::io::split(tunnel_end);
    let copy_responses = async move {
        let mut buffer = BytesMut::with_capacity(BUFFER_BYTES);
        while responses.read_buf(&mut buffer).await.is_ok_and(|count| count > 0) {
            if to_agent.send(TunnelRequest { data: buffer.split().freeze(), ..TunnelRequest::default() }).await.is_err()
            {
                break;
            }
            buffer.reserve(BUFFER_BYTES / 4);
        }
    };
    let copy_requests = async move {
        // Read to the end even if the gateway has closed: resetting the stream could lose the end of its response.
        while let Ok(Some(message)) = from_agent.message().await {
            let _ = requests.write_all(&message.data).await;
        }
        let _ = requests.shutdown().await;
    };
    let mut served = std::pin::pin!(async { tokio::join!(route.serve(gateway_end), copy_responses) });
    let mut copy_requests = std::pin::pin!(copy_requests);
    tokio::select! {
        _ = &mut served => drop(timeout(LINGER_TIMEOUT, copy_requests).await),
        () = &mut copy_requests => drop(timeout(LINGER_TIMEOUT, served).await),
    }
}
