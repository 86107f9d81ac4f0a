//! What a user does, as the first table and as a chart.

use std::fmt::Write;

use crate::report::show;
use crate::samples::{Results, Unit};

const AGNO_WARM: &str = "Agno warm, usual";
const AGNO_COLD: &str = "Agno cold, usual";
/// What a user does, its case, and the case of Agno's that does the same. Agno archives everything after each turn and
/// restores everything in each new sandbox, whatever the turn did.
const ROWS: [(&str, &str, &str); 15] = [
    ("Change one line", "warm, usual", AGNO_WARM),
    ("Make a folder", "turn with a new folder", AGNO_WARM),
    ("Rename a folder", "turn with a renamed folder", AGNO_WARM),
    ("git commit", "turn with git commit", AGNO_WARM),
    ("git checkout, 100 files", "turn with git checkout of 100 files", AGNO_WARM),
    ("pip install", "turn with pip install", AGNO_WARM),
    ("Start a session", "a new session, usual", AGNO_COLD),
    ("Start one after a push", "a new session, after a push, usual", AGNO_COLD),
    ("Fork, and take a turn", "a fork's first turn, usual", AGNO_COLD),
    ("Rewind, and take a turn", "after a rewind, usual", AGNO_COLD),
    ("Go on after a cancel", "after a cancel, usual", AGNO_COLD),
    ("Come back later", "cold, on a layer, usual", AGNO_COLD),
    ("exec true", "exec true, usual", AGNO_COLD),
    ("Move to a new host", "cold, from nothing", AGNO_COLD),
    ("Capture everything", "capture, usual", "Agno capture, usual"),
];

pub fn table(results: &Results) -> String {
    let mut text =
        "| What you do | Cairn | With a spare | Large workspace | Agno |\n|---|---:|---:|---:|---:|\n".to_owned();
    let cell = |name: &str| results.median(name).map(|seconds| show(Unit::Seconds, seconds)).unwrap_or_default();
    for (label, case, peer) in ROWS.into_iter().filter(|(_, case, _)| results.get(case).is_some()) {
        let large = case.strip_suffix("usual").map(|case| cell(&format!("{case}large"))).unwrap_or_default();
        let (own, spare) = (cell(case), cell(&format!("{case}, spare")));
        writeln!(text, "| {label} | {own} | {spare} | {large} | {} |", cell(peer)).unwrap();
    }
    text
}

/// One line for each row, with a dot for each figure, on a logarithmic scale from 10 ms to 100 s.
pub fn chart(results: &Results) -> String {
    let x = |seconds: f64| 180.0 + 135.0 * (seconds.log10() + 2.0).max(0.0);
    let mut svg =
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 500" font-family="sans-serif" font-size="13">
<rect width="760" height="500" fill="white"/>
<text x="12" y="24" font-weight="bold">A workspace of 26,000 files: median time, logarithmic scale</text>
"#
        .to_owned();
    let mut draw = |element: String| writeln!(svg, "{element}").unwrap();
    for (seconds, label) in [(0.01, "10 ms"), (0.1, "100 ms"), (1.0, "1 s"), (10.0, "10 s"), (100.0, "100 s")] {
        let x = x(seconds);
        draw(format!(
            r#"<path d="M{x} 64V470" stroke="gainsboro"/><text x="{x}" y="488" text-anchor="middle">{label}</text>"#
        ));
    }
    let colours = ["darkorange", "teal", "dimgray"];
    for ((left, name), colour) in [(186, "Cairn, with a spare"), (346, "Cairn"), (426, "Agno")].into_iter().zip(colours)
    {
        draw(format!(
            r#"<circle cx="{left}" cy="46" r="5" fill="{colour}"/><text x="{}" y="50">{name}</text>"#,
            left + 10
        ));
    }
    for (y, (label, case, peer)) in (80..).step_by(27).zip(ROWS) {
        draw(format!(r#"<text x="170" y="{}" text-anchor="end">{label}</text>"#, y + 4));
        let names = [&*format!("{case}, spare"), case, peer].map(|name| results.median(name));
        for (index, (seconds, colour)) in names.into_iter().zip(colours).enumerate() {
            let Some(seconds) = seconds else { continue };
            // A spare's figure goes on the left, away from the one without.
            let (x, (offset, anchor)) = (x(seconds), if index == 0 { (-9.0, "end") } else { (9.0, "start") });
            let (at, line, figure) = (x + offset, y + 4, show(Unit::Seconds, seconds));
            draw(format!(r#"<circle cx="{x:.0}" cy="{y}" r="5" fill="{colour}"/>"#));
            draw(format!(r#"<text x="{at:.0}" y="{line}" text-anchor="{anchor}" fill="{colour}">{figure}</text>"#));
        }
    }
    svg + "</svg>\n"
}
