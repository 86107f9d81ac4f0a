//! Connects to the database.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgConnection, PgPoolOptions};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Row};
use tokio::sync::Semaphore;

use super::sql::with_timeout;
use super::{Database, Pools, migrate, new_id};
use crate::config::Config;
use crate::db::{DbError, DbErrorKind};
use crate::support::error::ErrorKind;

const SQLITE_FILE: &str = "cairn.db";
const PREPARED_STATEMENTS: usize = 256;
const POSTGRES_CONNECTIONS: u32 = 16;
const SQLITE_READERS: u32 = 6;

impl Database {
    pub async fn open(config: &Config) -> Result<Self, DbError> {
        let pools = match &config.database {
            Some(url) => postgres(url, config.lease.0).await?,
            None => sqlite(&config.data_dir).await?,
        };
        let db = Self {
            pools,
            replica: new_id(),
            lease: config.lease.0,
            connection_limit: None,
            actor: None,
            local: Arc::default(),
        };
        db.require_usable_schema().await?;
        Ok(db)
    }

    /// A handle for work that clients ask for. It and its clones use at most half of the connections, so turns always
    /// find one, and only a few clients are ever ahead of a turn in the queue for SQLite's writer.
    pub fn for_clients(&self) -> Self {
        let connections = if matches!(self.pools, Pools::Postgres(_)) { POSTGRES_CONNECTIONS } else { SQLITE_READERS };
        self.with_connection_limit(connections as usize / 2)
    }

    /// A handle that, with its clones, uses at most one connection at a time.
    pub fn with_one_connection(&self) -> Self {
        self.with_connection_limit(1)
    }

    fn with_connection_limit(&self, connections: usize) -> Self {
        Self { connection_limit: Some(Arc::new(Semaphore::new(connections))), ..self.clone() }
    }
}

async fn postgres(url: &str, lease: Duration) -> Result<Pools, DbError> {
    let options: PgConnectOptions = url.parse().map_err(|error: sqlx::Error| {
        DbErrorKind::Misconfigured.because("database is not a valid Postgres URL").caused_by(error)
    })?;
    // PgBouncer refuses a connection that sets `extra_float_digits`, which only matters to floats sent as text.
    let options =
        options.disable_statement_logging().statement_cache_capacity(PREPARED_STATEMENTS).extra_float_digits(None);
    require_own_sessions(&options).await?;
    migrate::postgres(&options).await?;

    // The idle timeout frees the row locks of a frozen replica. The planner's settings make it use the index that each
    // query was written for, even while stale statistics say that a table is empty.
    let settings = format!(
        "SET idle_in_transaction_session_timeout = {}; SET default_transaction_isolation = 'read committed';
         SET enable_seqscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan",
        lease.clamp(Duration::from_secs(2), Duration::from_secs(60)).as_millis()
    );
    let pool = PgPoolOptions::new()
        .max_connections(POSTGRES_CONNECTIONS)
        .acquire_timeout(Duration::from_secs(10))
        .test_before_acquire(false)
        .before_acquire(|connection, history| {
            Box::pin(
                async move { Ok(history.idle_for < Duration::from_millis(500) || connection.ping().await.is_ok()) },
            )
        })
        .after_connect(move |connection, _| {
            let settings = AssertSqlSafe(settings.clone());
            Box::pin(async move { sqlx::raw_sql(settings).execute(connection).await.map(drop) })
        });
    Ok(Pools::Postgres(pool.connect_lazy_with(options)))
}

/// Fails behind a pooler that lends a connection's session to others between transactions. Cairn keeps settings,
/// prepared statements, `LISTEN` and the migration's lock in its sessions.
async fn require_own_sessions(options: &PgConnectOptions) -> Result<(), DbError> {
    let (mut ours, mut other) = (with_timeout(options.connect()).await?, with_timeout(options.connect()).await?);
    let before = backend(&mut ours, "SELECT pg_backend_pid()").await?;
    let others = backend(&mut other, "BEGIN; SELECT pg_backend_pid()").await?;
    let is_own = others != before && backend(&mut ours, "SELECT pg_backend_pid()").await? == before;
    with_timeout(sqlx::raw_sql("ROLLBACK").execute(&mut other)).await?;
    with_timeout(async { ours.close().await.and(other.close().await) }).await?;
    is_own.then_some(()).ok_or_else(|| {
        DbErrorKind::Misconfigured
            .because("the database is behind a pooler in transaction mode, such as PgBouncer, which Cairn cannot use")
            .with_remedy("set its pool_mode to session, or connect to Postgres directly")
    })
}

async fn backend(connection: &mut PgConnection, query: &'static str) -> Result<i32, DbError> {
    with_timeout(async {
        sqlx::raw_sql(query).fetch_all(connection).await?.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)
    })
    .await
}

async fn sqlite(data_dir: &Path) -> Result<Pools, DbError> {
    // The file holds prompts and sandbox keys. SQLite gives its journal the same mode.
    let path = data_dir.join(SQLITE_FILE);
    let create = async {
        tokio::fs::DirBuilder::new().recursive(true).mode(0o700).create(data_dir).await?;
        match tokio::fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path).await {
            Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
            Err(_) => Ok(()),
            Ok(file) => {
                drop(file.into_std().await);
                Ok(())
            }
        }
    };
    create.await.map_err(|error: std::io::Error| {
        DbErrorKind::Unavailable
            .because(format!("cannot create {}", path.display()))
            .caused_by(error)
            .with_remedy("check data_dir")
    })?;

    let options = SqliteConnectOptions::new()
        .filename(path)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        .statement_cache_capacity(PREPARED_STATEMENTS)
        .disable_statement_logging();
    let pool = |connections| SqlitePoolOptions::new().max_connections(connections).test_before_acquire(false);
    let writer = with_timeout(pool(1).connect_with(options.clone().pragma("cache_size", "-32768"))).await?;
    migrate::sqlite(&writer).await?;
    Ok(Pools::Sqlite { readers: pool(SQLITE_READERS).connect_lazy_with(options), writer })
}
