//! Background work that outlives the RPC that started it. If the connection is lost, the work goes on, and the repeated
//! call waits for the same result.

use std::panic::AssertUnwindSafe;

use cairn_shared::Failure;
use futures::FutureExt;
use tokio::sync::watch;

/// A result that any number of callers can wait for.
pub struct Job(watch::Receiver<Option<Result<(), Failure>>>);

impl Job {
    pub fn spawn(work: impl Future<Output = Result<(), Failure>> + Send + 'static) -> Self {
        let (report, job) = Self::pending();
        tokio::spawn(async move { report(work.await) });
        job
    }

    /// Returns a function that sets the result, and the job that waits for it.
    pub fn pending() -> (impl FnOnce(Result<(), Failure>), Self) {
        let (sender, receiver) = watch::channel(None);
        (move |result| _ = sender.send(Some(result)), Self(receiver))
    }

    pub async fn result(&self) -> Result<(), Failure> {
        self.0.clone().wait_for(Option::is_some).await.ok();
        self.peek()
            .unwrap_or_else(|| Err(Failure::internal("a background task of the supervisor ended without a result")))
    }

    pub fn peek(&self) -> Option<Result<(), Failure>> {
        self.0.borrow().clone()
    }
}

/// Runs `work` on a thread that may block. A panic becomes a failure.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await?
}

/// Turns a panic into a failure, so that a bug ends a turn instead of hanging it.
pub async fn catch_panic<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(Failure::internal("the supervisor panicked")))
}
