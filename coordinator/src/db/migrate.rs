//! Brings the schema up to date, while replicas of the last release go on serving.
//!
//! docs/upgrades.md has the rules that a migration must follow.

use std::borrow::Cow;
use std::time::Duration;

use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection, SqlSafeStr, SqlitePool};
use tokio::time::Instant;

use super::sql::{classify, with_timeout};
use super::{Database, sql};
use crate::db::{DbError, DbErrorKind};
use crate::support::backoff::Backoff;
use crate::support::error::ErrorKind;

/// Never edit or reorder these: the database records a checksum of each.
const MIGRATIONS: [(&str, &str); 20] = [
    ("initial", include_str!("../../migrations/0001_initial.sql")),
    ("additive: capabilities", include_str!("../../migrations/0002_capabilities.sql")),
    ("additive: narrow pins", include_str!("../../migrations/0003_narrow_pins.sql")),
    ("additive: reuses", include_str!("../../migrations/0004_reuses.sql")),
    ("additive: takeovers", include_str!("../../migrations/0005_takeovers.sql")),
    ("additive: previous agent", include_str!("../../migrations/0006_previous_agent.sql")),
    ("additive: retired sandboxes", include_str!("../../migrations/0007_retired_sandboxes.sql")),
    ("additive: requests", include_str!("../../migrations/0008_requests.sql")),
    ("additive: salvages", include_str!("../../migrations/0009_salvages.sql")),
    ("additive: publications", include_str!("../../migrations/0010_publications.sql")),
    ("additive: bases", include_str!("../../migrations/0011_bases.sql")),
    ("additive: layers", include_str!("../../migrations/0012_layers.sql")),
    ("additive: run search", include_str!("../../migrations/0013_run_search.sql")),
    ("additive: payers", include_str!("../../migrations/0014_payers.sql")),
    ("additive: shares", include_str!("../../migrations/0015_shares.sql")),
    ("additive: usage", include_str!("../../migrations/0016_usage.sql")),
    ("additive: audit and webhooks", include_str!("../../migrations/0017_audit_and_webhooks.sql")),
    ("additive: reloads", include_str!("../../migrations/0018_reloads.sql")),
    ("additive: scheduled publishing", include_str!("../../migrations/0019_scheduled_publishing.sql")),
    ("additive: sign-ins", include_str!("../../migrations/0020_sign_ins.sql")),
];
/// A migration that waits for a table's lock blocks all other queries of that table, so it gives up soon and retries.
/// The timeout is below Postgres's usual `deadlock_timeout`, so that a serving replica is never a deadlock's victim.
const LOCK_TIMEOUT: &str = "SET lock_timeout = '500ms'";
const LOCK_NOT_AVAILABLE: &str = "55P03";
const INSUFFICIENT_PRIVILEGE: &str = "42501";
const RETRY_FOR: Duration = Duration::from_secs(600);

/// Migrates a Postgres database. The migrator takes an advisory lock, so replicas that start together go one by one.
pub(super) async fn postgres(options: &PgConnectOptions) -> Result<(), DbError> {
    let (started, mut backoff) = (Instant::now(), None);
    loop {
        let mut connection = with_timeout(options.connect()).await?;
        with_timeout(sqlx::raw_sql(LOCK_TIMEOUT).execute(&mut connection)).await?;
        let migrated = migrator().run(&mut connection).await;
        let closed = with_timeout(connection.close()).await;
        if migrated.as_ref().is_err_and(|error| has_code(error, INSUFFICIENT_PRIVILEGE)) {
            let user = options.get_username();
            return migrated.map_err(|error| {
                DbErrorKind::Misconfigured
                    .because(format!("{user} may not make or change Cairn's tables"))
                    .caused_by(error)
                    .with_remedy(format!(
                        "in that database, have its owner run: GRANT CREATE, USAGE ON SCHEMA public TO \"{user}\""
                    ))
            });
        }
        if !migrated.as_ref().is_err_and(|error| has_code(error, LOCK_NOT_AVAILABLE)) {
            return migrated.map_err(explain).and(closed);
        }
        if started.elapsed() > RETRY_FOR {
            return Err(DbErrorKind::Unavailable.because(
                "the schema cannot be migrated, because another connection has held a lock for 10 minutes; \
                 end it, or wait for it if it is a backup",
            ));
        }
        if backoff.is_none() {
            tracing::info!("waiting for a lock, to migrate the database");
        }
        backoff.get_or_insert_with(Backoff::default).wait().await;
    }
}

pub(super) async fn sqlite(writer: &SqlitePool) -> Result<(), DbError> {
    migrator().run(writer).await.map_err(explain)
}

impl Database {
    /// Fails if a later release has applied a migration that is not marked `additive:`.
    pub(super) async fn require_usable_schema(&self) -> Result<(), DbError> {
        let select = "SELECT version FROM _sqlx_migrations WHERE version > $1 AND description NOT LIKE 'additive:%'";
        let Some(unusable) = self.read(sql!(select, MIGRATIONS.len())).await?.pop() else { return Ok(()) };
        Err(DbErrorKind::SchemaTooNew.because(format!(
            "the database has schema version {} and this binary knows only up to {}; upgrade cairn",
            unusable.get::<i64>("version")?,
            MIGRATIONS.len()
        )))
    }
}

fn migrator() -> Migrator {
    let migration = |(version, (name, text)): (i64, (&'static str, &'static str))| {
        Migration::new(version, Cow::Borrowed(name), MigrationType::Simple, text.into_sql_str(), false)
    };
    let mut migrator = Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect());
    migrator.set_ignore_missing(true);
    migrator
}

fn has_code(error: &MigrateError, wanted: &str) -> bool {
    let (MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _)) = error else { return false };
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == wanted)
}

fn explain(error: MigrateError) -> DbError {
    match error {
        MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => classify(error),
        error => DbErrorKind::Internal.because("cannot migrate the database").caused_by(error),
    }
}
