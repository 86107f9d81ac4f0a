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

/// The most bytes of request bodies that one run may hold, and so the largest request. Model APIs accept less.
pub const RUN_BYTES: usize = 64 * MIB;
const SHARED_POOL_BYTES: usize = 8 * RUN_BYTES;
/// What each run may hold outside the shared pool, so that its ordinary requests go through when others fill the pool.
const GUARANTEED_BYTES: usize = 8 * MIB;
const RESERVE_TIMEOUT: Duration = Duration::from_secs(300);
const BODY_TIMEOUT: Duration = Duration::from_secs(120);

/// The memory that all runs share.
pub struct Pool(Arc<Semaphore>);

/// One run's allowance. A body takes permits, one for each byte, from `own` and from either `guaranteed` or `shared`.
pub struct Budget {
    own: Arc<Semaphore>,
    guaranteed: Arc<Semaphore>,
    shared: Arc<Semaphore>,
}

/// A body that counts against the budget for as long as any clone of its bytes lives.
struct BudgetedBody {
    bytes: Vec<u8>,
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Pool {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(SHARED_POOL_BYTES)))
    }
}

impl Budget {
    pub fn new(pool: &Pool) -> Self {
        let [own, guaranteed] = [RUN_BYTES, GUARANTEED_BYTES].map(|bytes| Arc::new(Semaphore::new(bytes)));
        Self { own, guaranteed, shared: pool.0.clone() }
    }

    /// Reads a whole body of at most `limit` bytes. Its memory is reserved before any is read, so that half-read bodies
    /// cannot deadlock waiting for each other's.
    pub async fn read(&self, body: Incoming, limit: usize) -> Result<Bytes, Rejection> {
        let declared = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        let needed = declared.unwrap_or(limit);
        let permits = u32::try_from(needed).ok().filter(|_| needed <= limit).ok_or_else(|| too_large(limit))?;
        let reserved = tokio::time::timeout(RESERVE_TIMEOUT, async {
            let own = self.own.clone().acquire_many_owned(permits).await.ok()?;
            let memory = tokio::select! {
                biased;
                memory = self.guaranteed.clone().acquire_many_owned(permits), if needed <= GUARANTEED_BYTES => memory,
                memory = self.shared.clone().acquire_many_owned(permits) => memory,
            };
            Some([own, memory.ok()?])
        });
        let busy = || Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "too many large requests are under way");
        let reserved = reserved.await.ok().flatten().ok_or_else(busy)?;
        let slow = |_| Rejection::new(StatusCode::REQUEST_TIMEOUT, "the request's body came too slowly");
        let bytes = tokio::time::timeout(BODY_TIMEOUT, collect(body, declared, needed)).await.map_err(slow)??;
        let used = reserved.map(|mut permit| permit.split(bytes.len()));
        Ok(Bytes::from_owner(BudgetedBody { bytes, _permits: used }))
    }
}

impl AsRef<[u8]> for BudgetedBody {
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
