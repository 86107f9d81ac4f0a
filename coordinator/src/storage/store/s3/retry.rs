//! Which of S3's failures are transient, and how long they are retried.

use std::error::Error;
use std::time::Duration;

use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use cairn_shared::failure::chain;
use tokio::time::{Instant, sleep, timeout};

use crate::storage::store::StoreError;
use crate::support::aws;
use crate::support::aws::remedy_for_unsent;

/// A transfer that is slower than this times out. Each timeout lowers the speed that the next attempt needs.
const SLOWEST_BYTES_PER_MILLISECOND: u64 = 256;

/// Why one attempt failed.
#[derive(Debug)]
pub enum AttemptError {
    Transient(String),
    TimedOut(Duration),
    /// The server found that a body and its checksum differ.
    Garbled,
    /// The same request would be refused again.
    Refused {
        cause: String,
        remedy: &'static str,
    },
    Full(String),
    Missing,
    Truncated,
    Oversized,
}

impl<E: Error + ProvideErrorMetadata + 'static> From<SdkError<E>> for AttemptError {
    fn from(error: SdkError<E>) -> Self {
        let status = error.raw_response().map(|response| response.status());
        let Some(status) = status.filter(|status| !status.is_success()).map(|status| status.as_u16()) else {
            let is_unsendable = matches!(error, SdkError::ConstructionFailure(_));
            return match remedy_for_unsent(&error).or(is_unsendable.then_some("check the [store] settings")) {
                Some(remedy) => Self::Refused { cause: chain(&error), remedy },
                None => Self::Transient(chain(&error)),
            };
        };
        let code = error.code().unwrap_or_default();
        let cause = format!("the server answered {status} {code} {}", error.message().unwrap_or_default());
        let cause = cause.trim_end_matches([' ', '.']).to_owned();
        let remedy = match (status, code) {
            (_, "NoSuchKey") => return Self::Missing,
            (_, "BadDigest" | "XAmzContentChecksumMismatch") => return Self::Garbled,
            (416, _) => return Self::Truncated,
            (507, _) | (_, "QuotaExceeded" | "XMinioAdminBucketQuotaExceeded") => return Self::Full(cause),
            (408 | 409 | 429 | 500 | 502.., _) | (_, "RequestTimeout" | "IncompleteBody") => {
                return Self::Transient(cause);
            }
            (_, "NoSuchBucket") => "create the bucket, or correct store.url",
            (_, "RequestTimeTooSkewed") => "set this host's clock",
            (301 | 307, _) | (_, "AuthorizationHeaderMalformed") => "set store.region to the bucket's region",
            (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => {
                "check the coordinator's AWS credentials, and that they may get, put, delete and list there"
            }
            _ => "check store.url, store.endpoint and store.path_style",
        };
        Self::Refused { cause, remedy }
    }
}

/// How long an attempt waits for the server.
#[derive(Clone, Copy)]
pub struct Timeouts {
    for_reply: Duration,
    /// Multiplies the time limit. It rises with each timeout, so that a connection that is merely slow succeeds in the
    /// end.
    factor: u32,
}

impl Timeouts {
    /// Waits for a step that moves about `bytes`.
    pub async fn wait<T>(self, bytes: u64, step: impl Future<Output = T>) -> Result<T, AttemptError> {
        let limit = (self.for_reply + Duration::from_millis(bytes / SLOWEST_BYTES_PER_MILLISECOND)) * self.factor;
        timeout(limit, step).await.map_err(|_| AttemptError::TimedOut(limit))
    }
}

pub struct Retry {
    /// Names the store in messages.
    pub description: String,
    pub retry_for: Duration,
}

impl Retry {
    /// Repeats `attempt` until it succeeds, fails for good, or has been failing for `retry_for`.
    pub async fn run<T, F>(&self, verb: &str, key: &str, attempt: impl Fn(Timeouts) -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, AttemptError>>,
    {
        let explain =
            |cause: &str, remedy: &str| format!("cannot {verb} {key} in {}: {cause}; {remedy}", self.description);
        let for_reply = (self.retry_for / 4).clamp(Duration::from_secs(2), Duration::from_secs(15));
        let mut timeouts = Timeouts { for_reply, factor: 1 };
        let mut backoff = aws::backoff();
        let mut failing_since = None;
        loop {
            let cause = match attempt(timeouts).await {
                Ok(value) => return Ok(value),
                Err(AttemptError::Transient(cause)) => cause,
                Err(AttemptError::Garbled) => "the bytes were changed on their way to the server".to_owned(),
                Err(AttemptError::TimedOut(limit)) => {
                    timeouts.factor += 1;
                    format!("no answer within {limit:.1?}")
                }
                Err(AttemptError::Refused { cause, remedy }) => {
                    return Err(StoreError::Unavailable(explain(&cause, remedy)));
                }
                Err(AttemptError::Full(cause)) => {
                    let remedy = "give the bucket more room, or remove sessions and collect the garbage";
                    return Err(StoreError::Full(explain(&cause, remedy)));
                }
                Err(AttemptError::Missing) => return Err(StoreError::Missing(key.to_owned())),
                Err(AttemptError::Truncated) => return Err(StoreError::Truncated(key.to_owned())),
                Err(AttemptError::Oversized) => return Err(StoreError::oversized(key)),
            };
            let retry_for = humantime::format_duration(self.retry_for);
            let since = *failing_since.get_or_insert_with(|| {
                let store = &self.description;
                tracing::warn!(key, %cause, "cannot {verb} in {store}; trying again for up to {retry_for}");
                Instant::now()
            });
            let left = self.retry_for.saturating_sub(since.elapsed());
            if left.is_zero() {
                let remedy = format!("gave up after {retry_for}; check the server, or raise store.retry_for");
                return Err(StoreError::Unavailable(explain(&cause, &remedy)));
            }
            sleep(backoff.next_pause().min(left)).await;
        }
    }
}
