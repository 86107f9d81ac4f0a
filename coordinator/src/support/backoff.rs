//! The pauses between retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Pauses that double up to a ceiling. Each is between half of its nominal length and all of it, at random, so that
/// callers which failed together do not retry together.
pub struct Backoff {
    pauses: ExponentialBackoff,
    longest: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        // The library's jitter can double a pause, so give it half of each length.
        let pauses = ExponentialBuilder::new().with_min_delay(first / 2).with_max_delay(longest / 2).with_jitter();
        Self { pauses: pauses.without_max_times().build(), longest }
    }

    pub fn next_pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or(self.longest)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }
}

impl Default for Backoff {
    /// Pauses that suit the database and sandboxes, which are near and usually come back within moments.
    fn default() -> Self {
        Self::new(Duration::from_millis(50), Duration::from_secs(2))
    }
}
