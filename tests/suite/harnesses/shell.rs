//! What only the shell harness does.

use cairn_shared::limits::{ANSWER_BYTES, MIB};
use cairn_tests::rig::Rig;

use super::assert_has;

#[tokio::test]
async fn a_script_of_any_allowed_size_answers_with_its_output() {
    let rig = Rig::start().await;
    let end = "\ncat; echo the end";
    assert_eq!(rig.shell("s", &("#".repeat(MIB - end.len()) + end)).await, "the end");

    let turn = rig.turn("shell", "s", "echo out; echo warning >&2; printf 'a\\0b\\xff'").await.completed();
    assert_eq!((&*turn.run.answer, turn.statuses()), ("out\na\0b\u{fffd}", vec!["warning"]));

    // Reads of 64 KiB split these three-byte characters.
    let turn = rig.turn("shell", "s", "python3 -c 'print(\"€\" * 1000000, end=\"\")'").await.completed();
    assert!(turn.text() == "€".repeat(1_000_000));
    assert!(turn.run.answer_truncated && turn.run.answer == "€".repeat(ANSWER_BYTES / 3));

    rig.shell("s", "touch kept; chmod 0 .").await;
    assert_eq!(rig.shell("s", "ls").await, "kept");

    let failed = rig.turn("shell", "s", "echo partial; echo the cause >&2; exit 7").await;
    assert_has(failed.failed("script_failed"), "status 7: the cause");
    assert_eq!(failed.text(), "partial\n");
    rig.finish().await;
}

#[tokio::test]
async fn output_streams_and_a_child_that_holds_it_neither_hangs_the_turn_nor_dies() {
    let rig = Rig::start().await;
    let mut watch = rig.begin("shell", "s", "printf 'no newline yet'; sleep 600").await;
    watch.until_text("no newline yet").await;
    rig.cancel(&watch.run).await;

    let chatter = "(until [ -e go ]; do sleep 0.01; done; seq 100000 && seq 100000 >&2 && touch said) & echo started";
    assert_eq!(rig.shell("s", chatter).await, "started");
    assert_eq!(rig.shell("s", "touch go; until [ -e said ]; do sleep 0.01; done; echo heard").await, "heard");
    assert_has(&rig.shell("s", "(while :; do echo noise; done) & echo done").await, "done");
    rig.finish().await;
}

#[tokio::test]
async fn a_script_with_crlf_line_ends_gets_a_notice() {
    let rig = Rig::start().await;
    let output = rig.cli(&["run", "--agent", "shell", "echo a > out.txt\r\nls\r\n"]).await;
    assert!(String::from_utf8_lossy(&output.stderr).contains("CRLF"));
    assert_eq!(rig.turn("shell", "s", "printf 'a\\r\\n' > out.txt\nls").await.completed().statuses(), [""; 0]);
    rig.finish().await;
}
