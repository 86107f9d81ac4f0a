//! What the gateway has to tell a run. A sandbox can provoke these, so their number is bounded.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use cairn_shared::Failure;
use tokio::sync::{Mutex, mpsc};

const MAX_STATUSES: usize = 200;
const MAX_REFUSALS: usize = 100;

#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    Status(String),
    HostRefused(HostRefusal),
    /// Fails the run at once. It is sent before the harness sees the error.
    Fatal(Failure),
}

/// A connection that the gateway did not allow.
#[derive(Clone, Debug, PartialEq)]
pub struct HostRefusal {
    pub host: String,
    pub port: u16,
    pub message: String,
    /// The line of configuration that would allow it. Empty if none would.
    pub remedy: String,
}

pub struct Notices {
    sender: mpsc::Sender<Notice>,
    statuses: AtomicUsize,
    refused: Mutex<HashSet<(String, u16)>>,
}

impl Notices {
    pub fn new(sender: mpsc::Sender<Notice>) -> Self {
        Self { sender, statuses: AtomicUsize::new(0), refused: Mutex::default() }
    }

    pub async fn status(&self, text: String) {
        if self.statuses.fetch_add(1, Ordering::Relaxed) < MAX_STATUSES {
            self.send(Notice::Status(text)).await;
        }
    }

    /// Reports each host and port once.
    pub async fn refusal(&self, refusal: HostRefusal) {
        let mut refused = self.refused.lock().await;
        if refused.len() == MAX_REFUSALS || !refused.insert((refusal.host.clone(), refusal.port)) {
            return;
        }
        self.send(Notice::HostRefused(refusal)).await;
        if refused.len() == MAX_REFUSALS {
            self.send(Notice::Status(format!("{MAX_REFUSALS} hosts were refused; no more will be listed"))).await;
        }
    }

    pub async fn fatal(&self, failure: Failure) {
        self.send(Notice::Fatal(failure)).await;
    }

    async fn send(&self, notice: Notice) {
        // Nobody listens once the run is over.
        let _ = self.sender.send(notice).await;
    }
}
