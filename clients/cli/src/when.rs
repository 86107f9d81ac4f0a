//! Times and durations on the command line.

use std::time::{Duration, SystemTime};

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use prost_types::Timestamp;

const EXAMPLES: &str =
    "write a duration such as 12h or 7d, a date such as 2027-01-31, or a time such as 2027-01-31T09:00Z";

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text.trim()).map_err(|_| "write a duration with a unit, such as 12h or 30d")
}

/// A duration counts back from now. A date, or a time without an offset, is local.
pub fn past(text: &str) -> Result<Timestamp, &'static str> {
    parse(text, SystemTime::checked_sub, TimeZone::system())
}

/// Like `past`, for usage, whose days are those of UTC.
pub fn past_in_utc(text: &str) -> Result<Timestamp, &'static str> {
    parse(text, SystemTime::checked_sub, TimeZone::UTC)
}

/// Like `past`, but a duration counts forward.
pub fn future(text: &str) -> Result<Timestamp, &'static str> {
    parse(text, SystemTime::checked_add, TimeZone::system())
}

fn parse(
    text: &str,
    shift: fn(&SystemTime, Duration) -> Option<SystemTime>,
    zone: TimeZone,
) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    let relative = || shift(&SystemTime::now(), duration(text).ok()?);
    let local = || zone.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let absolute = text.parse::<jiff::Timestamp>().ok().or_else(local);
    absolute.and_then(|time| SystemTime::try_from(time).ok()).or_else(relative).map(Timestamp::from).ok_or(EXAMPLES)
}
