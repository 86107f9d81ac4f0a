//! Cuts a stream of bytes into the messages of a reply. It makes its writer wait for a slow client.

use std::time::Duration;

use cairn_shared::limits::KIB;
use cairn_shared::{Failure, Reason};
use tokio::sync::mpsc;

/// A piece is less than twice this.
const PIECE_BYTES: usize = 512 * KIB;
/// Long enough for a person with a pager. Until then the reply keeps its data from the collector.
const PATIENCE: Duration = Duration::from_secs(3600);

pub struct Pieces<M> {
    sender: mpsc::Sender<Result<M, Failure>>,
    wrap: Box<dyn Fn(Vec<u8>) -> M + Send + Sync>,
    piece: Vec<u8>,
}

impl<M> Pieces<M> {
    pub fn new(sender: mpsc::Sender<Result<M, Failure>>, wrap: impl Fn(Vec<u8>) -> M + Send + Sync + 'static) -> Self {
        Self { sender, wrap: Box::new(wrap), piece: Vec::new() }
    }

    /// The last bytes wait for [`Self::flush`].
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
        let message = (self.wrap)(std::mem::take(&mut self.piece));
        self.deliver(message).await
    }

    /// It follows all that was written.
    pub async fn send(&mut self, message: M) -> Result<(), Failure> {
        self.flush().await?;
        self.deliver(message).await
    }

    async fn deliver(&mut self, message: M) -> Result<(), Failure> {
        let stalled = |_| Reason::InvalidArgument.because("the client read nothing for an hour; ask again");
        self.sender.send_timeout(Ok(message), PATIENCE).await.map_err(stalled)
    }
}
