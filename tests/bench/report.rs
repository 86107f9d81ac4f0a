//! The results as Markdown tables.

use std::fmt::Write;

use cairn_tests::rig::v1::Phase;

use crate::samples::{Results, Unit, percentile};
use crate::{captures, console, overview, pods, starts, team};

const KIB: f64 = 1024.0;
const MIB: f64 = KIB * KIB;

pub fn show(unit: Unit, value: f64) -> String {
    match unit {
        Unit::Seconds if value < 0.001 => format!("{:.2} ms", value * 1000.0),
        Unit::Seconds if value < 0.01 => format!("{:.1} ms", value * 1000.0),
        Unit::Seconds if value < 1.0 => format!("{:.0} ms", value * 1000.0),
        Unit::Seconds => format!("{value:.2} s"),
        Unit::Bytes if value < MIB => format!("{:.1} KiB", value / KIB),
        Unit::Bytes => format!("{:.1} MiB", value / MIB),
        Unit::Count => format!("{value:.1}"),
    }
}

/// Each target that this run measured: its name, the figure, and whether it is met.
fn targets(results: &Results) -> Vec<(String, String, bool)> {
    let faster = |ours: &str, peer: &str, times: f64| {
        let ratio = results.median(peer)? / results.median(ours)?;
        Some((format!("{ours}: {times} times as fast as {peer}"), format!("{ratio:.1} times"), ratio >= times))
    };
    let within = |ours: &str, base: &str, times: f64| {
        let ratio = results.median(ours)? / results.median(base)?;
        Some((format!("{ours}: within {times} times {base}"), format!("{ratio:.2} times"), ratio <= times))
    };
    let at_most = |name: &str, percent: usize, limit: f64| {
        let (unit, value) = (results.get(name)?.unit, results.at(name, percent)?);
        let which = if percent == 100 { "at most".to_owned() } else { format!("p{percent} at most") };
        Some((format!("{name}: {which} {}", show(unit, limit)), show(unit, value), value <= limit))
    };
    let added = |agent: &str| {
        let more = results.median(&format!("warm, {agent}"))? - results.median(&format!("{agent} alone"))?;
        Some((format!("warm, {agent}: at most 150 ms more than alone"), show(Unit::Seconds, more), more <= 0.15))
    };
    let first_turn = |agent: &str| {
        let first = results.median(&format!("first turn, spare, {agent}"))?;
        let more = first - results.median(&format!("second turn, {agent}"))?;
        let target = format!("first turn, spare, {agent}: at most 300 ms more than its second");
        Some((target, show(Unit::Seconds, more), more <= 0.3))
    };
    let capture = |case: &str| {
        let limit =
            3.0 * results.median("capture after one line")? + results.median(&format!("hashing after {case}"))?;
        at_most(&format!("capture after {case}"), 50, limit)
    };
    let mut daily = Vec::new();
    for (suffix, times) in [("", 45.0), (", spare", 150.0)] {
        for case in starts::CASES.into_iter().chain([starts::AFTER_A_PUSH]) {
            let usual = format!("{case}, usual{suffix}");
            daily.push(faster(&usual, "Agno cold, usual", times));
            daily.push(within(&format!("{case}, large{suffix}"), &usual, 1.5));
        }
    }
    daily.extend(captures::CASES[1..].iter().map(|(case, ..)| capture(case)));
    daily.extend(team::LISTINGS.map(|name| at_most(&format!("a page of {name}"), 95, 0.1)));
    daily.extend(pods::TARGETS.map(|(case, times)| within(&format!("{case}, pod"), &format!("{case}, Docker"), times)));
    for view in console::LARGE_VIEWS {
        daily.push(at_most(&format!("opening {view}"), 95, 1.0));
        // The browser draws 60 frames a second, so this allows one to be dropped.
        daily.push(at_most(&format!("a frame of scrolling {view}"), 95, 0.034));
    }
    let all = [
        at_most("opening a session", 95, 0.5),
        at_most("the console's compressed script", 100, 300.0 * KIB),
        within("warm, a million runs", "warm, an empty database", 1.1),
        results.median("a text delta, straight").and_then(|own| at_most("a text delta, metered", 95, own + 0.001)),
        at_most("memory that a reply of 256 MiB adds", 100, 8.0 * MIB),
        within("cold, from nothing", "cold, from nothing, released", 1.0),
        within("warm, 300,000 names", "warm, 30,000 names", 2.0),
        within("warm, 50 MB transcript", "warm, 5 MB transcript", 2.0),
        faster("ten forks", "ten forks, released", 5.0),
        at_most("a fork's memory", 100, 100.0 * MIB),
        at_most("stored by a new session", 100, MIB),
        at_most("stored by a new session, after a push", 100, MIB),
        first_turn("claude"),
        first_turn("codex"),
        within("50 sessions, turns a second, released", "50 sessions, turns a second", 0.5),
        at_most("50 sessions", 99, 5.0),
        faster("warm, usual", "Agno warm, usual", 300.0),
        faster("warm, empty", "Agno warm, empty", 30.0),
        within("warm, large", "warm, usual", 1.5),
        at_most("stored by one line, usual", 100, 32.0 * KIB),
        at_most("stored by one line, large", 100, 32.0 * KIB),
        at_most("stored by one byte in 200 MB", 100, MIB),
        faster("capture, usual", "Agno capture, usual", 8.0),
        faster("capture, usual", "restic, first backup, usual", 1.0),
        faster("cold, usual", "Agno cold, usual", 15.0),
        faster("cold, no layer, usual", "Agno cold, usual", 15.0),
        faster("cold, usual, MinIO", "Agno cold, usual", 10.0),
        within("capture, large", "capture, usual", 6.0),
        within("cold, large", "cold, usual", 6.0),
        within("cold, no layer, large", "cold, no layer, usual", 6.0),
        faster("first turn, spare", "Agno first, empty", 20.0),
        at_most("cancel, until the container is gone", 100, 1.0),
        added("claude"),
        added("codex"),
        at_most("text from a script", 95, 0.025),
        at_most("text from the model through claude", 95, 0.025),
        at_most("text from the model through codex", 95, 0.025),
        within("warm, usual, turn 1,000", "warm, usual", 1.2),
        within("cold, usual, turn 1,000", "cold, usual", 1.5),
        at_most("coordinator's peak memory, large", 100, 256.0 * MIB),
        at_most("supervisor's peak memory, large", 100, 128.0 * MIB),
        at_most("answer, same replica", 95, 0.05),
        at_most("answer, other replica", 95, 0.05),
        at_most("steer, same replica", 95, 0.05),
        at_most("steer, other replica", 95, 0.05),
        at_most("interrupt to commit, claude", 100, 1.0),
        at_most("interrupt to commit, codex", 100, 1.0),
        at_most("interrupt to commit, shell", 100, 1.0),
        at_most("keystroke's echo", 95, 0.015),
        within("warm, 500 runs waiting, 4 workers", "warm, no run waiting", 1.5),
        within("500 waiting runs, queries a second", "no run waiting, queries a second", 1.2),
        at_most("changes, two files", 95, 0.1),
        results.median("git apply, two files").and_then(|own| at_most("apply, two files", 95, 3.0 * own + 0.1)),
        within("--here, usual", "--from, usual", 1.0),
        at_most("transferred by send", 100, 100.0 * KIB),
    ];
    daily.into_iter().chain(all).flatten().collect()
}

pub fn tables(results: &Results) -> String {
    let mut text = overview::table(results) + "\n| Target | Measured | Met |\n|---|---:|---|\n";
    for (target, measured, is_met) in targets(results) {
        writeln!(text, "| {target} | {measured} | {} |", if is_met { "yes" } else { "**no**" }).unwrap();
    }
    text += "\n| Turn | Samples | Median | p95 | Queue | Start | Restore | Prepare | Execute | Capture |\n";
    text += "|---|---:|---:|---:|---:|---:|---:|---:|---:|---:|\n";
    let mut others = "\n| Measure | Samples | Median | p95 |\n|---|---:|---:|---:|\n".to_owned();
    for (name, series) in &results.0 {
        let [median, p95] = [50, 95].map(|percent| show(series.unit, percentile(&series.values, percent)));
        let row = format!("| {name} | {} | {median} | {p95} |", series.values.len());
        let phases =
            [Phase::Queued, Phase::Starting, Phase::Restoring, Phase::Preparing, Phase::Executing, Phase::Capturing];
        let phases =
            phases.map(|phase| series.phases.get(&phase).map(|times| show(Unit::Seconds, percentile(times, 50))));
        if series.phases.is_empty() {
            writeln!(others, "{row}").unwrap();
        } else {
            writeln!(text, "{row} {} |", phases.map(Option::unwrap_or_default).join(" | ")).unwrap();
        }
    }
    text + &others
}
