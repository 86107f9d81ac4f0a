//! How a coordinator reaches a supervisor under Docker. It runs `cairn-supervisor relay` in the container with `docker
//! exec`, and the relay copies bytes between its standard input and output and the supervisor's abstract Unix socket.

use std::io;
use std::sync::Arc;

use crate::supervisor::Supervisor;
use crate::{relay, service};

pub const SOCKET: &str = "cairn-supervisor";
/// The uid that relays run as. The agent can neither start nor signal a process with it, so a peer that has it was
/// started through the Docker daemon.
const RELAY_UID: u32 = 1001;

/// Accepts connections from relays, and closes all others. It returns only if it cannot listen.
pub async fn serve(supervisor: Arc<Supervisor>) -> io::Result<()> {
    let listener = relay::listen(SOCKET)?;
    loop {
        match listener.accept().await {
            Ok((pipe, _)) if pipe.peer_cred().is_ok_and(|peer| peer.uid() == RELAY_UID) => {
                tokio::spawn(serve_relay(supervisor.clone(), pipe));
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(relay::RETRY_DELAY).await,
        }
    }
}

/// Serves one relay until its pipe closes. If the handshake fails, the pipe is just dropped.
async fn serve_relay(supervisor: Arc<Supervisor>, pipe: tokio::net::UnixStream) {
    if let Ok(connection) = supervisor.authenticate(pipe, true).await {
        service::serve(supervisor, connection).await;
    }
}
