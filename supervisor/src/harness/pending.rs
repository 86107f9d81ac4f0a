//! The requests of a CLI that are waiting for a person, each under the CLI's own id for it.

use std::collections::HashMap;

use serde_json::Value;
use tokio::task::{AbortHandle, JoinSet};

/// Dropping it withdraws the requests that are still open.
pub struct Pending<Reply> {
    tasks: JoinSet<(Value, Reply)>,
    by_id: HashMap<Value, AbortHandle>,
}

impl<Reply: Send + 'static> Pending<Reply> {
    pub fn new() -> Self {
        Self { tasks: JoinSet::new(), by_id: HashMap::new() }
    }

    pub fn add(&mut self, id: Value, reply: impl Future<Output = Reply> + Send + 'static) {
        self.by_id.insert(id.clone(), self.tasks.spawn(async { (id, reply.await) }));
    }

    pub fn withdraw(&mut self, id: &Value) {
        self.by_id.remove(id).inspect(AbortHandle::abort);
    }

    /// Waits for the next request that has its reply, and returns its id with that. It is cancel safe.
    pub async fn next(&mut self) -> (Value, Reply) {
        while let Some(joined) = self.tasks.join_next().await {
            if let Ok((id, reply)) = joined {
                self.by_id.remove(&id);
                return (id, reply);
            }
        }
        std::future::pending().await
    }
}
