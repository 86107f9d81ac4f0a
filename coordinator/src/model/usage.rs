//! What model requests use and cost, and the caps on that.

use std::fmt;
use std::ops::AddAssign;
use std::time::SystemTime;

use cairn_shared::turn::{StopReason, Usage};
use jiff::civil::Date;
use jiff::{Timestamp, ToSpan};
use serde::{Deserialize, Serialize};

use crate::model::{Name, Number};
use crate::support::time::{self, Millis};

const DAY_MILLIS: Millis = 24 * 3600 * 1000;
const FIRST_DATE: Date = jiff::civil::date(1970, 1, 1);

/// In billionths of a US dollar, so that sums are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money(pub i64);

/// A day in UTC, counted from 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Day(pub i64);

/// The tokens of one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    /// Input that was neither read from the cache nor written to it.
    pub input: i64,
    pub output: i64,
    pub cache_read: i64,
    pub cache_write: i64,
    /// The part of `cache_write` that is kept for an hour, which costs more.
    pub cache_write_1h: i64,
}

/// The sum of any number of requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    pub requests: i64,
    pub estimated_requests: i64,
    pub unpriced_requests: i64,
    pub input_tokens: i64,
    pub output_tokens: i64,
    pub cache_read_tokens: i64,
    pub cache_write_tokens: i64,
    pub cost: Money,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsageGrouping {
    Owner,
    Agent,
    Session,
    Day,
    Model,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cap {
    pub usd: f64,
    pub period: Period,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    Day,
    /// From Monday.
    Week,
    Month,
}

/// A cap, with what has been spent against it in its current period.
#[derive(Clone, Debug)]
pub struct CapStanding {
    /// `None` for the deployment's cap.
    pub payer: Option<Name>,
    pub cap: Cap,
    pub spent: Money,
    pub today: Day,
}

/// Why the gateway has stopped a turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReachedLimit {
    pub stop_reason: StopReason,
    pub message: String,
}

impl Money {
    #[allow(clippy::cast_possible_truncation, reason = "the cast saturates")]
    pub fn from_usd(usd: f64) -> Self {
        Self((usd * 1e9).round() as i64)
    }

    pub fn usd(self) -> f64 {
        self.0 as f64 / 1e9
    }
}

impl fmt::Display for Money {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "${:.*}", if self.usd() < 0.1 { 4 } else { 2 }, self.usd())
    }
}

impl Number for Money {
    fn new(value: i64) -> Self {
        Self(value)
    }

    fn get(self) -> i64 {
        self.0
    }
}

impl Day {
    pub fn of(time: Millis) -> Self {
        Self(time.div_euclid(DAY_MILLIS))
    }

    pub fn start(self) -> SystemTime {
        time::at(self.0.saturating_mul(DAY_MILLIS))
    }

    pub fn date(self) -> Date {
        FIRST_DATE.saturating_add(self.0.clamp(0, 2_000_000).days())
    }
}

impl Number for Day {
    fn new(value: i64) -> Self {
        Self(value)
    }

    fn get(self) -> i64 {
        self.0
    }
}

impl Period {
    /// The first day of the period that `day` is in, and that of the next.
    pub fn around(self, day: Day) -> (Day, Day) {
        let date = day.date();
        let (passed, length) = match self {
            Self::Day => (0, 1),
            Self::Week => (date.weekday().to_monday_zero_offset(), 7),
            Self::Month => (date.day() - 1, date.days_in_month()),
        };
        let first = day.0 - i64::from(passed);
        (Day(first), Day(first + i64::from(length)))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
        }
    }
}

impl Tokens {
    pub fn all_input(&self) -> i64 {
        self.input + self.cache_read + self.cache_write
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.estimated_requests += other.estimated_requests;
        self.unpriced_requests += other.unpriced_requests;
        self.input_tokens += other.input_tokens;
        self.output_tokens += other.output_tokens;
        self.cache_read_tokens += other.cache_read_tokens;
        self.cache_write_tokens += other.cache_write_tokens;
        self.cost.0 = self.cost.0.saturating_add(other.cost.0);
    }
}

impl From<Amounts> for Usage {
    fn from(amounts: Amounts) -> Self {
        Self {
            input_tokens: amounts.input_tokens,
            output_tokens: amounts.output_tokens,
            cache_read_tokens: amounts.cache_read_tokens,
            cache_write_tokens: amounts.cache_write_tokens,
            cost_usd: Some(amounts.cost.usd()),
            requests: amounts.requests,
            estimated_requests: amounts.estimated_requests,
            unpriced_requests: amounts.unpriced_requests,
        }
    }
}

impl CapStanding {
    pub fn limit(&self) -> Money {
        Money::from_usd(self.cap.usd)
    }

    pub fn has_reached(&self, percent: u32) -> bool {
        i128::from(self.spent.0) * 100 >= i128::from(self.limit().0) * i128::from(percent)
    }

    pub fn is_capped(&self) -> bool {
        self.has_reached(100)
    }

    pub fn resets_at(&self) -> SystemTime {
        self.cap.period.around(self.today).1.start()
    }
}

impl fmt::Display for CapStanding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = self.payer.as_ref().map_or("the deployment", Name::as_str);
        let (spent, limit, period) = (self.spent, self.limit(), self.cap.period.name());
        let reset = Timestamp::try_from(self.resets_at()).unwrap_or(Timestamp::MAX);
        write!(formatter, "{who} has spent {spent} of a cap of {limit} a {period}, which resets at {reset}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_follow_the_calendar() {
        let day = |text: &str| Day::of(text.parse::<Timestamp>().unwrap().as_millisecond());
        for (period, time, first, next) in [
            (Period::Day, "2026-12-31T23:59:59Z", "2026-12-31", "2027-01-01"),
            (Period::Week, "2027-01-03T12:00:00Z", "2026-12-28", "2027-01-04"),
            (Period::Week, "2027-01-04T00:00:00Z", "2027-01-04", "2027-01-11"),
            (Period::Month, "2028-02-29T00:30:00+01:00", "2028-02-01", "2028-03-01"),
        ] {
            let (from, to) = period.around(day(time));
            assert_eq!([from, to].map(|day| day.date().to_string()), [first, next]);
        }
    }
}
