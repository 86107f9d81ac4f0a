//! Adds up recorded usage. It reads sums that are kept by day, so its cost does not grow with the number of runs.

use super::usage::{amounts, sums};
use super::{Database, Query, each, one, sql};
use crate::db::DbError;
use crate::model::{Amounts, Day, Name, UsageGrouping};

pub struct UsageQuery {
    /// `None` for everybody's.
    pub payer: Option<Name>,
    pub first_day: Day,
    pub last_day: Day,
}

impl Database {
    /// A page of groups, in the order of their keys. A day's key is its number.
    pub async fn usage_groups(
        &self,
        asked: &UsageQuery,
        grouping: UsageGrouping,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<(String, Amounts)>, DbError> {
        let (table, column) = match grouping {
            UsageGrouping::Owner => ("daily_usage", "payer"),
            UsageGrouping::Agent => ("daily_usage", "agent"),
            UsageGrouping::Model => ("daily_usage", "model"),
            UsageGrouping::Day => ("daily_usage", "day"),
            UsageGrouping::Session => ("session_usage", "session"),
        };
        let mut query = select(&format!("CAST({column} AS TEXT) AS key, {} FROM {table}", sums()), asked);
        let after = match after {
            Some(day) if grouping == UsageGrouping::Day => Some(query.bind(day.parse().unwrap_or(i64::MAX))),
            other => other.map(|key| query.bind(key)),
        };
        let (rest, limit) = (after.map(|key| format!("AND {column} > {key}")).unwrap_or_default(), query.bind(limit));
        query.text.to_mut().push_str(&format!(" {rest} GROUP BY {column} ORDER BY {column} LIMIT {limit}"));
        each(&self.read(query).await?, |row| Ok((row.get("key")?, amounts(row)?)))
    }

    pub async fn usage_total(&self, asked: &UsageQuery) -> Result<Amounts, DbError> {
        amounts(&one(self.read(select(&format!("{} FROM daily_usage", sums()), asked)).await?)?)
    }
}

fn select(what: &str, UsageQuery { payer, first_day, last_day }: &UsageQuery) -> Query {
    let mut query = sql!(format!("SELECT {what} WHERE day BETWEEN $1 AND $2"), *first_day, *last_day);
    if let Some(payer) = payer {
        query.values.push(payer.into());
        query.text += " AND payer = $3";
    }
    query
}
