//! Where a streaming reply's messages go. Sending waits for the client, so a slow one costs a bounded amount of memory.

use std::sync::Arc;
use std::time::Duration;

use cairn_shared::limits::KIB;
use cairn_shared::{Failure, Reason};
use tokio::sync::mpsc;

use crate::support::quota::{Quota, Share};

/// How long a send waits for the client. It allows for a person reading through a pager, and meanwhile the reply keeps
/// its checkpoint pinned.
const SEND_TIMEOUT: Duration = Duration::from_secs(3600);
const SLOT_TIMEOUT: Duration = Duration::from_secs(300);
/// Buffered bytes are sent once there are this many, so a message has fewer than twice as many.
const PIECE_BYTES: usize = 512 * KIB;
/// Messages up to this size are not counted, since the cap on calls bounds their memory. A larger one counts against
/// its caller's `unread_bytes`.
pub const SMALL_MESSAGE_BYTES: usize = 16 * KIB;

/// A message that waits for its client, with its share of `unread_bytes`.
pub type Queued<M> = Result<(M, Option<Share>), Failure>;

pub struct ReplySender<M> {
    pub sender: mpsc::Sender<Queued<M>>,
    pub size_of: fn(&M) -> usize,
    /// Whose quotas the reply counts against.
    pub caller: String,
    pub unread_bytes: Arc<Quota>,
    pub downloads: Arc<Quota>,
    /// This reply's share of `downloads`, which it must have while it keeps megabytes in memory.
    pub slot: Option<Share>,
}

impl<M> ReplySender<M> {
    pub async fn take_slot(&mut self) -> Result<(), Failure> {
        self.slot = Some(self.downloads.take(&self.caller, SLOT_TIMEOUT).await?);
        Ok(())
    }

    /// Takes a download slot if one is free, and returns whether the reply now has one.
    pub fn try_take_slot(&mut self) -> bool {
        self.slot = self.slot.take().or_else(|| self.downloads.try_take(&self.caller, 1).ok());
        self.slot.is_some()
    }

    pub async fn send(&self, message: M) -> Result<(), Failure> {
        let size = Some((self.size_of)(&message)).filter(|size| *size > SMALL_MESSAGE_BYTES);
        let share = size.map(|size| self.unread_bytes.try_take(&self.caller, size)).transpose()?;
        let sending = self.sender.send_timeout(Ok((message, share)), SEND_TIMEOUT);
        let sent = match &self.slot {
            Some(slot) => slot.unless_stalled(sending).await?,
            None => sending.await,
        };
        sent.map_err(|_| Reason::ServerUnreachable.because("the client read nothing for an hour; call again"))
    }
}

/// Cuts a stream of bytes into messages.
pub struct ReplyWriter<M> {
    replies: ReplySender<M>,
    wrap: Box<dyn Fn(Vec<u8>) -> M + Send + Sync>,
    piece: Vec<u8>,
}

impl<M> ReplyWriter<M> {
    pub fn new(replies: ReplySender<M>, wrap: impl Fn(Vec<u8>) -> M + Send + Sync + 'static) -> Self {
        Self { replies, wrap: Box::new(wrap), piece: Vec::new() }
    }

    /// Buffers bytes, and sends each piece that fills. The remainder waits for [`Self::flush`].
    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        for part in bytes.chunks(PIECE_BYTES) {
            self.piece.extend_from_slice(part);
            if self.piece.len() >= PIECE_BYTES {
                self.flush().await?;
            }
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<(), Failure> {
        if self.piece.is_empty() {
            return Ok(());
        }
        self.replies.send((self.wrap)(std::mem::take(&mut self.piece))).await
    }

    /// Sends a whole message, after all the bytes that were written before it.
    pub async fn send(&mut self, message: M) -> Result<(), Failure> {
        self.flush().await?;
        self.replies.send(message).await
    }
}
