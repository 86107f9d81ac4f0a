//! How a coordinator reaches a supervisor under Docker. It runs `cairn-supervisor relay` in the container with `docker
//! exec`, and the relay copies bytes between its standard input and output and the supervisor's abstract Unix socket.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use cairn_shared::limits::KIB;

use crate::service;
use crate::supervisor::Supervisor;

const SOCKET: &str = "cairn-supervisor";
/// The uid that relays run as. The agent can neither start nor signal a process with it, so a peer that has it was
/// started through the Docker daemon.
const RELAY_UID: u32 = 1001;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(2);
const COPY_BYTES: usize = 256 * KIB;

/// Accepts connections from relays, and closes all others. It returns only if it cannot listen.
pub async fn serve(supervisor: Arc<Supervisor>) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(SOCKET)?)?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    loop {
        match listener.accept().await {
            Ok((pipe, _)) if pipe.peer_cred().is_ok_and(|peer| peer.uid() == RELAY_UID) => {
                tokio::spawn(serve_relay(supervisor.clone(), pipe));
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(RETRY_DELAY).await,
        }
    }
}

/// Serves one relay until its pipe closes. If the handshake fails, the pipe is just dropped.
async fn serve_relay(supervisor: Arc<Supervisor>, pipe: tokio::net::UnixStream) {
    if let Ok(connection) = supervisor.authenticate(pipe, true).await {
        service::serve(supervisor, connection).await;
    }
}

/// The relay process. It runs until either the coordinator or the supervisor closes its end.
pub fn relay() -> io::Result<()> {
    let socket = connect()?;
    // Use the raw descriptors, because Rust's `Stdout` buffers by line.
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    for pipe in [&stdin, &stdout] {
        // A larger pipe buffer means fewer wake-ups in a large transfer. If it is refused, the default size works too.
        rustix::pipe::fcntl_setpipe_size(pipe, COPY_BYTES).ok();
    }
    let inbound = socket.try_clone()?;
    thread::Builder::new().spawn(move || {
        copy(stdin, &inbound).ok();
        inbound.shutdown(Shutdown::Both).ok();
    })?;
    copy(&socket, stdout)
}

/// Connects with retries, because the relay may start before the supervisor is listening.
fn connect() -> io::Result<UnixStream> {
    let (address, began) = (SocketAddr::from_abstract_name(SOCKET)?, Instant::now());
    loop {
        match UnixStream::connect_addr(&address) {
            Err(_) if began.elapsed() < CONNECT_TIMEOUT => thread::sleep(RETRY_DELAY),
            connected => return connected,
        }
    }
}

/// Replaces `io::copy`, which would use `splice`. That holds the pipe's kernel lock while it waits on the socket, and
/// so blocks the process at the pipe's other end.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BYTES];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => to.write_all(&buffer[..count])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
