//! Wraps the request and response bodies of every RPC, to enforce deadlines and the caller's memory quotas.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use hyper::body::{Body, Frame};
use tokio::time::{Instant, Sleep, sleep};
use tonic::Status;

use super::MAX_REQUEST_BYTES;
use super::connections::CallGuard;
use super::keep_alive::WatchedBody;
use super::quotas::Quotas;
use crate::support::quota::Share;
use crate::support::reply::SMALL_MESSAGE_BYTES;

const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(10);
const NEXT_MESSAGE_TIMEOUT: Duration = Duration::from_secs(300);
/// The same for a call that may fall silent. In effect there is no limit.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// The slowest upload allowed: a message's deadline is extended by the time that its length takes at this rate.
const SLOWEST_BYTES_PER_SECOND: u32 = 16 << 10;
/// gRPC puts a flag and a 32-bit length before each message.
pub const PREFIX_BYTES: usize = 5;

/// The quota that one call uses. It is released once both bodies and the handler have ended.
pub struct Call {
    /// Whose quotas the call counts against: the token's owner, or the empty name for a call that needs no token.
    pub caller: String,
    pub quotas: Arc<Quotas>,
    /// Counts the call against its connection, and against its owner's quota of calls if it has an owner.
    pub _slots: (CallGuard, Option<Share>),
    /// Quota for the largest request message so far, since the decoder keeps the buffer that it grew for it.
    pub request_bytes: Mutex<Option<Share>>,
}

pub struct RequestBody {
    inner: WatchedBody,
    call: Arc<Call>,
    /// Set if the whole body is one message, with no prefix: how much of it has arrived.
    unframed: Option<usize>,
    /// What has arrived of the next message's prefix.
    prefix: Vec<u8>,
    /// How many bytes of the current message have yet to arrive.
    missing: usize,
    /// How much longer the client may keep the server waiting. Time in which the server is not reading is free.
    time_left: Duration,
    /// What `time_left` becomes after each message.
    time_between_messages: Duration,
    /// Set while the server is waiting.
    timer: Option<Pin<Box<Sleep>>>,
}

pub struct ResponseBody {
    /// `None` once the call has been ended for being over its quota.
    inner: Option<tonic::body::Body>,
    call: Arc<Call>,
}

/// Response bytes that count against the caller's quota until the connection has sent them.
struct Unread {
    bytes: Bytes,
    _share: Share,
}

impl Call {
    /// Charges a request's message to the caller's quota, unless the call has already had a larger one.
    pub fn charge_request(&self, bytes: usize) -> Result<(), Failure> {
        let mut share = lock(&self.request_bytes);
        // A message over `MAX_REQUEST_BYTES` needs no share, since it is refused before it is buffered.
        if bytes > share.as_ref().map_or(SMALL_MESSAGE_BYTES, Share::amount) && bytes <= MAX_REQUEST_BYTES {
            // Release the old share first, so that the two are never counted together.
            *share = None;
            *share = Some(self.quotas.request_bytes.try_take(&self.caller, bytes)?);
        }
        Ok(())
    }

    /// Charges a large piece of a reply to the caller's quota of unread bytes, until it is dropped.
    pub fn charge_reply(&self, bytes: Bytes) -> Result<Bytes, Failure> {
        if bytes.len() <= SMALL_MESSAGE_BYTES {
            return Ok(bytes);
        }
        let share = self.quotas.unread_bytes.try_take(&self.caller, bytes.len())?;
        Ok(Bytes::from_owner(Unread { bytes, _share: share }))
    }
}

impl RequestBody {
    pub fn new(inner: WatchedBody, call: Arc<Call>, may_fall_silent: bool) -> Self {
        let time_between_messages = if may_fall_silent { SILENCE_TIMEOUT } else { NEXT_MESSAGE_TIMEOUT };
        Self {
            inner,
            call,
            unframed: None,
            prefix: Vec::new(),
            missing: 0,
            time_left: FIRST_MESSAGE_TIMEOUT,
            time_between_messages,
            timer: None,
        }
    }

    /// For a body that is one message, whose length need not be announced.
    pub fn unframed(self) -> Self {
        Self { unframed: Some(0), ..self }
    }

    /// Follows gRPC's framing through `data`, to give each message its deadline and charge it to the quota.
    fn track_messages(&mut self, mut data: &[u8]) -> Result<(), Failure> {
        if let Some(received) = &mut self.unframed {
            *received += data.len();
            self.time_left += Duration::from_secs_f64(data.len() as f64 / f64::from(SLOWEST_BYTES_PER_SECOND));
            return self.call.charge_request(received.next_power_of_two());
        }
        while let Some(first) = data.first() {
            let step = self.missing.clamp(1, data.len());
            if self.missing > 0 {
                self.missing -= step;
            } else {
                self.prefix.push(*first);
            }
            if let Ok([_, length @ ..]) = <[u8; PREFIX_BYTES]>::try_from(&*self.prefix) {
                self.prefix.clear();
                self.begin_message(u32::from_be_bytes(length))?;
            }
            if self.missing == 0 && self.prefix.is_empty() {
                self.time_left = self.time_between_messages;
            }
            data = &data[step..];
        }
        Ok(())
    }

    fn begin_message(&mut self, length: u32) -> Result<(), Failure> {
        self.missing = length as usize;
        self.time_left += Duration::from_secs((length / SLOWEST_BYTES_PER_SECOND).into());
        self.call.charge_request(self.missing)
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let this = &mut *self;
        let Poll::Ready(frame) = Pin::new(&mut this.inner).poll_frame(context) else {
            ready!(this.timer.get_or_insert_with(|| Box::pin(sleep(this.time_left))).as_mut().poll(context));
            let advice = "send the first message within 10 seconds, and each further one within 5 minutes";
            let failure = Reason::CallTooSlow.because(format!("the request did not arrive in time; {advice}"));
            return Poll::Ready(Some(Err(failure.into())));
        };
        if let Some(timer) = this.timer.take() {
            this.time_left = timer.deadline().saturating_duration_since(Instant::now());
        }
        Poll::Ready(frame.map(|frame| {
            let frame = frame.map_err(|error| Status::from_error(error.into()))?;
            this.track_messages(frame.data_ref().map_or(&[], |data| data))?;
            Ok(frame)
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }
}

impl ResponseBody {
    pub fn new(inner: tonic::body::Body, call: Arc<Call>) -> Self {
        Self { inner: Some(inner), call }
    }

    /// Over the caller's quota, this ends the call with an error.
    fn charge(&mut self, bytes: Bytes) -> Result<Frame<Bytes>, Status> {
        match self.call.charge_reply(bytes) {
            Ok(bytes) => Ok(Frame::data(bytes)),
            Err(failure) => {
                self.inner = None;
                let mut trailers = http::HeaderMap::new();
                Status::from(failure).add_header(&mut trailers).map(|()| Frame::trailers(trailers))
            }
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(inner) = &mut self.inner else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(inner).poll_frame(context));
        Poll::Ready(frame.map(|frame| frame?.into_data().map_or_else(Ok, |bytes| self.charge(bytes))))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().is_none_or(Body::is_end_stream)
    }
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
