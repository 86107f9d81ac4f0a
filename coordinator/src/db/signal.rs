//! Wake-ups. They only shorten waits: whoever waits for one also polls, so a lost one does no harm.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use sqlx::postgres::PgListener;
use tokio::sync::broadcast;

use super::{Database, Pools, sql};

const CHANNEL: &str = "cairn";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    /// A session is due.
    Queue,
    /// This run has new events.
    Run(i64),
    /// This session's lease was taken from its holder.
    Fenced(i64),
    /// A sandbox was retired.
    Retired,
    /// A schedule changed.
    Schedules,
}

pub struct Subscription {
    pub(super) wanted: Signal,
    pub(super) signals: broadcast::Receiver<Signal>,
}

impl Subscription {
    /// Returns when the signal may have been sent since the last call, or else after `poll`.
    pub async fn wait(&mut self, poll: Duration) {
        let signalled = async { while self.signals.recv().await.is_ok_and(|signal| signal != self.wanted) {} };
        let _ = tokio::time::timeout(poll, signalled).await;
        // The caller is about to look, which answers every signal so far.
        self.signals = self.signals.resubscribe();
    }
}

impl Database {
    /// After the commit and not in it: Postgres makes all transactions that notify commit one at a time.
    pub(super) async fn announce(&self, signals: Vec<Signal>) {
        for signal in &signals {
            let _ = self.signals.send(*signal);
        }
        if matches!(self.pools, Pools::Postgres(_))
            && !signals.is_empty()
            && let Ok(payload) = serde_json::to_string(&(self.replica, signals))
        {
            let _ = self.write(sql!("SELECT pg_notify($1, $2)", CHANNEL, payload)).await;
        }
    }
}

/// Passes on what other replicas send, for ever.
pub(super) async fn relay(pool: PgPool, replica: i64, local: broadcast::Sender<Signal>) {
    loop {
        let listen = async {
            let mut listener = PgListener::connect_with(&pool).await?;
            listener.listen(CHANNEL).await?;
            while let Some(notification) = listener.try_recv().await? {
                let sent = serde_json::from_str::<(i64, Vec<Signal>)>(notification.payload()).ok();
                for signal in sent.into_iter().filter(|(sender, _)| *sender != replica).flat_map(|(_, sent)| sent) {
                    let _ = local.send(signal);
                }
            }
            Ok::<(), sqlx::Error>(())
        };
        if let Err(error) = listen.await {
            tracing::debug!(%error, "not listening for other replicas");
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
