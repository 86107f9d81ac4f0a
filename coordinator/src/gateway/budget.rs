//! Bounds the memory of request bodies, which are held whole so that they can be sent again.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cairn_shared::limits::MIB;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::message::Rejection;
use crate::support::units::Size;

/// For one run, and so also for one request. The model APIs take less than this.
pub const RUN_BYTES: usize = 64 * MIB;
const COORDINATOR_BYTES: usize = 8 * RUN_BYTES;
/// What each run may hold without the shared pool, so that others which fill the pool cannot stop its usual requests.
const GUARANTEED_BYTES: usize = 8 * MIB;
const WAIT_FOR_ROOM: Duration = Duration::from_secs(300);
const WAIT_FOR_BODY: Duration = Duration::from_secs(120);

/// The memory that all runs share.
pub struct Pool(Arc<Semaphore>);

/// One run's share of it.
pub struct Budget {
    own: Arc<Semaphore>,
    guaranteed: Arc<Semaphore>,
    shared: Arc<Semaphore>,
}

/// Counts against the budget for as long as any clone of its bytes lives.
struct Held {
    bytes: Vec<u8>,
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Pool {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(COORDINATOR_BYTES)))
    }
}

impl Budget {
    pub fn new(pool: &Pool) -> Self {
        let [own, guaranteed] = [RUN_BYTES, GUARANTEED_BYTES].map(|bytes| Arc::new(Semaphore::new(bytes)));
        Self { own, guaranteed, shared: pool.0.clone() }
    }

    /// Room for all of the body is taken first, so that half-read bodies never wait for each other.
    pub async fn read(&self, body: Incoming, limit: usize) -> Result<Bytes, Rejection> {
        let declared = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        let room = declared.unwrap_or(limit);
        let permits = u32::try_from(room).ok().filter(|_| room <= limit).ok_or_else(|| too_large(limit))?;
        let reserved = tokio::time::timeout(WAIT_FOR_ROOM, async {
            let own = self.own.clone().acquire_many_owned(permits).await.ok()?;
            let memory = tokio::select! {
                biased;
                memory = self.guaranteed.clone().acquire_many_owned(permits), if room <= GUARANTEED_BYTES => memory,
                memory = self.shared.clone().acquire_many_owned(permits) => memory,
            };
            Some([own, memory.ok()?])
        });
        let busy = || Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "too many large requests are under way");
        let reserved = reserved.await.ok().flatten().ok_or_else(busy)?;
        let slow = |_| Rejection::new(StatusCode::REQUEST_TIMEOUT, "the request's body came too slowly");
        let bytes = tokio::time::timeout(WAIT_FOR_BODY, collect(body, declared, room)).await.map_err(slow)??;
        let used = reserved.map(|mut permit| permit.split(bytes.len()));
        Ok(Bytes::from_owner(Held { bytes, _permits: used }))
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

async fn collect(mut body: Incoming, declared: Option<usize>, limit: usize) -> Result<Vec<u8>, Rejection> {
    let mut bytes = Vec::with_capacity(declared.unwrap_or_default());
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| Rejection::new(StatusCode::BAD_REQUEST, "the request's body is broken"))?;
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > limit {
            return Err(too_large(limit));
        }
        bytes.extend_from_slice(&data);
    }
    bytes.shrink_to_fit();
    Ok(bytes)
}

fn too_large(limit: usize) -> Rejection {
    Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, format!("this request can be at most {}", Size(limit as u64)))
}
