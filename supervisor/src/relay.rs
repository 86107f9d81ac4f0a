//! The relay: a process that copies bytes between its standard input and output and one of the supervisor's abstract
//! Unix sockets.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use cairn_shared::limits::KIB;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(2);
const COPY_BYTES: usize = 256 * KIB;

/// The supervisor's end of the socket with this name.
pub(crate) fn listen(name: &str) -> io::Result<tokio::net::UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    tokio::net::UnixListener::from_std(listener)
}

/// Relays to the socket with this name, until either side closes its end.
pub fn run(name: &str) -> io::Result<()> {
    let socket = connect(name)?;
    // Use the raw descriptors, because Rust's `Stdout` buffers by line.
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    [&stdin, &stdout].into_iter().for_each(enlarge);
    let inbound = socket.try_clone()?;
    thread::Builder::new().spawn(move || {
        copy(stdin, &inbound).ok();
        inbound.shutdown(Shutdown::Both).ok();
    })?;
    copy(&socket, stdout)
}

/// A larger pipe buffer means fewer wake-ups in a large transfer. If it is refused, the default size works too.
pub(crate) fn enlarge(pipe: impl AsFd) {
    rustix::pipe::fcntl_setpipe_size(pipe, COPY_BYTES).ok();
}

/// Connects with retries, because the relay may start before the supervisor is listening.
fn connect(name: &str) -> io::Result<UnixStream> {
    let (address, began) = (SocketAddr::from_abstract_name(name)?, Instant::now());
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
