//! The events of each run. They only pass through the server, so they stay in their public form throughout.

use std::time::SystemTime;

use cairn_shared::limits::EVENT_BYTES;
use cairn_shared::proto::v1::{Event, event};
use prost::Message;

use super::sql::Query;
use super::{Database, HeldRequest, Lease, Signal, Tx, each, sql, stored};
use crate::db::DbError;
use crate::model::{Delivery, EventNumber, Input, InputNumber, Name, Resolution, Run, RunId};

pub const EVENTS_PER_READ: usize = 256;

/// How far a run's events have been stored.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub last_event: EventNumber,
    /// How many entries of the supervisor's journal those events account for.
    pub journal_offset: u64,
    /// The total size of those events, which `limits.output_size` bounds.
    pub event_bytes: u64,
}

/// A change that is stored together with the event that tells of it.
#[derive(Clone, Debug)]
pub enum Change {
    OpenRequest(Box<HeldRequest>),
    /// The harness no longer needs an answer.
    WithdrawRequest(Name),
    SettleRequest(Name),
    SettleInput(InputNumber, Delivery),
    Waiting(bool),
}

impl Database {
    /// Stores the events and the changes that bring the run to `progress`. Repeating it changes nothing.
    pub async fn append(
        &self,
        lease: &Lease,
        events: &[event::Kind],
        changes: &[Change],
        progress: Progress,
    ) -> Result<(), DbError> {
        let mut tx = self.begin_fenced(lease).await?;
        let Progress { last_event, journal_offset, event_bytes } = progress;
        let update = "UPDATE runs SET last_event = $2, journal_offset = $3, event_bytes = $4
                      WHERE id = $1 AND (last_event < $2 OR journal_offset < $3) RETURNING id";
        if !tx.run(sql!(update, lease.run_id, last_event, journal_offset, event_bytes)).await?.is_empty() {
            tx.insert_events(lease.run_id, last_event, events).await?;
            for change in changes {
                tx.apply(lease, change).await?;
            }
        }
        tx.commit().await
    }

    /// The next events, about a mebibyte of them at most.
    pub async fn events(&self, run_id: RunId, after: EventNumber) -> Result<Vec<Event>, DbError> {
        let select = "
            SELECT body FROM events WHERE run_id = $1 AND sequence > $2 AND sequence <= (
                SELECT MAX(sequence) FROM (
                    SELECT sequence, SUM(LENGTH(body)) OVER (ORDER BY sequence) - LENGTH(body) AS earlier
                    FROM events WHERE run_id = $1 AND sequence > $2 AND sequence <= $3
                ) AS page WHERE earlier < $4)
            ORDER BY sequence";
        let rows =
            self.read(sql!(select, run_id, after, after.0.saturating_add(EVENTS_PER_READ as i64), EVENT_BYTES)).await?;
        each(&rows, |row| stored::message(row, "body"))
    }
}

impl Tx {
    async fn apply(&mut self, lease: &Lease, change: &Change) -> Result<(), DbError> {
        match change {
            Change::OpenRequest(request) => self.open_request(lease, request).await,
            Change::WithdrawRequest(name) => self.resolve(lease.run_id, name, &Resolution::Withdrawn, "").await,
            Change::SettleRequest(name) => self.settle_request(name).await,
            Change::SettleInput(number, delivery) => self.settle_input(lease.run_id, *number, *delivery).await,
            Change::Waiting(is_waiting) => self.set_waiting(lease.run_id, *is_waiting).await,
        }
    }

    /// Inserts the events, numbered so that the last is `last_event`, and wakes the run's watchers.
    pub(super) async fn insert_events(
        &mut self,
        run_id: RunId,
        last_event: EventNumber,
        events: &[event::Kind],
    ) -> Result<(), DbError> {
        let create_time = Some(SystemTime::now().into());
        let row = |(sequence, kind): (i64, &event::Kind)| {
            let event = Event { sequence, create_time, kind: Some(kind.clone()) };
            [run_id.into(), sequence.into(), event.encode_to_vec().into()]
        };
        let rows = (last_event.0 + 1 - events.len() as i64..).zip(events).map(row).collect();
        for query in Query::inserts("INSERT INTO events (run_id, sequence, body) VALUES", rows) {
            self.run(query).await?;
        }
        self.signal(Signal::Run(run_id));
        Ok(())
    }
}

/// The last events of a run that has ended. `resolutions` are those of its requests that have no event yet.
pub(super) fn ending(run: &Run, resolutions: Vec<Input>) -> Vec<event::Kind> {
    let checkpoint = run.state.checkpoint().map(|checkpoint| event::Kind::Checkpoint(checkpoint.into()));
    resolutions.into_iter().map(Into::into).chain(checkpoint).chain([event::Kind::End(run.into())]).collect()
}
