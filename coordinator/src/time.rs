//! Times as the database keeps them, and waits between retries.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use prost_types::Timestamp;

/// Milliseconds since 1970.
pub type Millis = i64;

pub fn millis(duration: Duration) -> Millis {
    Millis::try_from(duration.as_millis()).unwrap_or(Millis::MAX)
}

/// Zero for a negative span.
pub fn duration(span: Millis) -> Duration {
    Duration::from_millis(u64::try_from(span).unwrap_or(0))
}

pub fn timestamp(time: Millis) -> Timestamp {
    (UNIX_EPOCH + duration(time)).into()
}

/// By this replica's clock, so only for showing to people.
pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// The wait after `failures` failures in a row: from 50 ms, doubling up to 2 s, with jitter.
pub fn backoff(failures: u32) -> Duration {
    let wait = Duration::from_millis(25 << failures.min(7)).min(Duration::from_secs(2));
    wait.mul_f64(rand::random_range(0.75..1.25))
}
