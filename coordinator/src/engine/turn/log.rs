//! Stores a run's events in order. One task does all the writing, so that sequence numbers have no gaps.
//!
//! Events come from the supervisor's journal, or are *notes* from the coordinator itself, such as a change of phase.
//! Each batch is stored with the journal offset that it reaches, so another replica can continue from there.

use std::time::Duration;

use cairn_shared::limits::EVENT_BYTES;
use cairn_shared::proto::v1::{Event, HostRefused, Status, event};
use cairn_shared::{Failure, Reason};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use crate::db::{Database, Lease, Progress, failpoint, retry_while_down};
use crate::engine::turn::error::TurnError;
use crate::gateway::HostRefusal;
use crate::model::Phase;
use crate::support::units::Size;

/// How long a note waits for other events to share a transaction with.
const NOTE_BATCH_DELAY: Duration = Duration::from_millis(50);
/// The overhead that is charged for each event, so that empty events count against `output_size` too.
const ROW_OVERHEAD_BYTES: u64 = 64;

#[derive(Clone)]
pub struct Log(mpsc::Sender<Entry>);

/// One read of the supervisor's journal.
#[derive(Default)]
pub struct HarnessEvents {
    events: Vec<event::Kind>,
    /// How many entries of the journal were read, including any that were left out.
    pub consumed: u64,
}

enum Entry {
    Note(Box<event::Kind>),
    /// Events from the supervisor. `stored` receives the result of writing them.
    Journal {
        events: HarnessEvents,
        stored: Option<oneshot::Sender<Result<(), TurnError>>>,
    },
}

struct Writer {
    db: Database,
    lease: Lease,
    progress: Progress,
    limit: Size,
    waiting: Vec<event::Kind>,
}

impl HarnessEvents {
    /// Leaves out the kinds of event that only the coordinator may send, and refuses one that is too large.
    pub fn admit(events: Vec<Event>) -> Result<Self, Failure> {
        let consumed = events.len() as u64;
        let admit = |event: Event| match event.kind? {
            event::Kind::HostRefused(_) | event::Kind::Checkpoint(_) | event::Kind::End(_) => None,
            event::Kind::Status(Status { message, .. }) => Some(status(Phase::Executing, message)),
            kind => Some(kind),
        };
        let events: Vec<_> = events.into_iter().filter_map(admit).collect();
        if events.iter().any(|event| event.encoded_len() as u64 + ROW_OVERHEAD_BYTES > EVENT_BYTES as u64) {
            return Err(Reason::HarnessFailed.because("the sandbox sent an event of more than 1 MiB"));
        }
        Ok(Self { events, consumed })
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn push_phase(&mut self, phase: Phase) {
        self.events.push(status(phase, String::new()));
    }
}

fn status(phase: Phase, message: String) -> event::Kind {
    event::Kind::Status(Status { phase: phase.into(), message })
}

impl Log {
    pub fn start(db: Database, lease: Lease, progress: Progress, limit: Size) -> Self {
        let (sender, entries) = mpsc::channel(64);
        tokio::spawn(Writer { db, lease, progress, limit, waiting: Vec::new() }.run(entries).in_current_span());
        Self(sender)
    }

    /// Queues a note for the next batch, and does not wait for it to be stored.
    async fn note(&self, event: event::Kind) {
        let _ = self.0.send(Entry::Note(event.into())).await;
    }

    pub async fn status(&self, phase: Phase, message: &str) {
        self.note(status(phase, message.to_owned())).await;
    }

    pub async fn host_refused(&self, HostRefusal { host, port, message, remedy }: HostRefusal) {
        self.note(event::Kind::HostRefused(HostRefused { host, port: port.into(), message, remedy })).await;
    }

    /// Stores these events and all notes queued before them, and waits for the result.
    pub async fn append(&self, events: HarnessEvents) -> Result<(), TurnError> {
        let (stored, result) = oneshot::channel();
        let _ = self.0.send(Entry::Journal { events, stored: Some(stored) }).await;
        result.await.map_err(Failure::internal)?
    }

    /// Starts storing the journal's last events, and does not wait. The next `flush` returns any error.
    pub async fn append_last(&self, events: HarnessEvents) {
        let _ = self.0.send(Entry::Journal { events, stored: None }).await;
    }

    pub async fn flush(&self) -> Result<(), TurnError> {
        self.append(HarnessEvents::default()).await
    }
}

impl Writer {
    /// Writes batches until every `Log` is dropped. Journal entries are written at once, and notes when `due` passes.
    async fn run(mut self, mut entries: mpsc::Receiver<Entry>) {
        let (mut due, mut last_write) = (None, Ok(()));
        loop {
            let entry = match due {
                Some(due) => timeout_at(due, entries.recv()).await.ok(),
                None => Some(entries.recv().await),
            };
            let (consumed, stored) = match entry {
                Some(None) => return,
                Some(Some(Entry::Note(event))) => {
                    self.waiting.push(*event);
                    if Instant::now() < *due.get_or_insert(Instant::now() + NOTE_BATCH_DELAY) {
                        continue;
                    }
                    (0, None)
                }
                Some(Some(Entry::Journal { events: HarnessEvents { events, consumed }, stored })) => {
                    self.waiting.extend(events);
                    (consumed, stored)
                }
                // No entry came before the waiting notes fell due.
                None => (0, None),
            };
            let events = std::mem::take(&mut self.waiting);
            due = None;
            // After a failed write the next sequence number is unknown, so nothing more is written.
            if last_write.is_ok() {
                last_write = self.write(&events, consumed).await;
            }
            if let Some(stored) = stored {
                let _ = stored.send(last_write.clone());
            }
        }
    }

    async fn write(&mut self, events: &[event::Kind], consumed: u64) -> Result<(), TurnError> {
        self.progress.journal_offset += consumed;
        if events.is_empty() && consumed == 0 {
            return Ok(());
        }
        self.progress.last_event.0 += events.len() as i64;
        self.progress.event_bytes +=
            events.iter().map(|event| event.encoded_len() as u64 + ROW_OVERHEAD_BYTES).sum::<u64>();
        if self.progress.event_bytes > self.limit.0 {
            return Err(Reason::OutputTooLarge
                .because(format!(
                    "the run's events are over limits.output_size, which is {}; write large output to a file",
                    self.limit
                ))
                .into());
        }
        let appended = retry_while_down(|| async {
            failpoint::hit("before_append").await?;
            self.db.append(&self.lease, events, self.progress).await?;
            failpoint::hit("after_append").await
        });
        Ok(appended.await?)
    }
}
