//! What a child prints.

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
/// Lets a filter such as `tee` finish after the child. It is waited for only while something holds the pipe.
const LAST_WORDS: Duration = Duration::from_millis(100);
const TAIL_BYTES: usize = KIB;

/// A child's pipe, which ends with the child even if a background process still holds it.
pub struct Output {
    /// `None` once every writer has closed it.
    pipe: Option<pipe::Receiver>,
    cutoff: Pin<Box<dyn Future<Output = ()> + Send + Sync>>,
    /// From the cutoff on: how much of what the pipe held then is unread.
    unread: Option<usize>,
    buffer: Vec<u8>,
}

impl Output {
    pub(super) fn new(pipe: OwnedFd, exit: Exited) -> io::Result<Self> {
        Ok(Self {
            pipe: Some(pipe::Receiver::from_owned_fd(pipe)?),
            cutoff: Box::pin(exit.then(|_| tokio::time::sleep(LAST_WORDS))),
            unread: None,
            buffer: Vec::with_capacity(READ_BYTES),
        })
    }

    /// The next bytes, or `None` at the end. Dropping the future loses nothing.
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
    /// A background process that prints must not die of a broken pipe.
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
