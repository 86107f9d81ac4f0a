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
/// 200 frames a second, which leaves room for a burst at each end and for frames in flight.
const FRAME_INTERVAL: Duration = Duration::from_millis(5);
const BURST_FRAMES: u32 = 10;
/// An end may always send this often, however much the other one sends.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// A peer that takes no frame for this long is gone.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

/// For both ends' sockets. It bounds what a peer can make them hold.
pub fn config() -> WebSocketConfig {
    WebSocketConfig::default()
        .read_buffer_size(FRAME_BYTES)
        .write_buffer_size(0)
        .max_write_buffer_size(4 * FRAME_BYTES)
        .max_frame_size(Some(4 * FRAME_BYTES))
        .max_message_size(Some(4 * FRAME_BYTES))
}

/// The pipe, and the future that carries its bytes. That ends when the socket closes or the pipe is dropped.
pub fn pipe<S>(socket: WebSocketStream<S>) -> (DuplexStream, impl Future<Output = io::Result<()>> + Send)
where
    S: AsyncRead + AsyncWrite + Send + Unpin,
{
    let (pipe, far_end) = tokio::io::duplex(4 * FRAME_BYTES);
    let carry = async move {
        let (outgoing, incoming) = tokio::io::split(far_end);
        let (sink, stream) = socket.split();
        let pace = Pace::new();
        tokio::select! {
            sent = send(outgoing, sink, &pace) => sent,
            received = receive(stream, incoming, &pace) => received,
        }
    };
    (pipe, carry)
}

async fn send(
    mut outgoing: impl AsyncRead + Unpin,
    mut sink: impl Sink<Message, Error = Error> + Unpin,
    pace: &Pace,
) -> io::Result<()> {
    let mut frame = vec![0; FRAME_BYTES];
    let mut last_sent = Instant::now();
    loop {
        let mut length = outgoing.read(&mut frame).await?;
        if length == 0 {
            return timeout(SEND_TIMEOUT, sink.close()).await?.map_err(io::Error::other);
        }
        let turn = pace.next_turn().min(last_sent + LONGEST_WAIT);
        if turn > Instant::now() {
            sleep_until(turn).await;
            length += outgoing.read(&mut frame[length..]).now_or_never().transpose()?.unwrap_or(0);
        }
        pace.count_frame();
        last_sent = Instant::now();
        let message = Message::Binary(Bytes::copy_from_slice(&frame[..length]));
        timeout(SEND_TIMEOUT, sink.send(message)).await?.map_err(io::Error::other)?;
    }
}

async fn receive(
    mut stream: impl Stream<Item = Result<Message, Error>> + Unpin,
    mut incoming: impl AsyncWrite + Unpin,
    pace: &Pace,
) -> io::Result<()> {
    while let Some(message) = stream.next().await {
        pace.count_frame();
        match message.map_err(io::Error::other)? {
            // If the pipe has been dropped, `send` still has its last bytes to deliver, and then ends both.
            Message::Binary(bytes) => _ = incoming.write_all(&bytes).await,
            Message::Text(_) => return Err(io::Error::other("a text frame came where bytes belong")),
            Message::Close(Some(close)) if close.code != CloseCode::Normal => {
                return Err(io::Error::other(format!("closed with {} {:?}", close.code, close.reason.as_str())));
            }
            Message::Close(_) => break,
            Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => {}
        }
    }
    Ok(())
}

/// When the frames counted so far would have been done, at one per interval.
struct Pace(Mutex<Instant>);

impl Pace {
    fn new() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    fn count_frame(&self) {
        let now = Instant::now();
        let mut done = lock(&self.0);
        *done = (*done).clamp(now, now + Duration::from_secs(1)) + FRAME_INTERVAL;
    }

    fn next_turn(&self) -> Instant {
        let done = *lock(&self.0);
        done.checked_sub(FRAME_INTERVAL * BURST_FRAMES).unwrap_or(done)
    }
}
