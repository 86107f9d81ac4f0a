//! Caps on how much of a resource clients may use at once: one for each caller, and one for all together.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

/// A share whose client has done nothing for this long is taken away if another call is waiting for it.
const STALL_TIME: Duration = Duration::from_secs(10);

pub struct Quota {
    /// What is counted, in the plural, for messages.
    what: &'static str,
    in_all: AtomicUsize,
    usage: Mutex<Usage>,
    freed: Notify,
}

#[derive(Default)]
struct Usage {
    in_use: Counts,
    waiting: Counts,
}

#[derive(Default)]
struct Counts {
    in_all: usize,
    by_caller: HashMap<Arc<str>, usize>,
}

/// An amount taken from a [`Quota`]. Dropping it gives the amount back.
pub struct Share {
    quota: Arc<Quota>,
    caller: Arc<str>,
    amount: usize,
}

/// Counts a caller as waiting for as long as it lives.
struct Waiting<'a>(&'a Quota, &'a str);

impl Quota {
    /// A quota of `in_all`, of which one caller may have half.
    pub fn new(what: &'static str, in_all: usize) -> Arc<Self> {
        Arc::new(Self { what, in_all: in_all.into(), usage: Mutex::default(), freed: Notify::new() })
    }

    /// Shares that are already taken stay, even if they are now too many.
    pub fn resize(&self, in_all: usize) {
        self.in_all.store(in_all, Ordering::Relaxed);
    }

    fn per_caller(&self) -> usize {
        self.in_all.load(Ordering::Relaxed).div_ceil(2)
    }

    /// Takes `amount` without waiting. Fails with `server_busy` if that would go over either cap.
    pub fn try_take(self: &Arc<Self>, caller: &str, amount: usize) -> Result<Share, Failure> {
        let (in_use, in_all) = (&mut lock(&self.usage).in_use, self.in_all.load(Ordering::Relaxed));
        let per_caller = self.per_caller();
        let (whose, limit) = if in_use.of(caller) + amount > per_caller {
            ("one caller", per_caller)
        } else if in_use.in_all + amount > in_all {
            ("all callers", in_all)
        } else {
            return Ok(Share { quota: self.clone(), caller: in_use.add(caller, amount), amount });
        };
        let what = self.what;
        Err(Reason::ServerBusy
            .because(format!("this replica allows {whose} {limit} {what} at once; let some finish, then try again")))
    }

    /// Takes a share of one, waiting at most `limit` for it.
    pub async fn take(self: &Arc<Self>, caller: &str, limit: Duration) -> Result<Share, Failure> {
        lock(&self.usage).waiting.add(caller, 1);
        let _waiting = Waiting(self, caller);
        let wait = async {
            loop {
                let freed = self.freed.notified();
                match self.try_take(caller, 1) {
                    Ok(share) => return share,
                    Err(_) => freed.await,
                }
            }
        };
        timeout(limit, wait).await.or_else(|_| self.try_take(caller, 1))
    }
}

impl Share {
    pub fn amount(&self) -> usize {
        self.amount
    }

    /// Awaits something that depends on the client. Fails if that stalls while another call is waiting for this share.
    pub async fn unless_stalled<T>(&self, progress: impl Future<Output = T>) -> Result<T, Failure> {
        let stalled = async {
            sleep(STALL_TIME).await;
            while !self.is_wanted() {
                sleep(STALL_TIME / 10).await;
            }
        };
        tokio::select! {
            biased;
            result = progress => Ok(result),
            () = stalled => Err(Reason::ServerBusy.because(format!(
                "the call stood still while other {} were waiting; call again, and keep its data moving",
                self.quota.what
            ))),
        }
    }

    /// Whether a waiting caller could take this share if it were given back.
    fn is_wanted(&self) -> bool {
        let Usage { in_use, waiting } = &*lock(&self.quota.usage);
        let could_use_it = |caller: &Arc<str>| *caller == self.caller || in_use.of(caller) < self.quota.per_caller();
        waiting.by_caller.keys().any(could_use_it)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        lock(&self.quota.usage).in_use.remove(&self.caller, self.amount);
        self.quota.freed.notify_waiters();
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(&self.0.usage).waiting.remove(self.1, 1);
    }
}

impl Counts {
    fn of(&self, caller: &str) -> usize {
        self.by_caller.get(caller).copied().unwrap_or(0)
    }

    fn add(&mut self, caller: &str, amount: usize) -> Arc<str> {
        let caller = Arc::<str>::from(caller);
        self.in_all += amount;
        *self.by_caller.entry(caller.clone()).or_default() += amount;
        caller
    }

    fn remove(&mut self, caller: &str, amount: usize) {
        self.in_all -= amount;
        match self.by_caller.get_mut(caller) {
            Some(count) if *count > amount => *count -= amount,
            _ => drop(self.by_caller.remove(caller)),
        }
    }
}
