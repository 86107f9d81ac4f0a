//! One way to run a query on SQLite and on Postgres.
//!
//! A query may use `{now}`, `{lock}`, `{skip_locked}` and `{keep}`, which is all that differs between the two. `{keep}`
//! stops a row from being deleted, so that another may refer to it. SQLite needs no row locks, because it has one writer
//! at a time.

use std::borrow::Cow;
use std::fmt::Write;
use std::time::Duration;

use cairn_shared::format::Digest;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Decode, PgConnection, Postgres, Row as _, Sqlite, SqliteConnection, Type};

use crate::db::{DbError, DbErrorKind};
use crate::model::{Name, Number};
use crate::support::error::ErrorKind;

/// Far longer than any query should take. It ends the wait for a server that vanished without closing the connection.
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);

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
    /// Adds a value, and returns the `$n` that stands for it.
    pub fn bind(&mut self, value: impl Into<Value>) -> String {
        self.values.push(value.into());
        format!("${}", self.values.len())
    }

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

    /// Splits `rows` over `INSERT … VALUES` statements of only a few lengths, so that few are ever prepared.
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
        with_timeout(query.fetch_all($connection)).await.map(|rows| rows.into_iter().map($row).collect())
    }};
}

impl Connection<'_> {
    pub async fn fetch(self, Query { text, values }: Query) -> Result<Vec<Row>, DbError> {
        let fill = |now, [lock, skip, keep]: [&str; 3]| {
            text.replace("{now}", now).replace("{lock}", lock).replace("{skip_locked}", skip).replace("{keep}", keep)
        };
        match self {
            Self::Postgres(connection) => {
                // Unlike now(), this moves during a transaction, so it is right after waiting for a lock.
                let now = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)";
                let locks = ["FOR UPDATE", "FOR UPDATE SKIP LOCKED", "FOR KEY SHARE"];
                fetch!(fill(now, locks), values, connection, Row::Postgres)
            }
            Self::Sqlite(connection) => {
                fetch!(fill("CAST(unixepoch('subsec') * 1000 AS INTEGER)", [""; 3]), values, connection, Row::Sqlite)
            }
        }
    }
}

/// A type that a column can be read as.
pub(super) trait Column: Sized {
    fn read(row: &Row, column: &str) -> Result<Self, DbError>;
}

macro_rules! columns {
    ($($type:ty),*) => {$(
        impl Column for $type {
            fn read(row: &Row, column: &str) -> Result<Self, DbError> {
                row.decode(column)
            }
        }
    )*};
}

columns!(i64, bool, String, Vec<u8>, Option<i64>, Option<String>, Option<Vec<u8>>);

impl<T: Number> Column for T {
    fn read(row: &Row, column: &str) -> Result<Self, DbError> {
        row.decode(column).map(T::new)
    }
}

impl<T: Number> Column for Option<T> {
    fn read(row: &Row, column: &str) -> Result<Self, DbError> {
        Ok(row.decode::<Option<i64>>(column)?.map(T::new))
    }
}

impl Row {
    pub fn get<T: Column>(&self, column: &str) -> Result<T, DbError> {
        T::read(self, column)
    }

    fn decode<T>(&self, column: &str) -> Result<T, DbError>
    where
        T: for<'r> Decode<'r, Postgres> + for<'r> Decode<'r, Sqlite> + Type<Postgres> + Type<Sqlite>,
    {
        match self {
            Self::Postgres(row) => row.try_get(column),
            Self::Sqlite(row) => row.try_get_unchecked(column),
        }
        .map_err(classify)
    }

    pub fn count(&self, column: &str) -> Result<u64, DbError> {
        u64::try_from(self.get::<i64>(column)?).map_err(DbError::internal)
    }

    pub fn name(&self, column: &str) -> Result<Name, DbError> {
        self.get(column).map(Name::trusted)
    }

    /// A name that is stored as '' where there is none.
    pub fn optional_name(&self, column: &str) -> Result<Option<Name>, DbError> {
        Ok(Some(self.get::<String>(column)?).filter(|name| !name.is_empty()).map(Name::trusted))
    }

    pub fn digest(&self, column: &str) -> Result<Digest, DbError> {
        Digest::try_from(&*self.get::<Vec<u8>>(column)?).map_err(DbError::internal)
    }

    pub fn json<T: serde::de::DeserializeOwned>(&self, column: &str) -> Result<T, DbError> {
        serde_json::from_str(&self.get::<String>(column)?).map_err(DbError::internal)
    }
}

pub(super) async fn with_timeout<T>(work: impl Future<Output = Result<T, sqlx::Error>>) -> Result<T, DbError> {
    let timed_out = |_| Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into()));
    tokio::time::timeout(QUERY_TIMEOUT, work).await.unwrap_or_else(timed_out).map_err(classify)
}

/// Converts a driver's error. One that a retry may cure becomes `Unavailable`, and any other `Internal`.
pub(super) fn classify(error: sqlx::Error) -> DbError {
    let is_transient = match &error {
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
    if is_transient {
        DbErrorKind::Unavailable
            .because("cannot use the database")
            .caused_by(error)
            .with_remedy("check that it is running and has space")
    } else {
        DbErrorKind::Internal.because("a query failed").caused_by(error)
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
    Duration => |value| crate::support::time::millis(value).into();
    bool => |value| Self::Flag(value);
    String => |value| Self::Text(value);
    &str => |value| Self::Text(value.to_owned());
    &Name => |value| value.as_str().into();
    Option<&Name> => |value| value.map_or("", Name::as_str).into();
    Vec<u8> => |value| Self::Bytes(value);
    &[u8] => |value| Self::Bytes(value.to_vec());
    Digest => |value| Self::Bytes(value.0.to_vec());
}

impl<T: Number> From<T> for Value {
    fn from(number: T) -> Self {
        Self::Integer(Some(number.get()))
    }
}

impl<T: Number> From<Option<T>> for Value {
    fn from(number: Option<T>) -> Self {
        Self::Integer(number.map(T::get))
    }
}

/// Converts a count to the signed integer that SQL and the API use, saturating.
pub fn signed(count: u64) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}
