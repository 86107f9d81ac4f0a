//! `run` and `shell` on a real terminal, and the commands that answer and stop a run from elsewhere.

use cairn_tests::rig::{Rig, Setup, eventually};
use cairn_tests::terminal::Terminal;

use super::Launch;
use crate::harnesses::assert_has;
use crate::interactive::with_approvals;

#[tokio::test]
async fn run_asks_in_place_and_offers_to_keep_the_work() {
    let rig = with_approvals(Setup::default()).start().await;
    let terminal = Terminal::open(&rig).await;
    terminal.enter("cairn run -a claude-asks -s asked 'RUN: touch file'");
    terminal.until("touch file? [y]es").await;
    terminal.enter("y");
    terminal.until("turn 1 of asked · 1 file changed").await;

    for (round, (key, outcome)) in (1..).zip([("C-c", "interrupted, and kept"), ("d", "edits were discarded")]) {
        terminal.enter(&format!("cairn run -a shell -s s 'echo {round} >> file; echo be\\gun; sleep 600'"));
        terminal.until_times("begun", round).await;
        terminal.press("C-c");
        terminal.until_times("[K]eep the work", round).await;
        if key == "d" {
            terminal.enter(key)
        } else {
            terminal.press(key)
        }
        terminal.until(outcome).await;
    }
    assert_eq!(rig.read("s", "file").await.unwrap(), b"1\n");
    rig.finish().await;
}

#[tokio::test]
async fn a_script_lists_answers_steers_and_interrupts() {
    let rig = with_approvals(Setup::default()).start().await;
    let mut run = rig
        .command(&[
            "run",
            "-a",
            "claude-asks",
            "-s",
            "s",
            "--questions",
            "RUN: rm -r src\nASK: Why?; A; B\nRUN: sleep 600",
        ])
        .launch();
    let request = async |about: &str| {
        let listed = async || Some(rig.cli_ok(&["requests", "--json"]).await).filter(|listed| listed.contains(about));
        serde_json::from_str::<serde_json::Value>(&eventually(about, listed).await).unwrap()["name"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    run.until_stderr("answer with `cairn answer").await;
    assert_has(&rig.cli_ok(&["requests"]).await, "approval");
    let first = request("rm -r src").await;
    assert_eq!(rig.cli(&["answer", &first, "allow", "--message", "why"]).await.status.code(), Some(2));
    rig.cli_ok(&["steer", "s", "PS: carefully"]).await;
    rig.cli_ok(&["answer", &first, "deny", "--message", "not that"]).await;
    rig.command(&["answer", &first, "allow"]).finish().await.exited(1).said("denied by admin");
    rig.cli_ok(&["answer", &request("Why?").await, "allow"]).await;
    request("sleep 600").await;
    rig.command(&["interrupt", "s"]).finish().await.ok().said("its work is kept");
    run.finish().await.ok().said("denied by admin: not that").said("answered by admin: allow").said("admin steered");
    rig.finish().await;
}

#[tokio::test]
async fn shell_has_a_real_terminal() {
    let rig = Rig::start().await;
    rig.shell("s", "echo agent > file").await;
    let terminal = Terminal::open(&rig).await;
    terminal.enter("cairn shell s --keep; echo code $?; stty -a | grep -o ' icanon'");
    terminal.until("are kept when you exit").await;
    terminal.enter("stty size");
    terminal.until("40 100").await;
    terminal.resize(90, 30);
    terminal.enter("until [ \"$(stty size)\" = '30 90' ]; do sleep 0.1; done; echo re''sized; sleep 600");
    terminal.until("resized").await;
    terminal.press("C-c");
    terminal.until("^C").await;

    let full_screen = "import curses; curses.wrapper(lambda s: (s.addstr(5, 5, 'full' + 'screen'), open('file', 'a').write(s.getkey())))";
    terminal.enter(&format!("python3 -c \"{full_screen}\"; exit 5"));
    terminal.until("     fullscreen").await;
    terminal.press("Up");
    terminal.until("✓ kept as s@2 · 1 file changed\ncode 5\n icanon").await;
    assert_eq!(rig.read("s", "file").await.unwrap(), b"agent\nKEY_UP");
    rig.finish().await;
}
