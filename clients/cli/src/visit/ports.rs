//! `--forward`: listens on this machine's loopback, and carries each connection to a port in the sandbox.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::str::FromStr;
use std::time::Duration;

use cairn_client::v1::{Forwarded, visit_request};
use cairn_shared::{Failure, Reason};
use futures::future::select_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::task::AbortHandle;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{PIECE_BYTES, Sender, send};
use crate::error::Result;

/// A connection that takes no data for this long is closed. All share one stream, so it holds up the rest until then.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Forward {
    /// 0 picks a free port.
    local: u16,
    remote: NonZeroU16,
}

impl FromStr for Forward {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        let ports = local.parse().ok().zip(remote.parse().ok());
        ports
            .map(|(local, remote)| Self { local, remote })
            .ok_or("write it as PORT or LOCAL:PORT, with ports up to 65535")
    }
}

pub struct Ports {
    listeners: Vec<(TcpListener, NonZeroU16)>,
    sender: Sender,
    last_number: i64,
    /// Each open connection's writing half, and the task that reads from it.
    connections: HashMap<i64, (OwnedWriteHalf, AbortHandle)>,
    tasks: JoinSet<()>,
}

impl Ports {
    pub async fn bind(forwards: &[Forward], sender: Sender) -> Result<Self> {
        let mut listeners = Vec::new();
        for &Forward { local, remote } in forwards {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await.map_err(|error| {
                Reason::InvalidArgument
                    .because(format!("cannot listen on port {local}: {error}; --forward 0:{remote} picks a free one"))
            })?;
            listeners.push((listener, remote));
        }
        Ok(Self { listeners, sender, last_number: 0, connections: HashMap::new(), tasks: JoinSet::new() })
    }

    /// Each local address, with its port in the sandbox.
    pub fn addresses(&self) -> impl Iterator<Item = (SocketAddr, NonZeroU16)> {
        self.listeners.iter().filter_map(|(listener, remote)| Some((listener.local_addr().ok()?, *remote)))
    }

    /// Waits for one connection, and begins to carry it.
    pub async fn accept(&mut self) -> Result {
        if self.listeners.is_empty() {
            return std::future::pending().await;
        }
        let (accepted, index, _) =
            select_all(self.listeners.iter().map(|(listener, _)| Box::pin(listener.accept()))).await;
        let (socket, _) = accepted.map_err(Failure::internal)?;
        let _ = socket.set_nodelay(true);
        let (reader, writer) = socket.into_split();
        self.last_number += 1;
        while self.tasks.try_join_next().is_some() {}
        let task = self.tasks.spawn(carry(reader, self.last_number, self.listeners[index].1, self.sender.clone()));
        self.connections.insert(self.last_number, (writer, task));
        Ok(())
    }

    pub async fn deliver(&mut self, Forwarded { connection, data, close, .. }: Forwarded) {
        let Some((writer, task)) = self.connections.get_mut(&connection) else { return };
        let is_written = matches!(timeout(WRITE_TIMEOUT, writer.write_all(&data)).await, Ok(Ok(())));
        if close || !is_written {
            task.abort();
            self.connections.remove(&connection);
            let (sender, closed) = (self.sender.clone(), Forwarded { connection, close: true, ..Forwarded::default() });
            self.tasks.spawn(async move { send(&sender, visit_request::Item::Forwarded(closed)).await });
        }
    }
}

async fn carry(mut reader: OwnedReadHalf, connection: i64, port: NonZeroU16, sender: Sender) {
    let forward = async |piece| send(&sender, visit_request::Item::Forwarded(Forwarded { connection, ..piece })).await;
    forward(Forwarded { port: port.get().into(), ..Forwarded::default() }).await;
    let mut buffer = vec![0; PIECE_BYTES];
    while let Ok(length @ 1..) = reader.read(&mut buffer).await {
        forward(Forwarded { data: buffer[..length].to_vec(), ..Forwarded::default() }).await;
    }
    forward(Forwarded { close: true, ..Forwarded::default() }).await;
}
