//! The events of each run.

use cairn_shared::Failure;
use cairn_shared::limits::EVENT_BYTES;
use cairn_shared::proto::v1::{Event, event};
use prost::Message;

use super::sql::Query;
use super::{Database, Lease, Signal, Tx, each, sql};
use crate::time;

/// How far a run's events have been stored.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub last_event: i64,
    pub journal_offset: u64,
    pub event_bytes: u64,
}

impl Database {
    /// Stores the events that bring the run to `progress`. Repeating it changes nothing.
    pub async fn append(&self, lease: &Lease, events: &[event::Kind], progress: Progress) -> Result<(), Failure> {
        let mut tx = self.begin_fenced(lease).await?;
        let Progress { last_event, journal_offset, event_bytes } = progress;
        let update = "UPDATE runs SET last_event = $2, journal_offset = $3, event_bytes = $4
                      WHERE id = $1 AND (last_event < $2 OR journal_offset < $3) RETURNING id";
        if !tx.run(sql!(update, lease.run_id, last_event, journal_offset, event_bytes)).await?.is_empty() {
            tx.insert_events(lease.run_id, last_event, events).await?;
        }
        tx.commit().await
    }

    /// The next events, about a mebibyte of them at most.
    pub async fn events(&self, run_id: i64, after: i64) -> Result<Vec<Event>, Failure> {
        let select = "
            SELECT body FROM events WHERE run_id = $1 AND sequence > $2 AND sequence <= (
                SELECT MAX(sequence) FROM (
                    SELECT sequence, SUM(LENGTH(body)) OVER (ORDER BY sequence) - LENGTH(body) AS earlier
                    FROM events WHERE run_id = $1 AND sequence > $2 AND sequence <= $3
                ) AS page WHERE earlier < $4)
            ORDER BY sequence";
        let rows = self.read(sql!(select, run_id, after, after.saturating_add(256), EVENT_BYTES)).await?;
        each(&rows, |row| row.message("body"))
    }
}

impl Tx {
    /// Numbers the events so that the last is `last_event`.
    pub(super) async fn insert_events(
        &mut self,
        run_id: i64,
        last_event: i64,
        events: &[event::Kind],
    ) -> Result<(), Failure> {
        let create_time = Some(time::now());
        let row = |(sequence, kind): (i64, &event::Kind)| {
            let event = Event { sequence, create_time, kind: Some(kind.clone()) };
            [run_id.into(), sequence.into(), event.encode_to_vec().into()]
        };
        let rows = (last_event + 1 - events.len() as i64..).zip(events).map(row).collect();
        for query in Query::inserts("INSERT INTO events (run_id, sequence, body) VALUES", rows) {
            self.run(query).await?;
        }
        self.signal(Signal::Run(run_id));
        Ok(())
    }
}
