//! Carries a visitor's connections to ports in the sandbox, each over a `Tunnel` call of its own.

use std::collections::HashMap;
use std::sync::Arc;

use cairn_shared::proto::supervisor::v1::TunnelRequest;
use cairn_shared::{Failure, Reason};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;

use super::streams::{MAX_PIECE_BYTES, require_small};
use super::{Forwarded, ToVisitor};
use crate::sandbox::{CALL_TIMEOUT, LONE_EPOCH, SupervisorConnection};

/// The most connections that one visit may have open. A further one is closed at once.
const MAX_CONNECTIONS: usize = 64;

/// Dropping it cuts every connection.
pub struct Ports {
    supervisor: Arc<SupervisorConnection>,
    outputs: mpsc::Sender<ToVisitor>,
    activity: Arc<Notify>,
    /// The connections on which the visitor may still send, by its own numbers.
    senders: HashMap<i64, mpsc::Sender<TunnelRequest>>,
    tasks: JoinSet<i64>,
}

impl Ports {
    pub fn new(supervisor: Arc<SupervisorConnection>, outputs: mpsc::Sender<ToVisitor>, activity: Arc<Notify>) -> Self {
        Self { supervisor, outputs, activity, senders: HashMap::new(), tasks: JoinSet::new() }
    }

    /// A piece for a connection that has ended is dropped.
    pub async fn send(&mut self, Forwarded { connection, port, data, close }: Forwarded) -> Result<(), Failure> {
        while let Some(ended) = self.tasks.try_join_next() {
            self.senders.remove(&ended?);
        }
        if port != 0 {
            let port =
                u16::try_from(port).map_err(|_| Reason::InvalidArgument.because("a port must be from 1 to 65535"))?;
            self.open(connection, port).await;
        }
        if let Some(sender) = self.senders.get(&connection).filter(|_| !data.is_empty()) {
            let _ = sender.send(TunnelRequest { data: require_small(data)?.into(), ..TunnelRequest::default() }).await;
        }
        if close {
            self.senders.remove(&connection);
        }
        Ok(())
    }

    async fn open(&mut self, connection: i64, port: u16) {
        let closed = ToVisitor::Forwarded(Forwarded { connection, close: true, ..Forwarded::default() });
        if self.tasks.len() >= MAX_CONNECTIONS {
            let _ = self.outputs.send(closed).await;
            return;
        }
        let (sender, requests) = mpsc::channel(2);
        let _ = sender.try_send(TunnelRequest { epoch: LONE_EPOCH.0, port: port.into(), ..TunnelRequest::default() });
        self.senders.insert(connection, sender);
        let (supervisor, outputs, activity) = (self.supervisor.clone(), self.outputs.clone(), self.activity.clone());
        self.tasks.spawn(async move {
            let call = supervisor.call_once(CALL_TIMEOUT, |client| async move {
                client.max_decoding_message_size(MAX_PIECE_BYTES).tunnel(ReceiverStream::new(requests)).await
            });
            // Any error just closes the connection, as when nothing listens on the port.
            if let Ok(mut responses) = call.await {
                while let Ok(Some(response)) = responses.message().await {
                    let piece = Forwarded { connection, data: response.data.into(), ..Forwarded::default() };
                    let _ = outputs.send(ToVisitor::Forwarded(piece)).await;
                    activity.notify_one();
                }
            }
            let _ = outputs.send(closed).await;
            connection
        });
    }
}
