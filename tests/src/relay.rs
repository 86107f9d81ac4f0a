//! Servers on loopback that pass each connection on to another.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use rand::seq::IndexedRandom;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::web::Authority;

/// No name server knows it, so only a proxy reaches it.
pub const PROXIED_HOST: &str = "proxied.test";

/// Stops when it is dropped.
pub struct Relay {
    pub address: SocketAddr,
    is_up: watch::Sender<bool>,
    _serving: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn to(target: SocketAddr) -> Self {
        Self::start(
            move |mut client| async move { Ok(copy_bidirectional(&mut client, &mut connect(target).await?).await?) },
        )
        .await
    }

    /// A load balancer, which takes each connection to any of the targets as they then are.
    pub async fn among(targets: Arc<Mutex<Vec<SocketAddr>>>) -> Self {
        Self::start(move |mut client| {
            let target = *targets.lock().unwrap().choose(&mut rand::rng()).unwrap();
            async move { Ok(copy_bidirectional(&mut client, &mut connect(target).await?).await?) }
        })
        .await
    }

    /// Adds TLS to a server that has none.
    pub async fn with_tls(authority: &Authority, target: SocketAddr) -> Self {
        let acceptor = authority.acceptor.clone();
        Self::start(move |client| {
            let accepted = acceptor.accept(client);
            async move { Ok(copy_bidirectional(&mut accepted.await?, &mut connect(target).await?).await?) }
        })
        .await
    }

    /// A proxy that takes every host for loopback. It also returns the heads of the requests that it gets.
    pub async fn proxy() -> (Self, Arc<Mutex<Vec<String>>>) {
        let heads = Arc::<Mutex<Vec<String>>>::default();
        let noted = heads.clone();
        let tunnel = move |client| {
            let noted = noted.clone();
            async move {
                let (mut client, mut head) = (BufReader::new(client), String::new());
                while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
                let port = head.split([' ', ':']).nth(2).unwrap_or_default().parse()?;
                noted.lock().unwrap().push(head);
                let mut server = connect((Ipv4Addr::LOCALHOST, port).into()).await?;
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                Ok(copy_bidirectional(&mut client, &mut server).await?)
            }
        };
        (Self::start(tunnel).await, heads)
    }

    /// While it is down, every connection is closed.
    pub fn set_up(&self, is_up: bool) {
        self.is_up.send_replace(is_up);
    }

    async fn start<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<(u64, u64)>> + Send + 'static,
    {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (address, (is_up, state)) = (listener.local_addr().unwrap(), watch::channel(true));
        let serving = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                client.set_nodelay(true).unwrap();
                let (mut state, served) = (state.clone(), serve(client));
                connections.spawn(async move {
                    tokio::select! { biased; _ = state.wait_for(|is_up| !is_up) => {}, _ = served => {} }
                });
            }
        });
        Self { address, is_up, _serving: AbortOnDropHandle::new(serving) }
    }
}

async fn connect(target: SocketAddr) -> Result<TcpStream> {
    let server = TcpStream::connect(target).await?;
    server.set_nodelay(true)?;
    Ok(server)
}
