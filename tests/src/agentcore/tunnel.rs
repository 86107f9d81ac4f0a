//! Forwards a WebSocket to a microVM, and closes it when it breaks a limit.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{Sink, SinkExt, Stream, StreamExt};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::microvm::MicroVm;
use super::{Event, Platform};

const FRAME_BYTES: usize = 32_000;
/// In both directions together.
const FRAMES_PER_SECOND: f64 = 250.0;

pub fn config() -> WebSocketConfig {
    WebSocketConfig::default().max_frame_size(Some(FRAME_BYTES))
}

enum End {
    Closed,
    Cut,
    Expired,
    Broke(CloseCode, &'static str),
}

/// A bucket that holds one second's frames.
struct Meter {
    frames_left: f64,
    filled: Instant,
    bytes: usize,
}

impl Platform {
    pub(super) async fn tunnel(
        self: Arc<Self>,
        outer: OnUpgrade,
        inner: WebSocketStream<TcpStream>,
        microvm: Arc<MicroVm>,
    ) {
        let Ok(outer) = outer.await else { return };
        let outer = WebSocketStream::from_raw_socket(TokioIo::new(outer), Role::Server, Some(config())).await;
        let ((mut to_client, mut from_client), (mut to_microvm, mut from_microvm)) = (outer.split(), inner.split());
        let (opened, cut) = (Instant::now(), self.state().cut.clone());
        let meter = Mutex::new(Meter { frames_left: FRAMES_PER_SECOND, filled: opened, bytes: 0 });
        let expiry = async {
            while opened.elapsed() < self.limits().tunnel_lifetime {
                sleep(Duration::from_millis(100)).await;
            }
        };
        self.record(Event::TunnelOpened);
        let end = tokio::select! {
            end = self.forward(&mut from_client, &mut to_microvm, &meter, &microvm) => end,
            end = self.forward(&mut from_microvm, &mut to_client, &meter, &microvm) => end,
            () = microvm.ended.cancelled() => End::Closed,
            () = cut.cancelled() => End::Cut,
            () = expiry => End::Expired,
        };
        let (event, code) = match end {
            End::Closed => (Event::TunnelClosed, Some(CloseCode::Normal)),
            End::Cut => (Event::TunnelCut, None),
            End::Expired => (Event::TunnelCut, Some(CloseCode::Policy)),
            End::Broke(code, fault) => (Event::Violation(fault.to_owned()), Some(code)),
        };
        self.record(event);
        if let Some(code) = code {
            let farewell = async {
                to_client.send(Message::Close(Some(CloseFrame { code, reason: "".into() }))).await.ok();
                // Closing with bytes unread would reset the connection, and the client might miss the code.
                while let Some(Ok(_)) = from_client.next().await {}
            };
            timeout(Duration::from_secs(1), farewell).await.ok();
        }
    }

    async fn forward(
        &self,
        from: &mut (impl Stream<Item = Result<Message, Error>> + Unpin),
        to: &mut (impl Sink<Message> + Unpin),
        meter: &Mutex<Meter>,
        microvm: &MicroVm,
    ) -> End {
        loop {
            let message = match from.next().await {
                Some(Err(Error::Capacity(_))) => return End::Broke(CloseCode::Size, "a frame is too large"),
                None | Some(Err(_) | Ok(Message::Close(_))) => return End::Closed,
                Some(Ok(message)) => message,
            };
            microvm.touch();
            match meter.lock().unwrap().count(&message) {
                None => return End::Broke(CloseCode::Policy, "frames come too fast"),
                Some(bytes) if bytes > self.limits().tunnel_bytes => return End::Cut,
                Some(_) => {}
            }
            if to.send(message).await.is_err() {
                return End::Closed;
            }
        }
    }
}

impl Meter {
    /// The bytes carried so far, or `None` if this frame is one too many.
    fn count(&mut self, message: &Message) -> Option<usize> {
        let earned = std::mem::replace(&mut self.filled, Instant::now()).elapsed().as_secs_f64() * FRAMES_PER_SECOND;
        self.frames_left = (self.frames_left + earned).min(FRAMES_PER_SECOND) - 1.0;
        self.bytes += message.len();
        (self.frames_left >= 0.0).then_some(self.bytes)
    }
}
