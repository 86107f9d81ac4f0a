//! HTTP/1.1 cannot skip a request's body, so a connection closes after a reply that left one unread, such as a refusal.
//! The reply must say so, or a client or proxy sends its next call on that connection and loses it.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, Version};
use hyper::body::{Body, Frame, Incoming};

/// A request's body, which notes when it has been read to its end.
pub struct WatchedBody {
    inner: Incoming,
    is_read: Arc<AtomicBool>,
}

/// Gives the response of `answer`, marked as its connection's last if the request has not been read by then.
pub async fn announce_close<B, F: Future<Output = Response<B>>>(
    request: Request<Incoming>,
    answer: impl FnOnce(Request<WatchedBody>) -> F,
) -> Response<B> {
    let (version, is_read) = (request.version(), Arc::new(AtomicBool::new(request.body().is_end_stream())));
    let mut response = answer(request.map(|inner| WatchedBody { inner, is_read: is_read.clone() })).await;
    if version < Version::HTTP_2 && !is_read.load(Ordering::Relaxed) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.inner).poll_frame(context));
        self.is_read.store(frame.is_none() || self.inner.is_end_stream(), Ordering::Relaxed);
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }
}
