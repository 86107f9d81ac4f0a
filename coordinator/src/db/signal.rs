//! Wake-ups. They only shorten waits: one can be lost, so everything that waits for one is also polled.
//!
//! A replica has a few loops, which poll for themselves. It may have thousands of clients that watch runs, so one poll
//! serves them all.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use cairn_shared::sync::lock;
use serde::{Deserialize, Serialize};
use sqlx::postgres::PgListener;
use tokio::sync::watch;

use super::sql::classify;
use super::{Database, Pools, sql};
use crate::db::DbError;
use crate::model::{EventNumber, ReplicaId, RunId, SessionId};

const CHANNEL: &str = "cairn";
/// Stands for the last event of a run that has ended or is gone.
const ENDED: EventNumber = EventNumber(i64::MAX);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Signal {
    /// A session is due.
    Queue,
    /// This run has new events.
    Run(RunId),
    /// This run has a new input.
    Input(RunId),
    /// This session's lease was taken from its holder.
    Fenced(SessionId),
    /// A sandbox was retired.
    Retired,
    /// A schedule changed.
    Schedules,
    /// A token was revoked, or a share was taken back.
    Grants,
    /// A webhook has a delivery due.
    Deliveries,
    /// A run that is to be published has ended.
    Publications,
    /// The replicas have been asked to reload.
    Reload,
}

/// This replica's subscribers, grouped by signal, so that a signal wakes only those who want it.
#[derive(Default)]
pub(super) struct Subscribers(Mutex<HashMap<Signal, Topic>>);

#[derive(Default)]
struct Topic {
    sent: watch::Sender<()>,
    /// For a run: its last event, as of the last poll.
    polled: watch::Sender<EventNumber>,
}

pub struct Subscription {
    db: Database,
    wanted: Signal,
    sent: watch::Receiver<()>,
    polled: watch::Receiver<EventNumber>,
}

impl Subscription {
    /// Returns when the signal has been sent since the last call, or else after `poll`.
    pub async fn wait(&mut self, poll: Duration) {
        let _ = tokio::time::timeout(poll, self.sent.changed()).await;
    }

    /// Returns when the signal has been sent since the last call. Use it only where something else does the polling.
    pub async fn sent(&mut self) {
        let _ = self.sent.changed().await;
    }

    /// Returns when the run may have an event after `cursor`, or may have ended. Only for a [`Signal::Run`].
    pub async fn wait_for_events(&mut self, cursor: EventNumber) {
        tokio::select! {
            _ = self.sent.changed() => {}
            _ = self.polled.wait_for(|last| *last > cursor || *last == ENDED) => {}
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut topics = lock(&self.db.local.subscribers.0);
        // Drop the receiver while the lock is taken. Otherwise two subscribers that leave together could each see the
        // other's receiver, and neither would remove the topic.
        self.sent = watch::channel(()).1;
        if topics.get(&self.wanted).is_some_and(|topic| topic.sent.is_closed()) {
            topics.remove(&self.wanted);
        }
    }
}

impl Subscribers {
    pub(super) fn wake(&self, signal: Signal) {
        if let Some(topic) = lock(&self.0).get(&signal) {
            topic.sent.send_replace(());
        }
    }
}

impl Database {
    pub fn subscribe(&self, wanted: Signal) -> Subscription {
        let mut topics = lock(&self.local.subscribers.0);
        let topic = topics.entry(wanted).or_default();
        Subscription { db: self.clone(), wanted, sent: topic.sent.subscribe(), polled: topic.polled.subscribe() }
    }

    /// Sends signals to this replica's subscribers and to the other replicas. It is called after the commit, because
    /// Postgres serialises the commits of all transactions that contain a `NOTIFY`.
    pub(super) async fn announce(&self, signals: Vec<Signal>) {
        signals.iter().for_each(|signal| self.local.subscribers.wake(*signal));
        if matches!(self.pools, Pools::Postgres(_))
            && !signals.is_empty()
            && let Ok(payload) = serde_json::to_string(&(self.replica, signals))
        {
            let _ = self.write(sql!("SELECT pg_notify($1, $2)", CHANNEL, payload)).await;
        }
    }

    /// Passes on what other replicas send, until the connection is lost.
    pub async fn relay_signals(&self) -> Result<(), DbError> {
        let Pools::Postgres(pool) = &self.pools else { return std::future::pending().await };
        let mut listener = PgListener::connect_with(pool).await.map_err(classify)?;
        listener.listen(CHANNEL).await.map_err(classify)?;
        while let Some(notification) = listener.try_recv().await.map_err(classify)? {
            let (sender, sent): (ReplicaId, Vec<serde_json::Value>) =
                serde_json::from_str(notification.payload()).unwrap_or_default();
            // Decode each signal separately, since a later release may send some that this one does not know.
            let known = sent.into_iter().filter_map(|signal| serde_json::from_value(signal).ok());
            known.filter(|_| sender != self.replica).for_each(|signal| self.local.subscribers.wake(signal));
        }
        Ok(())
    }

    /// Wakes those who watch a run and have missed its signal.
    pub async fn poll_watched_runs(&self) -> Result<(), DbError> {
        let topics = || lock(&self.local.subscribers.0);
        let run_id = |signal: &Signal| if let Signal::Run(id) = signal { Some(*id) } else { None };
        let watched: Vec<RunId> = topics().keys().filter_map(run_id).collect();
        for runs in watched.chunks(4096) {
            let mut query = sql!("SELECT id, last_event, state FROM runs WHERE id IN ");
            query.push_list(runs);
            let mut unfinished = HashMap::<RunId, EventNumber>::new();
            for row in self.read(query).await? {
                if matches!(&*row.get::<String>("state")?, "queued" | "running") {
                    unfinished.insert(row.get("id")?, row.get("last_event")?);
                }
            }
            let topics = topics();
            for (id, topic) in runs.iter().filter_map(|id| Some((id, topics.get(&Signal::Run(*id))?))) {
                let last = unfinished.get(id).copied().unwrap_or(ENDED);
                topic.polled.send_if_modified(|polled| std::mem::replace(polled, last) != last);
            }
        }
        Ok(())
    }
}
