//! Reads a child's standard output and standard error.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::time::Duration;

use cairn_shared::limits::KIB;
use futures::FutureExt;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::Exited;

const READ_BYTES: usize = 64 * KIB;
/// How long to keep reading after the child exits, so that a filter such as `tee` can finish. There is no wait if every
/// writer has already closed the pipe.
const GRACE_PERIOD: Duration = Duration::from_millis(100);
const TAIL_BYTES: usize = KIB;

/// One of a child's output pipes. It ends shortly after the child exits, even if a background process keeps it open.
pub struct Output {
    /// `None` once every writer has closed it.
    pipe: Option<pipe::Receiver>,
    /// Resolves `GRACE_PERIOD` after the child has exited.
    cutoff: Pin<Box<dyn Future<Output = ()> + Send + Sync>>,
    /// `None` until the cutoff. Then, how many of the bytes that were in the pipe at the cutoff remain to be read.
    unread: Option<usize>,
    buffer: Vec<u8>,
}

impl Output {
    pub(super) fn new(pipe: OwnedFd, exit: Exited) -> io::Result<Self> {
        // Unchecked, because it may be a terminal, which reads like a pipe.
        rustix::io::ioctl_fionbio(&pipe, true)?;
        Ok(Self {
            pipe: Some(pipe::Receiver::from_owned_fd_unchecked(pipe)?),
            cutoff: Box::pin(exit.then(|_| tokio::time::sleep(GRACE_PERIOD))),
            unread: None,
            buffer: Vec::with_capacity(READ_BYTES),
        })
    }

    /// The next bytes, or `None` at the end. It is cancel safe.
    pub async fn read(&mut self) -> Option<&[u8]> {
        self.buffer.clear();
        while self.unread != Some(0) {
            let pipe = self.pipe.as_mut()?;
            tokio::select! {
                biased;
                () = &mut self.cutoff, if self.unread.is_none() => {
                    let held = rustix::io::ioctl_fionread(&*pipe).unwrap_or(0);
                    self.unread = Some(usize::try_from(held).unwrap_or(0));
                }
                read = pipe.read_buf(&mut self.buffer) => {
                    let Ok(count @ 1..) = read else {
                        self.pipe = None;
                        return None;
                    };
                    self.unread = self.unread.map(|unread| unread.saturating_sub(count));
                    return Some(&self.buffer);
                }
            }
        }
        None
    }

    /// Reads to the end, keeping only the last lines.
    pub async fn tail(mut self) -> Tail {
        let mut tail = Tail::default();
        while let Some(bytes) = self.read().await {
            tail.push(bytes);
        }
        tail
    }
}

impl Drop for Output {
    /// Keeps draining the pipe, so that a background process which still writes to it is not killed by SIGPIPE.
    fn drop(&mut self) {
        if let (Some(mut pipe), Ok(runtime)) = (self.pipe.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        }
    }
}

/// The end of some output, for an error message.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0).trim().to_owned()
    }

    /// `: text`, or nothing if there is no text.
    pub fn as_suffix(&self) -> String {
        Some(self.text()).filter(|text| !text.is_empty()).map(|text| format!(": {text}")).unwrap_or_default()
    }
}
