//! Rewrites other schedulers' cron spellings into classic cron syntax, as long as their meaning is unambiguous.

/// The lowest and highest value of a field, and the names of its values.
struct Field(u32, u32, &'static [&'static str]);

const MONTHS: [&str; 12] = [
    "JANUARY",
    "FEBRUARY",
    "MARCH",
    "APRIL",
    "MAY",
    "JUNE",
    "JULY",
    "AUGUST",
    "SEPTEMBER",
    "OCTOBER",
    "NOVEMBER",
    "DECEMBER",
];
const DAYS: [&str; 7] = ["SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY"];
/// An expression's fields: second, minute, hour, day of the month, month and day of the week.
const FIELDS: [Field; 6] = [
    Field(0, 59, &[]),
    Field(0, 59, &[]),
    Field(0, 23, &[]),
    Field(1, 31, &[]),
    Field(1, 12, &MONTHS),
    Field(0, 6, &DAYS),
];

/// Rewrites `expression` in classic syntax. Anything unrecognised is left for the parser to refuse.
pub fn to_classic(expression: &str) -> String {
    let expression = expression.to_uppercase();
    let mut fields: Vec<&str> = expression.split_whitespace().collect();
    if ends_with_any_year(&fields) {
        fields.pop();
    }
    if !(5..=6).contains(&fields.len()) {
        return expression;
    }
    let rewrite = |(text, field): (&&str, &Field)| {
        text.split(',').map(|item| field.rewrite(item).unwrap_or_else(|| item.to_owned())).collect::<Vec<_>>().join(",")
    };
    fields.iter().zip(&FIELDS[FIELDS.len() - fields.len()..]).map(rewrite).collect::<Vec<_>>().join(" ")
}

/// Whether the last field is a year of `*`, as in Quartz and EventBridge, and can be dropped. Those count weekdays from
/// Sunday as 1 where cron has 0, so an expression with a numbered weekday is ambiguous and does not qualify.
fn ends_with_any_year(fields: &[&str]) -> bool {
    let is_named = |weekdays: &str| {
        !weekdays
            .split(',')
            .any(|item| item.split(['#', '/']).next().is_some_and(|days| days.contains(char::is_numeric)))
    };
    match *fields {
        [_, _, _, _, _, weekdays, "*"] => is_named(weekdays),
        // Without the `?`, six fields begin with seconds.
        [_, _, days, _, weekdays, "*"] => (days == "?" || weekdays == "?") && is_named(weekdays),
        _ => false,
    }
}

impl Field {
    /// Rewrites one item of a comma-separated list. `None` if it is not recognised.
    fn rewrite(&self, item: &str) -> Option<String> {
        let Self(lowest, highest, _) = *self;
        if let Some((day, nth)) = item.split_once('#') {
            return Some(format!("{}#{nth}", self.value(day)?));
        }
        if let Some(day) = item.strip_prefix('L').filter(|_| self.2 == DAYS) {
            return Some(format!("{}L", self.value(day)?));
        }
        let (range, step) = item.split_once('/').map_or((item, None), |(range, step)| (range, Some(step)));
        let (first, last) = match (range.split_once('-'), step) {
            (Some((first, last)), _) => (self.value(first)?, self.value(last)?),
            (None, Some(step)) if range.is_empty() => return Some(format!("*/{step}")),
            (None, Some(_)) => (self.value(range)?, highest),
            (None, None) => return Some(self.value(range)?.to_string()),
        };
        let step: usize = step.map_or(Some(1), |step| step.parse().ok()).filter(|step| *step > 0)?;
        // Sunday may be 7, which is one past the highest.
        let first = if first > highest && first != last { lowest } else { first };
        if first <= last {
            return Some(format!("{first}-{last}/{step}"));
        }
        // A range such as 22-2 or FRI-MON goes round the end.
        let values = (first..=highest).chain(lowest..=last).step_by(step);
        Some(values.map(|value| value.to_string()).collect::<Vec<_>>().join(","))
    }

    /// Parses a value of this field: a number, or at least the first three letters of a name.
    fn value(&self, text: &str) -> Option<u32> {
        let Self(lowest, highest, names) = *self;
        let named = (lowest..).zip(names).find(|(_, name)| text.len() >= 3 && name.starts_with(text));
        let highest = if names == DAYS { 7 } else { highest };
        named.map(|(value, _)| value).or(text.parse().ok()).filter(|value| (lowest..=highest).contains(value))
    }
}
