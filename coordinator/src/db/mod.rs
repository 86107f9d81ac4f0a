//! The database decides: who holds a session, which checkpoint is its head, and which objects are live.
//!
//! Locks are taken in one order: schedule, session, lineage, then the rest. An operation that fails with
//! `database_unavailable` may or may not have happened, so those that a turn needs can all be repeated.

mod checkpoints;
mod collection;
mod commit;
mod events;
mod leases;
mod migrate;
mod objects;
mod open;
mod pins;
mod queue;
mod removal;
mod replicas;
mod runs;
mod sandboxes;
mod schedules;
mod sessions;
mod signal;
mod sql;
mod takeovers;
mod tally;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use cairn_shared::{Failure, Reason};
pub use checkpoints::{CheckpointRef, NewCheckpoint, StoredCheckpoint};
pub use collection::{Sweep, Swept};
pub use commit::{Commit, Completion};
pub use events::Progress;
pub use leases::{Claimed, Lease, Reach};
pub use objects::{Location, Pack};
pub use pins::{Pin, PinScope};
pub use replicas::Capability;
pub use runs::{NewRun, StoredRun};
pub use sandboxes::{NewSandbox, StoredSandbox};
pub use schedules::{Due, LockedSchedule, StoredSchedule};
pub use sessions::{NewSession, StoredSession};
pub use signal::{Signal, Subscription};
pub use sql::signed;
use sql::{Connection, Query, Row, bounded, sql};
use sqlx::{PgPool, Postgres, Sqlite, SqlitePool, Transaction};
pub use takeovers::Crashes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// How long a turn waits for a database that is down before it leaves the session to its next owner.
const PATIENCE: Duration = Duration::from_secs(600);

/// One replica's connection to the database. Clones share it.
#[derive(Clone)]
pub struct Database {
    pools: Pools,
    /// New at every start.
    replica: i64,
    lease: Duration,
    /// How many connections this handle and its clones may use at once. `None` for all.
    share: Option<Arc<Semaphore>>,
    local: Arc<Local>,
}

/// What a replica keeps in its own memory.
#[derive(Default)]
struct Local {
    subscribers: signal::Subscribers,
    queued: tally::Tally,
    held_bytes: tally::Tally,
}

#[derive(Clone)]
enum Pools {
    Postgres(PgPool),
    /// Writers queue for one connection, which is fairer than SQLite's own sleeping and retrying.
    Sqlite {
        readers: SqlitePool,
        writer: SqlitePool,
    },
}

/// Rolls back when dropped.
struct Tx {
    inner: Transactions,
    signals: Vec<Signal>,
    db: Database,
    permit: Option<OwnedSemaphorePermit>,
}

enum Transactions {
    Postgres(Transaction<'static, Postgres>),
    Sqlite(Transaction<'static, Sqlite>),
}

impl Database {
    pub async fn now(&self) -> Result<crate::time::Millis, Failure> {
        one(self.read(sql!("SELECT {now} AS now")).await?)?.get("now")
    }

    /// Waits until this handle may use another connection.
    async fn permit(&self) -> Result<Option<OwnedSemaphorePermit>, Failure> {
        let Some(share) = self.share.clone() else { return Ok(None) };
        bounded(async { Ok(share.acquire_owned().await.ok()) }).await
    }

    async fn read(&self, query: Query) -> Result<Vec<Row>, Failure> {
        let _permit = self.permit().await?;
        match &self.pools {
            Pools::Postgres(pool) => Connection::Postgres(&mut *bounded(pool.acquire()).await?).fetch(query).await,
            Pools::Sqlite { readers, .. } => {
                Connection::Sqlite(&mut *bounded(readers.acquire()).await?).fetch(query).await
            }
        }
    }

    /// One statement as its own transaction.
    async fn write(&self, query: Query) -> Result<Vec<Row>, Failure> {
        match &self.pools {
            Pools::Postgres(_) => self.read(query).await,
            Pools::Sqlite { writer, .. } => {
                let _permit = self.permit().await?;
                Connection::Sqlite(&mut *bounded(writer.acquire()).await?).fetch(query).await
            }
        }
    }

    async fn begin(&self) -> Result<Tx, Failure> {
        let permit = self.permit().await?;
        let inner = match &self.pools {
            Pools::Postgres(pool) => Transactions::Postgres(bounded(pool.begin()).await?),
            Pools::Sqlite { writer, .. } => Transactions::Sqlite(bounded(writer.begin_with("BEGIN IMMEDIATE")).await?),
        };
        Ok(Tx { inner, signals: Vec::new(), db: self.clone(), permit })
    }
}

impl Tx {
    async fn run(&mut self, query: Query) -> Result<Vec<Row>, Failure> {
        match &mut self.inner {
            Transactions::Postgres(tx) => Connection::Postgres(tx).fetch(query).await,
            Transactions::Sqlite(tx) => Connection::Sqlite(tx).fetch(query).await,
        }
    }

    /// Sent if and when the transaction commits.
    fn signal(&mut self, signal: Signal) {
        if !self.signals.contains(&signal) {
            self.signals.push(signal);
        }
    }

    async fn commit(self) -> Result<(), Failure> {
        match self.inner {
            Transactions::Postgres(tx) => bounded(tx.commit()).await?,
            Transactions::Sqlite(tx) => bounded(tx.commit()).await?,
        }
        drop(self.permit);
        self.db.announce(self.signals).await;
        Ok(())
    }
}

/// Repeats a repeatable operation while the database is down.
pub async fn persist<T, F>(mut operation: impl FnMut() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let (started, mut failures) = (Instant::now(), 0);
    loop {
        match operation().await {
            Err(failure) if failure.reason == Reason::DatabaseUnavailable && started.elapsed() < PATIENCE => {
                if failures == 0 {
                    tracing::warn!(%failure, "waiting for the database");
                }
                failures += 1;
                tokio::time::sleep(crate::time::backoff(failures)).await;
            }
            result => return result,
        }
    }
}

fn one(mut rows: Vec<Row>) -> Result<Row, Failure> {
    rows.pop().ok_or_else(|| Failure::internal("a row that must exist is missing"))
}

fn each<T>(rows: &[Row], convert: impl Fn(&Row) -> Result<T, Failure>) -> Result<Vec<T>, Failure> {
    rows.iter().map(convert).collect()
}

fn new_id() -> i64 {
    rand::random_range(1..i64::MAX)
}
