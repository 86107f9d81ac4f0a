//! How a coordinator reaches a supervisor under Docker: it executes the relay, which joins its own standard input and
//! output to the supervisor's abstract socket.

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

use crate::Supervisor;

const SOCKET: &str = "cairn-supervisor";
/// Only the Docker daemon can start a process with this uid, and the agent cannot signal one.
const RELAY_UID: u32 = 1001;
const STARTUP_PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(2);
const COPY_BYTES: usize = 256 * KIB;

/// Serves relays, and hangs up on anybody else. It returns only if it cannot listen.
pub async fn serve(supervisor: Arc<Supervisor>) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(SOCKET)?)?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    loop {
        match listener.accept().await {
            Ok((pipe, _)) if pipe.peer_cred().is_ok_and(|peer| peer.uid() == RELAY_UID) => {
                tokio::spawn(supervisor.clone().serve_pipe(pipe, true));
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

/// Runs until either side hangs up.
pub fn relay() -> io::Result<()> {
    let socket = connect()?;
    // Rust's own handles would buffer by line.
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    for pipe in [&stdin, &stdout] {
        // Wider pipes mean fewer wake-ups in a large transfer. The usual ones work too.
        rustix::pipe::fcntl_setpipe_size(pipe, COPY_BYTES).ok();
    }
    let inbound = socket.try_clone()?;
    thread::Builder::new().spawn(move || {
        copy(stdin, &inbound).ok();
        inbound.shutdown(Shutdown::Both).ok();
    })?;
    copy(&socket, stdout)
}

/// The relay may start before the supervisor listens.
fn connect() -> io::Result<UnixStream> {
    let (address, began) = (SocketAddr::from_abstract_name(SOCKET)?, Instant::now());
    loop {
        match UnixStream::connect_addr(&address) {
            Err(_) if began.elapsed() < STARTUP_PATIENCE => thread::sleep(RETRY_PAUSE),
            connected => return connected,
        }
    }
}

/// Not `io::copy`, whose `splice` would hold the pipe's lock while it waits on the socket.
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
