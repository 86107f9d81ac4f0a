//! How a coordinator reaches a supervisor in a Kubernetes pod: by TCP, directly or through the API server.
//!
//! No process carries the connection, so the agent has none to kill. It can connect to the port, as other pods may, but
//! only one claim is accepted, and only that claim's key completes the TLS handshake.

use std::ffi::OsString;
use std::fs::DirBuilder;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::handshake::{POD_PORT, POD_SUBFOLDER, claim_digest};
use futures::future::select_ok;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::service;
use crate::supervisor::Supervisor;
use crate::unauthenticated::Listener;

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// TCP would repeat a lost packet only after the timeout, so several connections are tried.
const PROBE_DELAYS_MILLIS: [u64; 4] = [0, 200, 400, 600];

/// Runs in the pod's init container. A volume's own root belongs to root, so git would distrust it, and a restore could
/// set neither its mode nor its time. The agent gets a folder within it instead.
pub fn make_folders(mut volumes: impl Iterator<Item = OsString>) -> io::Result<()> {
    volumes.try_for_each(|volume| {
        DirBuilder::new().recursive(true).mode(0o755).create(Path::new(&volume).join(POD_SUBFOLDER))
    })
}

/// Accepts connections forever. It returns only if it cannot listen on the port.
pub async fn serve(supervisor: Arc<Supervisor>, expected_claim: OsString) -> io::Result<()> {
    // Where there is IPv6, its socket takes both kinds.
    let mut listener = Listener::bind((Ipv6Addr::UNSPECIFIED, POD_PORT).into())
        .or_else(|_| Listener::bind((Ipv4Addr::UNSPECIFIED, POD_PORT).into()))?;
    loop {
        let (socket, mut slot) = listener.accept().await;
        // A replica's node may vanish without closing its connections.
        rustix::net::sockopt::set_socket_keepalive(&socket, true).ok();
        let (supervisor, expected) = (supervisor.clone(), expected_claim.clone());
        tokio::spawn(async move {
            let handshake = supervisor.authenticate(socket, |claim| expected == *claim_digest(claim));
            if let Some(Ok(connection)) = slot.unless_evicted(handshake).await {
                drop(slot);
                service::serve(supervisor, connection).await;
            }
        });
    }
}

pub(crate) async fn can_reach(address: SocketAddr) -> bool {
    let attempts = PROBE_DELAYS_MILLIS.map(|delay| {
        Box::pin(async move {
            sleep(Duration::from_millis(delay)).await;
            TcpStream::connect(address).await
        })
    });
    matches!(timeout(PROBE_TIMEOUT, select_ok(attempts)).await, Ok(Ok(_)))
}
