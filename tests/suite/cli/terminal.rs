//! What reaches a real terminal.

use cairn_tests::rig::{Rig, TOKEN, binary, tool};

use super::{Finished, Launch, isolated};

/// Sets the title, writes the clipboard, resets the screen, overwrites its line, and reverses its text.
const HOSTILE: &str = "be\x1b]0;TITLE\x07fo\x1b]52;c;CLIPBOARD\x1b\\re\x1bc\x08\u{9b}\u{202e}-after";

/// Runs the CLI on a pseudo-terminal. Both of its streams come back as stdout.
async fn on_terminal(rig: &Rig, arguments: &[&str]) -> Finished {
    let quoted = |word: &&str| format!(" '{}'", word.replace('\'', r"'\''"));
    let line = format!("stty cols 100 rows 40; exec \"$CAIRN\"{}", arguments.iter().map(quoted).collect::<String>());
    let mut command = isolated(tool("script"), rig.folder());
    command.args(["--quiet", "--return", "--command", &line, "/dev/null"]).env("CAIRN", binary("cairn"));
    command.envs([("TERM", "xterm"), ("CAIRN_SERVER", &rig.url()), ("CAIRN_TOKEN", TOKEN)]).finish().await
}

#[track_caller]
fn assert_harmless(screen: &Finished) {
    for forbidden in ["\x1b]", "\x1bc", "\x07", "\x08", "\u{9b}", "\u{202e}"] {
        assert!(!screen.stdout.contains(forbidden), "{forbidden:?} reached the terminal: {screen:#?}");
    }
}

#[tokio::test]
async fn an_agent_cannot_drive_the_terminal() {
    let rig = Rig::start().await;
    let script = format!("x='{HOSTILE}'; echo \"$x\" | tee file \"$x\"; echo \"stderr $x\" >&2");
    let run = on_terminal(&rig, &["run", "-a", "shell", "-s", "app", "--id", "one", &script]).await.ok();
    assert_harmless(&run.printed("before-after\r\n").printed("stderr before-after").printed("\x1b[32m✓ turn 1"));

    let failing = format!("echo '{HOSTILE}' | tee /dev/stderr; exit 1");
    assert_harmless(&on_terminal(&rig, &["run", "-s", "app", &failing]).await.exited(1).printed("script_failed"));
    let prompt = format!("RUN: printf '\\033]0;TITLE\\007tool output'\nTHINK: {HOSTILE}\nSAY: {HOSTILE}");
    assert_harmless(&on_terminal(&rig, &["run", "--id", "two", &prompt]).await.ok().printed("└ tool output"));

    let views: [&[&str]; 10] = [
        &["watch", "two", "--verbose"],
        &["watch", "one", "--quiet"],
        &["watch", "one", "--json"],
        &["show", "one"],
        &["show", "one", "--json"],
        &["log", "app"],
        &["ls", "app"],
        &["cat", "app", "file"],
        &["diff", "app"],
        &["diff", "app", "--summary"],
    ];
    for view in views {
        assert_harmless(&on_terminal(&rig, view).await.ok().printed("-after"));
    }

    // A pipe gets the bytes as they are, and no colour or spinner.
    let piped = rig.command(&["watch", "one"]).finish().await.ok();
    assert_eq!(piped.stdout, format!("{HOSTILE}\n"));
    assert!(!piped.stderr.contains('\x1b'), "{piped:#?}");
    rig.finish().await;
}
