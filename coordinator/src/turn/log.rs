//! Stores a run's events in order. One task does all the writing, so that numbers have no gaps.

use std::time::Duration;

use cairn_shared::proto::v1::{Phase, Status, event};
use cairn_shared::{Failure, Reason};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use crate::config::Size;
use crate::db::{Database, Lease, Progress, persist};
use crate::failpoint;

/// How long the coordinator's own events wait for others to share a transaction with.
const GATHER: Duration = Duration::from_millis(50);
/// What a row costs beside its event, so that empty events count against the limit too.
const ROW_BYTES: u64 = 64;

#[derive(Clone)]
pub struct Log(mpsc::Sender<Entry>);

enum Entry {
    Note(Box<event::Kind>),
    /// Events from the supervisor's journal, and how many of its entries they stand for.
    Journal {
        events: Vec<event::Kind>,
        consumed: u64,
        stored: Option<oneshot::Sender<Result<(), Failure>>>,
    },
}

struct Writer {
    db: Database,
    lease: Lease,
    progress: Progress,
    limit: Size,
    waiting: Vec<event::Kind>,
}

impl Log {
    pub fn start(db: Database, lease: Lease, progress: Progress, limit: Size) -> Self {
        let (sender, entries) = mpsc::channel(64);
        tokio::spawn(Writer { db, lease, progress, limit, waiting: Vec::new() }.run(entries).in_current_span());
        Self(sender)
    }

    /// Stored soon, without waiting for it.
    pub async fn note(&self, event: event::Kind) {
        let _ = self.0.send(Entry::Note(event.into())).await;
    }

    pub async fn status(&self, phase: Phase, message: &str) {
        self.note(event::Kind::Status(Status { phase: phase.into(), message: message.to_owned() })).await;
    }

    /// Returns once these, and all notes before them, are stored.
    pub async fn append(&self, events: Vec<event::Kind>, consumed: u64) -> Result<(), Failure> {
        let (stored, result) = oneshot::channel();
        let _ = self.0.send(Entry::Journal { events, consumed, stored: Some(stored) }).await;
        result.await.map_err(Failure::internal)?
    }

    /// Stored at once, without waiting for it. The next flush says how that went.
    pub async fn append_last(&self, events: Vec<event::Kind>, consumed: u64) {
        let _ = self.0.send(Entry::Journal { events, consumed, stored: None }).await;
    }

    pub async fn flush(&self) -> Result<(), Failure> {
        self.append(Vec::new(), 0).await
    }
}

impl Writer {
    async fn run(mut self, mut entries: mpsc::Receiver<Entry>) {
        let (mut due, mut state) = (None, Ok(()));
        loop {
            let entry = match due {
                Some(due) => timeout_at(due, entries.recv()).await.ok(),
                None => Some(entries.recv().await),
            };
            let (consumed, stored) = match entry {
                Some(None) => return,
                Some(Some(Entry::Note(event))) => {
                    self.waiting.push(*event);
                    if Instant::now() < *due.get_or_insert(Instant::now() + GATHER) {
                        continue;
                    }
                    (0, None)
                }
                Some(Some(Entry::Journal { events, consumed, stored })) => {
                    self.waiting.extend(events);
                    (consumed, stored)
                }
                None => (0, None),
            };
            let events = std::mem::take(&mut self.waiting);
            due = None;
            // After a failure the numbering is unknown, so nothing more is written.
            if state.is_ok() {
                state = self.write(&events, consumed).await;
            }
            if let Some(stored) = stored {
                let _ = stored.send(state.clone());
            }
        }
    }

    async fn write(&mut self, events: &[event::Kind], consumed: u64) -> Result<(), Failure> {
        self.progress.journal_offset += consumed;
        if events.is_empty() && consumed == 0 {
            return Ok(());
        }
        self.progress.last_event += events.len() as i64;
        self.progress.event_bytes += events.iter().map(|event| event.encoded_len() as u64 + ROW_BYTES).sum::<u64>();
        if self.progress.event_bytes > self.limit.0 {
            return Err(Reason::OutputTooLarge.because(format!(
                "the run's events are over limits.output_size, which is {}; write large output to a file",
                self.limit
            )));
        }
        persist(|| async {
            failpoint::hit("before_append").await?;
            self.db.append(&self.lease, events, self.progress).await?;
            failpoint::hit("after_append").await
        })
        .await
    }
}
