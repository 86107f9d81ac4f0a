//! When a schedule is due.

use cairn_shared::proto::v1::Schedule;
use cairn_shared::{Failure, Reason};
use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::time::Millis;

pub struct Timetable {
    /// `None` for a schedule that is on demand.
    cron: Option<Cron>,
    zone: TimeZone,
}

impl Timetable {
    pub fn of(schedule: &Schedule) -> Result<Self, Failure> {
        let invalid = |message: String| Reason::ScheduleInvalid.because(message);
        let (expression, zone) = (schedule.cron.trim(), schedule.time_zone.trim());
        if expression.len() + zone.len() > 1024 {
            return Err(invalid("the cron expression and time zone are longer than 1,024 bytes".to_owned()));
        }
        let zone = TimeZone::get(if zone.is_empty() { "UTC" } else { zone })
            .map_err(|_| invalid(format!("there is no time zone {zone:?}; use an IANA name such as Europe/Paris")))?;
        // As in Vixie cron, a time of day happens once on the days that clocks change, while `*/5` follows elapsed time.
        let parser = CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed);
        let parser = parser.fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = (!expression.is_empty()).then(|| parser.parse(expression)).transpose().map_err(|error| {
            let cause = error.to_string();
            let cause = cause.trim_start_matches("Component error: ").trim_end_matches('.');
            invalid(format!("{expression:?} is not a cron expression: {cause}; write one like \"30 9 * * MON-FRI\""))
        })?;
        let timetable = Self { cron, zone };
        if timetable.cron.is_some() && timetable.after(0).is_none() {
            return Err(invalid(format!("{expression:?} names a date that never comes; check its day and month")));
        }
        Ok(timetable)
    }

    pub fn after(&self, time: Millis) -> Option<Millis> {
        let start = Timestamp::from_second(time.div_euclid(1000)).ok()?.to_zoned_datetime(self.zone.clone());
        Some(self.cron.as_ref()?.find_next_occurrence(&start, false).ok()?.timestamp().as_millisecond())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timetable(cron: &str, zone: &str) -> Result<Timetable, Failure> {
        Timetable::of(&Schedule { cron: cron.to_owned(), time_zone: zone.to_owned(), ..Schedule::default() })
    }

    fn times(cron: &str, from: &str) -> Vec<String> {
        let timetable = timetable(cron, "America/New_York").unwrap();
        let from = from.parse::<Timestamp>().unwrap().as_millisecond();
        // A replica reads the clock a little after each occurrence.
        let times = std::iter::successors(timetable.after(from), |time| timetable.after(time + 40));
        times.take(3).map(|time| Timestamp::from_millisecond(time).unwrap().to_string()).collect()
    }

    #[test]
    fn a_time_that_the_clocks_skip_still_fires() {
        let expected = ["2027-03-13T07:30:00Z", "2027-03-14T07:00:00Z", "2027-03-15T06:30:00Z"];
        assert_eq!(times("30 2 * * *", "2027-03-13T00:00:00Z"), expected);
    }

    #[test]
    fn a_time_that_the_clocks_repeat_fires_once() {
        let expected = ["2027-11-06T05:30:00Z", "2027-11-07T05:30:00Z", "2027-11-08T06:30:00Z"];
        assert_eq!(times("30 1 * * *", "2027-11-06T00:00:00Z"), expected);
        assert_eq!(times("30 1 * * *", "2027-11-07T06:10:00Z")[0], "2027-11-08T06:30:00Z");
        assert_eq!(times("0,30 1 * * *", "2027-11-07T00:00:00Z")[2], "2027-11-08T06:00:00Z");
    }

    #[test]
    fn an_hourly_schedule_stays_hourly() {
        let expected = ["2027-11-07T05:00:00Z", "2027-11-07T06:00:00Z", "2027-11-07T07:00:00Z"];
        assert_eq!(times("0 * * * *", "2027-11-07T04:30:00Z"), expected);
    }

    #[test]
    fn blank_is_on_demand_and_nonsense_is_refused() {
        assert_eq!(timetable(" \t", "").unwrap().after(0), None);
        for (cron, zone) in [("61 * * * *", ""), ("* * *", ""), ("0 0 30 2 *", ""), ("* * * * *", "Mars/Olympus")] {
            assert_eq!(timetable(cron, zone).err().unwrap().reason, Reason::ScheduleInvalid, "{cron} {zone}");
        }
    }
}
