//! Runs computations whose cost depends on untrusted input, off the async runtime and on only a few threads at once.
//!
//! Each kind of work has its own pool, so that a flood of one kind delays neither the others nor any turn.

use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};

use cairn_shared::Failure;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

pub static ARCHIVES: ComputePool = ComputePool::new();
pub static CALENDARS: ComputePool = ComputePool::new();
pub static DIFFS: ComputePool = ComputePool::new();
pub static MESSAGES: ComputePool = ComputePool::new();
pub static WEB_PAGES: ComputePool = ComputePool::new();

pub struct ComputePool(LazyLock<Semaphore>);

struct Wakeup(Notify);

impl ComputePool {
    const fn new() -> Self {
        Self(LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from).clamp(2, 8))))
    }

    /// Runs `work` once a thread of the pool is free. Its token is cancelled if the caller stops waiting, so long work
    /// should check it.
    pub async fn run<T: Send + 'static>(
        &'static self,
        work: impl FnOnce(&CancellationToken) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let (thread, abandoned) = (self.0.acquire().await, CancellationToken::new());
        let _cancel_on_drop = abandoned.clone().drop_guard();
        let working = tokio::task::spawn_blocking(move || {
            let _thread = thread;
            work(&abandoned)
        });
        Ok(working.await?)
    }

    /// Polls a CPU-heavy future on the pool. It occupies a thread only while it is being polled, not while it waits.
    pub async fn drive<T: Send + 'static>(
        &'static self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Failure> {
        let mut future: Pin<Box<dyn Future<Output = T> + Send>> = Box::pin(future);
        let wakeup = Arc::new(Wakeup(Notify::new()));
        loop {
            let waker = Waker::from(wakeup.clone());
            let polled;
            (polled, future) =
                self.run(move |_| (future.as_mut().poll(&mut Context::from_waker(&waker)), future)).await?;
            match polled {
                Poll::Ready(output) => return Ok(output),
                Poll::Pending => wakeup.0.notified().await,
            }
        }
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}
