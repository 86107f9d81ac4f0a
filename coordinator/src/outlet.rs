//! Where a streaming reply's messages go. Sending waits for the client, so a slow one costs no memory.

use std::time::Duration;

use cairn_shared::limits::KIB;
use cairn_shared::{Failure, Reason};
use tokio::sync::mpsc;

/// Long enough for a person with a pager. Until then the reply keeps its data from the collector.
const PATIENCE: Duration = Duration::from_secs(3600);
/// A piece is less than twice this.
const PIECE_BYTES: usize = 512 * KIB;

pub struct Outlet<M>(pub mpsc::Sender<Result<M, Failure>>);

impl<M> Outlet<M> {
    pub async fn send(&self, message: M) -> Result<(), Failure> {
        let sent = self.0.send_timeout(Ok(message), PATIENCE).await;
        sent.map_err(|_| Reason::ServerUnreachable.because("the client read nothing for an hour; call again"))
    }
}

/// Cuts a stream of bytes into messages.
pub struct Pieces<M> {
    outlet: Outlet<M>,
    wrap: Box<dyn Fn(Vec<u8>) -> M + Send + Sync>,
    piece: Vec<u8>,
}

impl<M> Pieces<M> {
    pub fn new(outlet: Outlet<M>, wrap: impl Fn(Vec<u8>) -> M + Send + Sync + 'static) -> Self {
        Self { outlet, wrap: Box::new(wrap), piece: Vec::new() }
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
        self.outlet.send((self.wrap)(std::mem::take(&mut self.piece))).await
    }

    /// It follows all that was written.
    pub async fn send(&mut self, message: M) -> Result<(), Failure> {
        self.flush().await?;
        self.outlet.send(message).await
    }
}
