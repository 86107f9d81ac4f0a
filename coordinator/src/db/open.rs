//! Connects, and brings the schema up to date.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::{Failure, Reason};
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqlSafeStr};
use tokio::sync::broadcast;
use tokio_util::task::AbortOnDropHandle;

use super::sql::{bounded, classify};
use super::{Database, Pools, new_id, signal};
use crate::config::Config;

/// Append only: the database records a checksum of each.
const MIGRATIONS: [(&str, &str); 1] = [("initial", include_str!("../../migrations/0001_initial.sql"))];
const SQLITE_FILE: &str = "cairn.db";
const PREPARED_STATEMENTS: usize = 256;

impl Database {
    pub async fn open(config: &Config) -> Result<Self, Failure> {
        let pools = match &config.database {
            Some(url) => postgres(url, config.lease.0).await?,
            None => sqlite(&config.data_dir).await?,
        };
        let (replica, signals) = (new_id(), broadcast::Sender::new(1024));
        let relay = match &pools {
            Pools::Postgres(pool) => Some(tokio::spawn(signal::relay(pool.clone(), replica, signals.clone()))),
            Pools::Sqlite { .. } => None,
        };
        let _relay = relay.map(|task| Arc::new(AbortOnDropHandle::new(task)));
        Ok(Self { pools, replica, lease: config.lease.0, signals, _relay })
    }
}

async fn postgres(url: &str, lease: Duration) -> Result<Pools, Failure> {
    let options: PgConnectOptions = url
        .parse()
        .map_err(|error| Reason::ConfigInvalid.because(format!("database is not a valid Postgres URL: {error}")))?;
    let options = options.disable_statement_logging().statement_cache_capacity(PREPARED_STATEMENTS);

    // The migrator holds an advisory lock, so replicas that start together take turns.
    let mut connection = bounded(options.connect()).await?;
    migrator().run(&mut connection).await.map_err(migration_failure)?;
    bounded(connection.close()).await?;

    // A frozen replica must not keep its row locks. And every query here is meant for an index, even when the
    // statistics still say that a table is empty.
    let settings = format!(
        "SET idle_in_transaction_session_timeout = {}; SET default_transaction_isolation = 'read committed';
         SET enable_seqscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan",
        lease.clamp(Duration::from_secs(2), Duration::from_secs(60)).as_millis()
    );
    let pool = PgPoolOptions::new()
        .max_connections(16)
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

async fn sqlite(data_dir: &Path) -> Result<Pools, Failure> {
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
    create.await.map_err(|error| {
        Reason::DatabaseUnavailable.because(format!("cannot create {}: {error}; check data_dir", path.display()))
    })?;

    let options = SqliteConnectOptions::new()
        .filename(path)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        .statement_cache_capacity(PREPARED_STATEMENTS)
        .disable_statement_logging();
    let pool = |connections| SqlitePoolOptions::new().max_connections(connections).test_before_acquire(false);
    let writer = bounded(pool(1).connect_with(options.clone().pragma("cache_size", "-32768"))).await?;
    migrator().run(&writer).await.map_err(migration_failure)?;
    Ok(Pools::Sqlite { readers: pool(4).connect_lazy_with(options), writer })
}

fn migrator() -> Migrator {
    let migration = |(version, (name, text)): (i64, (&'static str, &'static str))| {
        Migration::new(version, Cow::Borrowed(name), MigrationType::Simple, text.into_sql_str(), false)
    };
    Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect())
}

fn migration_failure(error: MigrateError) -> Failure {
    match error {
        MigrateError::VersionMissing(version) => Reason::DatabaseTooNew.because(format!(
            "the database has schema version {version} and this binary knows only up to {}; upgrade cairn",
            MIGRATIONS.len()
        )),
        MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => classify(error),
        error => Failure::internal(format!("cannot migrate the database: {error}")),
    }
}
