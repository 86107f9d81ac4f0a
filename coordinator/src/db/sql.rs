//! One way to run a query on SQLite and on Postgres.
//!
//! A query may use `{now}`, `{lock}` and `{skip_locked}`, which is all that differs between the two. SQLite needs no
//! row locks, because it has one writer at a time.

use std::borrow::Cow;
use std::fmt::Write;
use std::time::Duration;

use cairn_shared::failure::chain;
use cairn_shared::format::Digest;
use cairn_shared::{Failure, Reason};
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Decode, PgConnection, Postgres, Row as _, Sqlite, SqliteConnection, Type};

use crate::name::Name;

/// No query should come near this. It ends the wait for a server that has silently gone.
const QUERY_TIME: Duration = Duration::from_secs(60);

macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::db::sql::Query { text: $text.into(), values: vec![$($value.into()),*] }
    };
}
pub(super) use sql;

pub(super) struct Query {
    pub text: Cow<'static, str>,
    pub values: Vec<Value>,
}

#[derive(Clone)]
pub(super) enum Value {
    Integer(Option<i64>),
    Text(String),
    Bytes(Vec<u8>),
    Flag(bool),
}

pub(super) enum Connection<'a> {
    Postgres(&'a mut PgConnection),
    Sqlite(&'a mut SqliteConnection),
}

pub(super) enum Row {
    Postgres(PgRow),
    Sqlite(SqliteRow),
}

impl Query {
    /// Appends `($n, $n+1, …)`.
    pub fn push_tuple(&mut self, values: impl IntoIterator<Item = Value>) {
        let text = self.text.to_mut();
        let mut separator = '(';
        for value in values {
            self.values.push(value);
            let _ = write!(text, "{separator}${}", self.values.len());
            separator = ',';
        }
        text.push(')');
    }

    /// Appends a list for `IN`, padded to one of a few lengths so that few statements are ever prepared.
    pub fn push_list<T: Copy + Into<Value>>(&mut self, items: &[T]) {
        let padded = items.iter().cycle().take(items.len().next_power_of_two().max(4));
        self.push_tuple(padded.map(|item| (*item).into()));
    }

    /// Splits `rows` over `INSERT … VALUES` statements of a few lengths.
    pub fn inserts<const COLUMNS: usize>(head: &'static str, rows: Vec<[Value; COLUMNS]>) -> Vec<Self> {
        let (mut rows, mut queries) = (rows.into_iter(), Vec::new());
        while rows.len() > 0 {
            let count = [256, 32].into_iter().find(|count| *count <= rows.len()).unwrap_or(rows.len());
            let mut query = sql!(head);
            for (index, row) in rows.by_ref().take(count).enumerate() {
                query.text.to_mut().push(if index == 0 { ' ' } else { ',' });
                query.push_tuple(row);
            }
            queries.push(query);
        }
        queries
    }
}

macro_rules! fetch {
    ($text:expr, $values:expr, $connection:expr, $row:path) => {{
        let mut query = sqlx::query(AssertSqlSafe($text));
        for value in $values {
            query = match value {
                Value::Integer(value) => query.bind(value),
                Value::Text(value) => query.bind(value),
                Value::Bytes(value) => query.bind(value),
                Value::Flag(value) => query.bind(value),
            };
        }
        bounded(query.fetch_all($connection)).await.map(|rows| rows.into_iter().map($row).collect())
    }};
}

impl Connection<'_> {
    pub async fn fetch(self, Query { text, values }: Query) -> Result<Vec<Row>, Failure> {
        let fill = |now, lock, skip| text.replace("{now}", now).replace("{lock}", lock).replace("{skip_locked}", skip);
        match self {
            Self::Postgres(connection) => {
                // Unlike now(), this moves during a transaction, so it is right after waiting for a lock.
                let now = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)";
                fetch!(fill(now, "FOR UPDATE", "FOR UPDATE SKIP LOCKED"), values, connection, Row::Postgres)
            }
            Self::Sqlite(connection) => {
                fetch!(fill("CAST(unixepoch('subsec') * 1000 AS INTEGER)", "", ""), values, connection, Row::Sqlite)
            }
        }
    }
}

impl Row {
    pub fn get<T>(&self, column: &str) -> Result<T, Failure>
    where
        T: for<'r> Decode<'r, Postgres> + for<'r> Decode<'r, Sqlite> + Type<Postgres> + Type<Sqlite>,
    {
        match self {
            Self::Postgres(row) => row.try_get(column),
            Self::Sqlite(row) => row.try_get_unchecked(column),
        }
        .map_err(classify)
    }

    pub fn count(&self, column: &str) -> Result<u64, Failure> {
        u64::try_from(self.get::<i64>(column)?).map_err(Failure::internal)
    }

    pub fn name(&self, column: &str) -> Result<Name, Failure> {
        self.get(column).map(Name::trusted)
    }

    pub fn digest(&self, column: &str) -> Result<Digest, Failure> {
        Digest::try_from(&*self.get::<Vec<u8>>(column)?).map_err(Failure::internal)
    }

    /// NULL reads as an empty message.
    pub fn message<M: prost::Message + Default>(&self, column: &str) -> Result<M, Failure> {
        M::decode(&*self.get::<Option<Vec<u8>>>(column)?.unwrap_or_default()).map_err(Failure::internal)
    }

    /// Like [`Self::message`], but fails if a later release wrote fields that this one would ignore.
    pub fn whole_message<M: prost::Message + Default>(&self, column: &str) -> Result<M, Failure> {
        let stored = self.get::<Vec<u8>>(column)?;
        let message = M::decode(&*stored).map_err(Failure::internal)?;
        if message.encoded_len() < stored.len() {
            return Err(Reason::UpgradeUnfinished.because("it has a field that this release does not know"));
        }
        Ok(message)
    }

    pub fn json<T: serde::de::DeserializeOwned>(&self, column: &str) -> Result<T, Failure> {
        serde_json::from_str(&self.get::<String>(column)?).map_err(Failure::internal)
    }
}

pub(super) async fn bounded<T>(work: impl Future<Output = Result<T, sqlx::Error>>) -> Result<T, Failure> {
    let timed_out = |_| Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into()));
    tokio::time::timeout(QUERY_TIME, work).await.unwrap_or_else(timed_out).map_err(classify)
}

/// `database_unavailable` is for all that trying again may mend. The outcome of a write is then unknown.
pub(super) fn classify(error: sqlx::Error) -> Failure {
    let may_heal = match &error {
        sqlx::Error::Database(error) => match error.try_downcast_ref::<sqlx::postgres::PgDatabaseError>() {
            // Connection, idle transaction, authorisation, no such database, deadlock, resources, shutdown, I/O.
            Some(error) => ["08", "25", "28", "3D", "40", "53", "57", "58"].iter().any(|c| error.code().starts_with(c)),
            // Busy, locked, out of memory, read-only, I/O, full, cannot open.
            None => {
                let code = error.code().and_then(|code| code.parse::<u32>().ok());
                code.is_some_and(|code| [5, 6, 7, 8, 10, 13, 14].contains(&(code & 0xff)))
            }
        },
        sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_) | sqlx::Error::PoolTimedOut => true,
        _ => false,
    };
    if may_heal {
        Reason::DatabaseUnavailable
            .because(format!("cannot use the database: {}; check that it is running and has space", chain(&error)))
    } else {
        Failure::internal(format!("database: {}", chain(&error)))
    }
}

macro_rules! values {
    ($($type:ty => |$value:ident| $conversion:expr;)*) => {$(
        impl From<$type> for Value {
            fn from($value: $type) -> Self {
                $conversion
            }
        }
    )*};
}

values! {
    i64 => |value| Self::Integer(Some(value));
    u64 => |value| Self::Integer(Some(signed(value)));
    usize => |value| (value as u64).into();
    Option<i64> => |value| Self::Integer(value);
    Duration => |value| crate::time::millis(value).into();
    bool => |value| Self::Flag(value);
    String => |value| Self::Text(value);
    &str => |value| Self::Text(value.to_owned());
    &Name => |value| value.as_str().into();
    Vec<u8> => |value| Self::Bytes(value);
    &[u8] => |value| Self::Bytes(value.to_vec());
    Digest => |value| Self::Bytes(value.0.to_vec());
}

/// A count as SQL and the API take it.
pub fn signed(count: u64) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}
