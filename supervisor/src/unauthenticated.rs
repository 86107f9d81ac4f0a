//! A TCP listener that limits how many connections may be open without having proved that they come from the coordinator.
//!
//! The agent can reach the supervisor's port too. If new connections were refused at the limit, it could lock the
//! coordinator out, so existing ones are closed instead: first the agent's, then the oldest, until at most half of the
//! limit remains. The coordinator's may also come over loopback, so the agent's are recognised by the uid of the
//! client's socket and not by its address.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::oneshot;

const MAX_CONNECTIONS: usize = 128;
const BACKLOG: u32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(20);

pub struct Listener {
    listener: TcpListener,
    port: u16,
    /// Oldest first, each with its client's port if it comes from within the sandbox. Dropping the sender evicts it.
    connections: VecDeque<(Option<u16>, oneshot::Sender<()>)>,
}

/// Counts one connection against the limit, until it is dropped.
pub struct Slot(oneshot::Receiver<()>);

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Ok(Self { listener: socket.listen(BACKLOG)?, port: address.port(), connections: VecDeque::new() })
    }

    /// Waits for a connection, and evicts others if the limit has been reached.
    pub async fn accept(&mut self) -> (TcpStream, Slot) {
        let (socket, peer) = loop {
            match self.listener.accept().await {
                Ok(accepted) => break accepted,
                Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
            }
        };
        socket.set_nodelay(true).ok();
        self.connections.retain(|(_, sender)| !sender.is_closed());
        if self.connections.len() >= MAX_CONNECTIONS {
            let port = self.port;
            let from_agent = tokio::task::spawn_blocking(move || agent_ports(port)).await.unwrap_or_default();
            self.connections.retain(|(port, _)| !port.is_some_and(|port| from_agent.contains(&port)));
            self.connections.drain(..self.connections.len().saturating_sub(MAX_CONNECTIONS / 2));
        }
        let is_local =
            peer.ip().to_canonical().is_loopback() || socket.local_addr().is_ok_and(|own| own.ip() == peer.ip());
        let (sender, receiver) = oneshot::channel();
        self.connections.push_back((is_local.then_some(peer.port()), sender));
        (socket, Slot(receiver))
    }
}

impl Slot {
    /// Runs `work`, or returns `None` as soon as the connection is evicted. After that, do not call it again.
    pub async fn unless_evicted<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            _ = &mut self.0 => None,
            result = work => Some(result),
        }
    }
}

/// The client ports of the agent's connections to `server_port`. The agent has the same uid as the supervisor.
fn agent_ports(server_port: u16) -> HashSet<u16> {
    let uid = rustix::process::getuid().as_raw();
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|path| File::open(path).ok());
    let rows = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
    rows.filter_map(|row| client_port(&row, server_port, uid)).collect()
}

/// The local port in a row of `/proc/net/tcp`, if that socket belongs to `uid` and is connected to `server_port`. The
/// columns are a row number, the local address, the remote address, four others, and the uid.
fn client_port(row: &str, server_port: u16, uid: u32) -> Option<u16> {
    let port = |address: &str| u16::from_str_radix(address.split_once(':')?.1, 16).ok();
    let mut columns = row.split_whitespace();
    let (local, remote) = (port(columns.nth(1)?)?, port(columns.next()?)?);
    (remote == server_port && columns.nth(4)?.parse() == Ok(uid)).then_some(local)
}
