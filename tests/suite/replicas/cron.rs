//! Cron lines as people write them, held to the times that croniter gives.

use cairn_tests::rig::v1::DeleteScheduleRequest;
use cairn_tests::rig::{Rig, reason, tool};
use rand::prelude::*;

/// Prints the five times from the given one on, and then the one before it.
const CRONITER: &str = "
import datetime, json, sys
from croniter import croniter
for line, first in json.loads(sys.argv[1]):
    start = datetime.datetime.fromtimestamp(first, datetime.timezone.utc)
    times = croniter(line, start - datetime.timedelta(seconds=1), second_at_beginning=True)
    before = croniter(line, start, second_at_beginning=True).get_prev()
    print(json.dumps([int(time) for time in [times.get_next() for _ in range(5)] + [before]]))
";

/// Each with a way to write it that croniter takes, if it does not take it as it is.
const SPELLINGS: &[(&str, &str)] = &[
    ("0/15 * * * *", ""),
    ("5/20 3/6 * * *", ""),
    ("0 0 1/10 2/3 *", ""),
    ("0 22-2 * * *", ""),
    ("50-10/5 4 * * *", ""),
    ("0 9 * * FRI-MON", ""),
    ("0 9 * * 5-1", ""),
    ("0 9 * * 7", ""),
    ("0 9 * * 6-7", ""),
    ("0 9 * * sat-sun", ""),
    ("0 9 * * 7-2", "0 9 * * 0-2"),
    ("0 9 1 nov-feb *", ""),
    ("0 9 13 * fri", ""),
    ("0 9 L * *", ""),
    ("0 9 15W * *", ""),
    ("0 9 * * L5", ""),
    ("0 9 * * mon#2", ""),
    ("0 9 ? * mon-fri", ""),
    ("00 09 01 01 *", ""),
    ("\t0  9 * * *\r\n", "0 9 * * *"),
    ("@daily", "0 0 * * *"),
    ("@weekly", "0 0 * * 0"),
    ("0/20 0 4 * * *", ""),
    ("/15 4 * * *", "*/15 4 * * *"),
    ("0 9 * January,July Monday-Thurs", "0 9 * 1,7 1-4"),
    ("0 0/30 9 ? * MON-FRI *", "0/30 9 * * 1-5"),
    ("0 18 ? * MON-FRI *", "0 18 * * 1-5"),
    ("0 12 1 * ? *", "0 12 1 * *"),
];

/// A single value, a range, or either with a step. The days of the month and of the week are not both restricted.
fn random_line(random: &mut StdRng) -> String {
    let unrestricted = *[2, 4].choose(random).unwrap();
    let field = |(index, (lowest, highest)): (usize, (u32, u32))| {
        let (a, b, step) =
            (random.random_range(lowest..highest), random.random_range(lowest..=highest), random.random_range(1..6));
        match random.random_range(0..6) {
            _ if index == unrestricted || a == b => "*".to_owned(),
            0 => format!("{a},{b}"),
            1 => format!("{a}-{b}"),
            2 => format!("{a}/{step}"),
            3 => format!("{}-{}/{step}", a.min(b), a.max(b)),
            4 => format!("*/{step}"),
            _ => a.to_string(),
        }
    };
    [(0, 59), (0, 23), (1, 28), (1, 12), (0, 6)].into_iter().enumerate().map(field).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn cron_lines_fire_when_croniter_says() {
    let (rig, mut random) = (Rig::start().await, StdRng::seed_from_u64(1));
    let known =
        SPELLINGS.iter().map(|(line, same)| (line.to_string(), if same.is_empty() { line } else { same }.to_string()));
    let lines: Vec<_> =
        known.chain((0..200).map(|_| random_line(&mut random)).map(|line| (line.clone(), line))).collect();
    let mut found = Vec::new();
    for (line, _) in &lines {
        let schedule = rig.add_schedule("s", line, "true").await.unwrap_or_else(|status| panic!("{line}: {status}"));
        rig.schedules().delete_schedule(DeleteScheduleRequest { name: "s".into() }).await.unwrap();
        found.push((
            schedule.next_times.iter().map(|time| time.seconds).collect::<Vec<_>>(),
            jiff::Timestamp::now().as_second(),
        ));
    }

    let questions: Vec<_> = lines.iter().zip(&found).map(|((_, same), (times, _))| (same, times[0])).collect();
    let mut python = tokio::process::Command::new(tool("cairn-python"));
    let output = python.args(["-c", CRONITER, &serde_json::to_string(&questions).unwrap()]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let answers: Vec<Vec<i64>> = output
        .stdout
        .split_inclusive(|byte| *byte == b'\n')
        .map(|line| serde_json::from_slice(line).unwrap())
        .collect();
    assert_eq!(answers.len(), lines.len());
    for (((line, _), (times, asked_at)), answer) in lines.iter().zip(&found).zip(answers) {
        assert_eq!(times[..], answer[..5], "{line}");
        assert!(answer[5] <= *asked_at, "{line} skips a time");
    }

    // Quartz and EventBridge count weekdays from 1, and the rest are no times at all.
    for line in
        ["0 0 9 ? * 2 *", "0 9 ? * 2 *", "0 0 9 * * ? 2030", "@reboot", "0/0 * * * *", "60/5 * * * *", "0 9 * * T"]
    {
        assert_eq!(reason(rig.add_schedule("s", line, "true").await), "schedule_invalid", "{line}");
    }
    rig.finish().await;
}
