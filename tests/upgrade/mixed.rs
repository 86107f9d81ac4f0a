//! One part of the release with the other parts of today.

use cairn_tests::rig::{Setup, tool};

use super::{released_cairn, with_released_image};

const EVERY_COMMAND: &str = r#"
    cd "$HOME"; mkdir in; echo one > in/file
    cairn agents | grep -q codex
    cairn run --agent shell --session s --from in --id first 'echo two >> file; cat file' | xargs
    cairn watch first | xargs
    cairn run --session s --schema '{"type": "array"}' 'echo [1]'
    cairn run --agent claude --session c --quiet 'SAY: from claude'
    cairn run --agent codex --session x --quiet 'SAY: from codex'
    cairn ls s; cairn cat s@0 file; cairn diff s@1 | tail -1
    cairn export s out; cairn import --agent shell again out; cairn export again - | tar -xO | xargs
    cairn fork s@1 fork; cairn rewind s@0; cairn cat s file
    cairn run --session s --id slow --detach 'sleep 600' > /dev/null; cairn cancel slow
    cairn log s | grep -c cancelled
    cairn run --session s 'exit 3' 2>&1 | grep -o script_failed || true
    cairn schedule add nightly --agent shell --cron @daily true > /dev/null; cairn schedule list | grep -c nightly
    CAIRN_TOKEN=$(cairn token create --owner team) cairn --json sessions | wc -l
    cairn stop c; cairn rm --yes fork; cairn gc > /dev/null; cairn check --read-data > /dev/null
"#;

#[tokio::test]
async fn the_releases_cli_and_image_work_with_todays_server() {
    for setup in Setup::each_database() {
        let rig = with_released_image(setup).await.start().await;
        let script = format!("cairn() {{ '{}' \"$@\"; }}\n{EVERY_COMMAND}", released_cairn().display());
        let output = rig.command_of(&tool("bash"), &["-eu", "-c", &script]).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let expected =
            "one two\none two\n[1]\nfrom claude\nfrom codex\nfile\none\n+two\none two\none\n1\nscript_failed\n1\n0\n";
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected);

        let turn = rig.turn("shell", "new", "true").await.completed();
        assert!(turn.statuses().iter().any(|status| status.contains("older release")), "{:?}", turn.statuses());
        rig.finish().await;
    }
}

/// As when the image is rebuilt before the last replica is upgraded.
#[tokio::test]
async fn todays_cli_and_image_work_with_the_releases_server() {
    let rig = Setup::default().program(released_cairn()).start().await;
    rig.cli_ok(&["run", "--agent", "claude", "--session", "s", "RUN: echo kept > file"]).await;
    rig.stop("s").await;
    assert!(rig.cli_ok(&["run", "--session", "s", "RUN: cat file"]).await.contains("kept"));
    rig.finish().await;
}
