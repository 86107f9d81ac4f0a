//! Stores a run's events in order. One task does all the writing, so that sequence numbers have no gaps.
//!
//! Events come from the supervisor's journal, or are *notes* from the coordinator itself, such as a change of phase.
//! Each batch is stored with the journal offset that it reaches, so another replica can continue from there.

use std::sync::Arc;
use std::time::Duration;

use cairn_shared::limits::EVENT_BYTES;
use cairn_shared::proto::v1::{Event, HostRefused, Status, event};
use cairn_shared::request::Subject;
use cairn_shared::turn::Usage;
use cairn_shared::{Failure, Reason};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use crate::db::{Change, HeldRequest, Lease, Progress, failpoint, retry_while_down};
use crate::engine::Coordinator;
use crate::engine::steps::TurnError;
use crate::gateway::HostRefusal;
use crate::model::{Input, Phase};

/// How long a note waits for other events to share a transaction with.
const NOTE_BATCH_DELAY: Duration = Duration::from_millis(50);
const BUSY_NOTE_BATCH_DELAY: Duration = Duration::from_secs(1);
/// The overhead that is charged for each event, so that empty events count against `output_size` too.
const ROW_OVERHEAD_BYTES: u64 = 64;

#[derive(Clone)]
pub struct Log(mpsc::Sender<Entry>);

/// Events that are stored in one transaction, with the changes that they tell of.
#[derive(Default)]
pub struct Batch {
    events: Vec<event::Kind>,
    pub changes: Vec<Change>,
    /// How many entries of the journal it accounts for, including any that were left out.
    pub consumed: u64,
}

/// What a harness does with its requests, each of which has the supervisor's number.
pub enum Asking {
    Opened(u64, Subject),
    Withdrawn(u64),
}

enum Entry {
    Note(Box<event::Kind>),
    /// `stored` receives the result of writing it.
    Batch {
        batch: Batch,
        stored: Option<oneshot::Sender<Result<(), TurnError>>>,
    },
}

struct Writer {
    coordinator: Arc<Coordinator>,
    lease: Lease,
    progress: Progress,
    waiting: Vec<event::Kind>,
}

impl Batch {
    /// Takes one read of the journal. It leaves out the kinds of event that only the coordinator may send, refuses one
    /// that is too large, and passes those about requests to `on_asking`.
    pub fn admit(
        events: Vec<Event>,
        mut on_asking: impl FnMut(Asking, &mut Self) -> Result<(), Failure>,
    ) -> Result<Self, Failure> {
        use event::Kind::*;
        let mut batch = Self { consumed: events.len() as u64, ..Self::default() };
        let number = |name: &str| name.parse().unwrap_or(0);
        for kind in events.into_iter().filter_map(|event| event.kind) {
            match kind {
                HostRefused(_) | Checkpoint(_) | End(_) | Steer(_) | Interrupt(_) => {}
                Status(status) => batch.push_status(Phase::Executing, status.message),
                RequestOpened(request) => match request.subject {
                    None | Some(Subject::Host(_)) => {}
                    Some(subject) => on_asking(Asking::Opened(number(&request.name), subject), &mut batch)?,
                },
                RequestResolved(resolution) => on_asking(Asking::Withdrawn(number(&resolution.request)), &mut batch)?,
                kind => batch.events.push(kind),
            }
        }
        if batch.events.iter().any(|event| event.encoded_len() as u64 + ROW_OVERHEAD_BYTES > EVENT_BYTES as u64) {
            return Err(Reason::HarnessFailed.because("the sandbox sent an event of more than 1 MiB"));
        }
        Ok(batch)
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.changes.is_empty()
    }

    pub fn has_usage(&self) -> bool {
        self.events.iter().any(|event| matches!(event, event::Kind::Usage(_)))
    }

    /// Puts what the gateway has measured in the place of the harness's own report.
    pub fn replace_usage(&mut self, measured: Usage) {
        for event in &mut self.events {
            if let event::Kind::Usage(reported) = event {
                *reported = measured.into();
            }
        }
    }

    pub fn push_status(&mut self, phase: Phase, message: String) {
        self.events.push(status(phase, message));
    }

    pub fn push_input(&mut self, input: Input) {
        self.events.push(input.into());
    }

    pub fn push_request(&mut self, new: HeldRequest) {
        self.events.push(event::Kind::RequestOpened(new.request.clone().into()));
        self.changes.push(Change::OpenRequest(new.into()));
    }
}

fn status(phase: Phase, message: String) -> event::Kind {
    event::Kind::Status(Status { phase: phase.into(), message })
}

impl From<HostRefusal> for HostRefused {
    fn from(HostRefusal { host, port, message, remedy }: HostRefusal) -> Self {
        Self { host, port: port.into(), message, remedy }
    }
}

impl Log {
    pub fn start(coordinator: Arc<Coordinator>, lease: Lease, progress: Progress) -> Self {
        let (sender, entries) = mpsc::channel(64);
        tokio::spawn(Writer { coordinator, lease, progress, waiting: Vec::new() }.run(entries).in_current_span());
        Self(sender)
    }

    /// Queues a note for the next batch, and does not wait for it to be stored.
    async fn note(&self, event: event::Kind) {
        let _ = self.0.send(Entry::Note(event.into())).await;
    }

    pub async fn status(&self, phase: Phase, message: &str) {
        self.note(status(phase, message.to_owned())).await;
    }

    pub async fn host_refused(&self, refusal: HostRefusal) {
        self.note(event::Kind::HostRefused(refusal.into())).await;
    }

    /// Stores the batch and all notes queued before them, and waits for the result.
    pub async fn append(&self, batch: Batch) -> Result<(), TurnError> {
        let (stored, result) = oneshot::channel();
        let _ = self.0.send(Entry::Batch { batch, stored: Some(stored) }).await;
        result.await.map_err(Failure::internal)?
    }

    /// Starts storing the journal's last events, and does not wait. The next `flush` returns any error.
    pub async fn append_last(&self, batch: Batch) {
        let _ = self.0.send(Entry::Batch { batch, stored: None }).await;
    }

    pub async fn flush(&self) -> Result<(), TurnError> {
        self.append(Batch::default()).await
    }
}

impl Writer {
    /// Writes batches until every `Log` is dropped. A batch is written at once, and notes when `due` passes.
    async fn run(mut self, mut entries: mpsc::Receiver<Entry>) {
        let (mut due, mut last_write) = (None, Ok(()));
        loop {
            let entry = match due {
                Some(due) => timeout_at(due, entries.recv()).await.ok(),
                None => Some(entries.recv().await),
            };
            let (mut batch, stored) = match entry {
                Some(None) => return,
                Some(Some(Entry::Note(event))) => {
                    self.waiting.push(*event);
                    let delay = if self.coordinator.is_busy() { BUSY_NOTE_BATCH_DELAY } else { NOTE_BATCH_DELAY };
                    if Instant::now() < *due.get_or_insert(Instant::now() + delay) {
                        continue;
                    }
                    (Batch::default(), None)
                }
                Some(Some(Entry::Batch { batch, stored })) => (batch, stored),
                // No entry came before the waiting notes fell due.
                None => (Batch::default(), None),
            };
            batch.events.splice(..0, self.waiting.drain(..));
            due = None;
            // After a failed write the next sequence number is unknown, so nothing more is written.
            if last_write.is_ok() {
                last_write = self.write(&batch).await;
            }
            if let Some(stored) = stored {
                let _ = stored.send(last_write.clone());
            }
        }
    }

    async fn write(&mut self, batch: &Batch) -> Result<(), TurnError> {
        let Batch { ref events, ref changes, consumed } = *batch;
        self.progress.journal_offset += consumed;
        if events.is_empty() && consumed == 0 {
            return Ok(());
        }
        self.progress.last_event.0 += events.len() as i64;
        self.progress.event_bytes +=
            events.iter().map(|event| event.encoded_len() as u64 + ROW_OVERHEAD_BYTES).sum::<u64>();
        let limit = self.coordinator.config().limits.output_size;
        if self.progress.event_bytes > limit.0 {
            return Err(Reason::OutputTooLarge
                .because(format!(
                    "the run's events are over limits.output_size, which is {limit}; write large output to a file"
                ))
                .into());
        }
        let appended = retry_while_down(|| async {
            failpoint::hit("before_append").await?;
            self.coordinator.db.append(&self.lease, events, changes, self.progress).await?;
            failpoint::hit("after_append").await
        });
        Ok(appended.await?)
    }
}
