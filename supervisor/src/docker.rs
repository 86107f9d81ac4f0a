//! How a coordinator reaches a supervisor under Docker. The first pipe may be the container's own standard streams. For
//! any other it runs `cairn-supervisor relay` in the container with `docker exec`, and the relay copies bytes between its
//! standard input and output and the supervisor's abstract Unix socket.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::pipe;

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
                tokio::spawn(serve_pipe(supervisor.clone(), pipe));
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(relay::RETRY_DELAY).await,
        }
    }
}

/// Like `serve`, and takes standard input and output as a pipe too. The agent cannot open those, because the supervisor
/// is not dumpable.
pub async fn serve_attached(supervisor: Arc<Supervisor>) -> io::Result<()> {
    let (input, output) = (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    [&input, &output].into_iter().for_each(relay::enlarge);
    let pipe = tokio::io::join(pipe::Receiver::from_owned_fd(input)?, pipe::Sender::from_owned_fd(output)?);
    let first = supervisor.clone();
    tokio::spawn(async move {
        serve_pipe(first, pipe).await;
        // Docker ends the coordinator's stream only with the container, so bytes that are not TLS tell it of the end.
        rustix::io::write(io::stdout(), &[0; 64]).ok();
    });
    serve(supervisor).await
}

/// Serves one pipe until it closes. If the handshake fails, the pipe is just dropped.
async fn serve_pipe(supervisor: Arc<Supervisor>, pipe: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    if let Ok(connection) = supervisor.authenticate(pipe, |_| true).await {
        service::serve(supervisor, connection).await;
    }
}
