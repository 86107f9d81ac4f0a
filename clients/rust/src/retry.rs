//! Repeats a call while the server is restarting or out of reach.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep};
use tonic::{Response, Status};

use crate::{Error, Result};

/// Waits out a server that is restarting, for a bounded time.
pub struct Retry {
    deadline: Instant,
    pauses: ExponentialBackoff,
}

impl Retry {
    const FIRST_PAUSE: Duration = Duration::from_millis(100);
    const LONGEST_PAUSE: Duration = Duration::from_secs(2);

    /// Retries for 5 seconds. It suits a request whose sender is waiting to hear whether the server accepted it.
    pub fn briefly() -> Self {
        Self::lasting(Duration::from_secs(5))
    }

    /// Retries for 10 minutes. It suits the calls about an accepted run, which goes on without the client.
    pub fn patiently() -> Self {
        Self::lasting(Duration::from_secs(600))
    }

    fn lasting(time: Duration) -> Self {
        let pauses = ExponentialBuilder::new().with_min_delay(Self::FIRST_PAUSE).with_max_delay(Self::LONGEST_PAUSE);
        Self { deadline: Instant::now() + time, pauses: pauses.without_max_times().build() }
    }

    /// Makes a call, and repeats it after each transient error. The call must be safe to repeat.
    pub async fn call<T>(mut self, call: impl AsyncFn() -> Result<Response<T>, Status>) -> Result<T> {
        loop {
            match call().await.map_err(Error::from) {
                Err(error) if error.is_transient() => self.wait(error).await?,
                outcome => return outcome.map(Response::into_inner),
            }
        }
    }

    /// Sleeps before the next attempt, or returns `error` if the deadline has passed.
    pub(crate) async fn wait(&mut self, error: Error) -> Result<()> {
        if Instant::now() >= self.deadline {
            return Err(error);
        }
        sleep(self.pauses.next().unwrap_or(Self::LONGEST_PAUSE)).await;
        Ok(())
    }
}
