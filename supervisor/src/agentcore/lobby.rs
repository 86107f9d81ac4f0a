//! Bounds the connections whose peers are still unknown, without ever turning a new one away.
//!
//! When there are too many, the agent's own are closed. They are told by the owner of the other end's socket, since
//! AgentCore's also come over loopback. If that frees too few, the oldest go as well.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;

use tokio::sync::oneshot;

use super::PORT;

const SEATS: usize = 128;

#[derive(Default)]
pub struct Lobby {
    /// Oldest first. Dropping a sender evicts its peer.
    seated: VecDeque<(SocketAddr, oneshot::Sender<()>)>,
}

/// Given up on drop.
pub struct Seat(oneshot::Receiver<()>);

impl Lobby {
    pub async fn seat(&mut self, peer: SocketAddr) -> Seat {
        self.seated.retain(|(_, seat)| !seat.is_closed());
        if self.seated.len() >= SEATS {
            let agents = tokio::task::spawn_blocking(agents_ports).await.unwrap_or_default();
            self.seated.retain(|(peer, _)| !agents.contains(&peer.port()));
            self.seated.drain(..self.seated.len().saturating_sub(SEATS / 2));
        }
        let (sender, receiver) = oneshot::channel();
        self.seated.push_back((peer, sender));
        Seat(receiver)
    }
}

impl Seat {
    /// After `None`, the seat must not be used again.
    pub async fn unless_evicted<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            _ = &mut self.0 => None,
            result = work => Some(result),
        }
    }
}

/// The ports from which this user's processes have connected to ours.
fn agents_ports() -> HashSet<u16> {
    let uid = rustix::process::getuid().as_raw();
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|path| File::open(path).ok());
    let rows = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
    rows.filter_map(|row| port_if_connected_here(&row, uid)).collect()
}

/// A row has a number, the local and the remote address, four other columns, and then the owner.
fn port_if_connected_here(row: &str, uid: u32) -> Option<u16> {
    let port = |address: &str| u16::from_str_radix(address.split_once(':')?.1, 16).ok();
    let mut columns = row.split_whitespace();
    let (local, remote) = (port(columns.nth(1)?)?, port(columns.next()?)?);
    (remote == PORT && columns.nth(4)?.parse() == Ok(uid)).then_some(local)
}
