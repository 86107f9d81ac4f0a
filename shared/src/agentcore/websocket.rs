//! A WebSocket as a byte pipe, within AgentCore's limits of 32 KB a frame and 250 frames a second.
//!
//! AWS does not say whether the rate counts each direction or both. So each end counts the frames that it receives as
//! well as those that it sends, and together they stay below it. Nothing is sent to keep a quiet pipe alive, since
//! every frame postpones the microVM's idle timeout.

use std::io;
use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use futures::{FutureExt, Sink, SinkExt, Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::{Error, Message};

use crate::sync::lock;

const FRAME_BYTES: usize = 32_000;
/// The average gap between frames. 200 frames a second leaves room for a burst at each end and for frames in flight.
const FRAME_INTERVAL: Duration = Duration::from_millis(5);
const BURST_FRAMES: u32 = 10;
/// The longest that the rate limit delays a frame, so that a peer which sends constantly cannot starve this end.
const MAX_SEND_DELAY: Duration = Duration::from_millis(50);
/// If sending one frame takes this long, the peer is treated as gone.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

/// The socket settings for both ends. They limit how much memory the peer can make this end use.
pub fn config() -> WebSocketConfig {
    WebSocketConfig::default()
        .read_buffer_size(FRAME_BYTES)
        .write_buffer_size(0)
        .max_write_buffer_size(4 * FRAME_BYTES)
        .max_frame_size(Some(4 * FRAME_BYTES))
        .max_message_size(Some(4 * FRAME_BYTES))
}

/// Returns a byte pipe, and a future that copies between the pipe and the socket. The caller must poll that future,
/// which ends when the socket closes or the pipe is dropped.
pub fn pipe<S>(socket: WebSocketStream<S>) -> (DuplexStream, impl Future<Output = io::Result<()>> + Send)
where
    S: AsyncRead + AsyncWrite + Send + Unpin,
{
    let (pipe, far_end) = tokio::io::duplex(4 * FRAME_BYTES);
    let carry = async move {
        let (outgoing, incoming) = tokio::io::split(far_end);
        let (sink, stream) = socket.split();
        let limiter = RateLimiter::new();
        tokio::select! {
            sent = send(outgoing, sink, &limiter) => sent,
            received = receive(stream, incoming, &limiter) => received,
        }
    };
    (pipe, carry)
}

async fn send(
    mut outgoing: impl AsyncRead + Unpin,
    mut sink: impl Sink<Message, Error = Error> + Unpin,
    limiter: &RateLimiter,
) -> io::Result<()> {
    let mut frame = vec![0; FRAME_BYTES];
    let mut last_sent = Instant::now();
    loop {
        let mut length = outgoing.read(&mut frame).await?;
        if length == 0 {
            return timeout(SEND_TIMEOUT, sink.close()).await?.map_err(io::Error::other);
        }
        let send_at = limiter.next_send_time().min(last_sent + MAX_SEND_DELAY);
        if send_at > Instant::now() {
            sleep_until(send_at).await;
            length += outgoing.read(&mut frame[length..]).now_or_never().transpose()?.unwrap_or(0);
        }
        limiter.count_frame();
        last_sent = Instant::now();
        let message = Message::Binary(Bytes::copy_from_slice(&frame[..length]));
        timeout(SEND_TIMEOUT, sink.send(message)).await?.map_err(io::Error::other)?;
    }
}

async fn receive(
    mut stream: impl Stream<Item = Result<Message, Error>> + Unpin,
    mut incoming: impl AsyncWrite + Unpin,
    limiter: &RateLimiter,
) -> io::Result<()> {
    while let Some(message) = stream.next().await {
        limiter.count_frame();
        match message.map_err(io::Error::other)? {
            // A write fails if the pipe was dropped. Carry on, so that `send` can deliver its last bytes and close the
            // socket.
            Message::Binary(bytes) => _ = incoming.write_all(&bytes).await,
            Message::Text(_) => {
                return Err(io::Error::other("received a text frame, but the pipe uses only binary frames"));
            }
            Message::Close(Some(close)) if close.code != CloseCode::Normal => {
                return Err(io::Error::other(format!("closed with {} {:?}", close.code, close.reason.as_str())));
            }
            Message::Close(_) => break,
            Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => {}
        }
    }
    Ok(())
}

/// A leaky-bucket rate limiter. It holds the time by which all frames so far would have been sent, at one for each
/// `FRAME_INTERVAL`.
struct RateLimiter(Mutex<Instant>);

impl RateLimiter {
    fn new() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    fn count_frame(&self) {
        let now = Instant::now();
        let mut done = lock(&self.0);
        *done = (*done).clamp(now, now + Duration::from_secs(1)) + FRAME_INTERVAL;
    }

    fn next_send_time(&self) -> Instant {
        let done = *lock(&self.0);
        done.checked_sub(FRAME_INTERVAL * BURST_FRAMES).unwrap_or(done)
    }
}
