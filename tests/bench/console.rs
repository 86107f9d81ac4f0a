//! The console in Chromium, which console_pages.py drives.

use std::collections::BTreeMap;

use cairn_tests::rig::v1::Submission;
use cairn_tests::rig::{Setup, submission, tool};
use tokio::process::Command;

use crate::samples::{Results, Unit};

pub const LARGE_VIEWS: [&str; 4] =
    ["1,000 turns, the conversation", "1,000 turns, the tree", "20,000 lines, unified", "20,000 lines, split"];

/// Makes 20 files of 1,000 lines, and then changes every other line of each.
const CODE: &str =
    r#"for file in {1..20}; do seq -f "total_%g = price(\"cable\", $file)  # in cents" 1000 >$file.py; done"#;
const CHANGE: &str = "sed -i '1~2s/price/cost/' *.py";

pub async fn pages(results: &mut Results) {
    let rig = Setup::postgres().config("lease = '15s'").start().await;
    for (session, turns) in [("short", 3), ("long", 1000)] {
        for turn in 1..=turns {
            let prompt = format!("Task {turn}\nRUN: echo {turn} >>log\nSAY: Task **{turn}** is done, in `log`.");
            let asked = submission("codex", session, &format!("{prompt}\nWRITE: {turn}.txt text"));
            // A long conversation only makes the turns slow to produce.
            rig.take(Submission { new_conversation: turn % 25 == 0, ..asked }).await.completed();
        }
    }
    rig.shell("code", CODE).await;
    let folder = rig.folder().join("code").display().to_string();
    rig.cli_ok(&["export", "code", &folder]).await;
    rig.cli_ok(&["run", "--agent", "shell", "--session", "patch", "--from", &folder, CHANGE]).await;

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/bench/console_pages.py");
    let link = rig.cli_ok(&["console"]).await;
    let output = Command::new(tool("cairn-python")).args([script, link.trim()]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    for (name, values) in serde_json::from_slice::<BTreeMap<String, Vec<f64>>>(&output.stdout).unwrap() {
        let unit = if name.ends_with("script") { Unit::Bytes } else { Unit::Seconds };
        values.into_iter().for_each(|value| _ = results.add(&name, unit, value));
    }
    rig.finish().await;
}
