//! `cairn run` and `cairn watch`: streams, exit codes, Ctrl-C and lost connections.

use std::fs;

use cairn_tests::rig::{GATE, Rig, Setup, v1};
use rustix::process::Signal;
use serde_json::json;

use super::Launch;

#[tokio::test]
async fn text_goes_to_stdout_and_all_else_to_stderr() {
    let rig = Rig::start().await;
    let shell = |arguments: &[&str]| rig.command(&[&["run", "-a", "shell", "-s", "app"], arguments].concat());

    let mut running =
        shell(&["--id", "one", &format!("echo early; {GATE}; echo aside >&2; touch a b; echo late")]).launch();
    running.until_stdout("early\n").await;
    rig.open_gate().await;
    let first = running.finish().await.ok().said("session app · run one").said("aside\n");
    assert_eq!(first.stdout, "early\nlate\n");
    let summary = first.stderr.lines().last().unwrap();
    assert!(
        summary.starts_with("✓ turn 1 of app · 2 files changed · ") && summary.contains("B stored · "),
        "{summary}"
    );
    assert!(summary.ends_with('s'), "{summary}");

    let events = rig.command(&["watch", "one", "--json"]).finish().await.ok().json_lines();
    assert!(events.iter().zip(1..).all(|(event, number)| event["sequence"] == number));
    assert_eq!(events.last().unwrap()["end"]["checkpoint"]["changed_files"], 2);
    assert_eq!(
        rig.command(&["watch", "run:one", "--json", "--after", "2"]).finish().await.ok().json_lines(),
        events[2..]
    );
    let past_the_end = rig.command(&["watch", "one", "--after", "999"]).finish().await.ok().said("✓ turn 1");
    assert_eq!(past_the_end.stdout, "");

    let quiet = shell(&["--quiet", "-"]).feed(b"echo aside >&2; ls").await.ok();
    assert_eq!((quiet.stdout.as_str(), quiet.stderr.as_str()), ("a\nb\n", ""));
    let marked = rig.command(&["run", "-a", "shell", "-s", "marked", "-"]).feed("\u{feff}echo first".as_bytes()).await;
    assert_eq!(marked.ok().stdout, "first\n");
    rig.stop("marked").await;

    // The same command again attaches to the same run.
    for _ in 0..2 {
        assert_eq!(shell(&["--id", "count", "echo x >> n; wc -l < n"]).finish().await.ok().stdout, "1\n");
    }
    shell(&["--id", "count", "true"]).finish().await.failed("run_id_conflict");

    fs::write(rig.folder().join("my notes.txt"), "attached\n").unwrap();
    let notes = rig.folder().join("my notes.txt");
    let arguments =
        ["--detach", "--attach", notes.to_str().unwrap(), "--metadata", "pr=a=1", "cat .cairn/attachments/*/*"];
    let id = shell(&arguments).finish().await.ok().stdout;
    assert_eq!(rig.command(&["watch", id.trim()]).finish().await.ok().stdout, "attached\n");
    assert_eq!(
        rig.command(&["show", id.trim(), "--json"]).finish().await.ok().json()["metadata"],
        json!({ "pr": "a=1" })
    );

    // A reader that goes away changes neither the run nor the exit code.
    let mut running = shell(&[&format!("echo first; {GATE}; seq 100000; exit 3")]).launch();
    running.until_stdout("first\n").await;
    drop(running.child.stdout.take());
    rig.open_gate().await;
    running.finish().await.failed("script_failed").said("edits were discarded; session app continues from turn 4");
    let mut watching = rig.command(&["watch", "one"]).launch();
    drop(watching.child.stdout.take());
    assert!(!watching.finish().await.ok().stderr.contains("error"));
    rig.finish().await;
}

#[tokio::test]
async fn bad_input_is_refused_with_its_reason_and_creates_nothing() {
    let rig = Rig::start().await;
    let folder = rig.folder().to_str().unwrap();
    let (missing, empty) = (format!("{folder}/missing"), format!("{folder}/empty"));
    fs::write(&empty, "").unwrap();
    let refusals: [(&[&str], &str); 10] = [
        (&["-a", "nobody", "hi"], "agent_not_found"),
        (&[" \n"], "prompt_empty"),
        (&["--from", folder, ""], "prompt_empty"),
        (&["-s", "../up", "hi"], "invalid_argument"),
        (&["--attach", &missing, "hi"], "file_error"),
        (&["--attach", folder, "hi"], "attachment_invalid"),
        (&["--attach", "/dev/zero", "hi"], "attachments_too_large"),
        (&["--schema", &empty, "hi"], "schema_invalid"),
        (&["--schema", "{not json", "hi"], "schema_invalid"),
        (&["--repository", "http://127.0.0.1:1/a", "--branch", "main", "hi"], "repository_not_allowed"),
    ];
    for (arguments, reason) in refusals {
        assert_eq!(rig.command(&[&["run"], arguments].concat()).finish().await.failed(reason).stdout, "");
    }
    for size in [2 << 20, 5 << 20] {
        rig.command(&["run", "-"]).feed(&vec![b'a'; size]).await.failed("prompt_too_large");
    }
    rig.command(&["run", "-"]).feed(b"\xff\xfe").await.failed("invalid_argument").said("UTF-8");
    for misuse in [&["run"][..], &["run", "--metadata", "bare", "hi"], &["watch", "x", "--after=-1"], &["rnu"], &[]] {
        assert_eq!(rig.command(misuse).finish().await.exited(2).stdout, "");
    }

    let refused = rig.command(&["--json", "show", "nothing"]).finish().await.exited(1);
    assert_eq!(serde_json::from_str::<serde_json::Value>(&refused.stderr).unwrap()["error"]["reason"], "run_not_found");
    assert_eq!(rig.command(&["sessions"]).finish().await.ok().said("no sessions").stdout, "");
    rig.finish().await;
}

#[tokio::test]
async fn ctrl_c_cancels_a_run_but_only_stops_a_watch() {
    let rig = Rig::start().await;
    rig.shell("app", "echo kept > file").await;
    let mut running =
        rig.command(&["run", "-s", "app", "--id", "slow", "echo lost > file; echo ready; sleep 100"]).launch();
    running.until_stdout("ready").await;

    let mut watching = rig.command(&["watch", "slow"]).launch();
    watching.until_stdout("ready").await;
    watching.signal(Signal::INT);
    watching.finish().await.exited(1).said("cairn cancel slow");
    assert_eq!(rig.command(&["show", "slow", "--json"]).finish().await.json()["state"], "RUN_STATE_RUNNING");

    running.signal(Signal::INT);
    running
        .finish()
        .await
        .exited(1)
        .said("cancelled\nthis turn's edits were discarded; session app continues from turn 1");
    rig.command(&["cancel", "slow"]).finish().await.ok().said("is cancelled");
    assert_eq!(rig.shell("app", "cat file").await, "kept");

    // With the server frozen, the second Ctrl-C is the way out.
    let mut running = rig.command(&["run", "-s", "app", "--id", "stuck", "echo ready; sleep 100"]).launch();
    running.until_stdout("ready").await;
    rig.signal(Signal::STOP);
    running.signal(Signal::INT);
    running.until_stderr("cancelling").await;
    running.signal(Signal::INT);
    running.finish().await.exited(1).said("may still be going");
    rig.signal(Signal::CONT);
    rig.finish().await;
}

#[tokio::test]
async fn a_run_outlives_its_connection_and_nothing_is_printed_twice() {
    let mut rig = Rig::start().await;
    let mut running = rig.command(&["run", "-a", "shell", "-s", "app", &format!("seq 3; {GATE}; seq 4 6")]).launch();
    running.until_stdout("3\n").await;
    rig.kill().await;
    running.until_stderr("reconnecting").await;
    rig.open_gate().await;
    rig.restart().await;
    assert_eq!(running.finish().await.ok().stdout, "1\n2\n3\n4\n5\n6\n");

    // A model response dies with the server, and the agent asks again.
    let prompt = "SAY: first half,other half.\nHOLD: cut";
    let mut running = rig.command(&["run", "-a", "claude", "--id", "cut", prompt]).launch();
    running.until_stdout("first half,").await;
    rig.kill().await;
    rig.model.release("cut");
    rig.restart().await;
    assert_eq!(running.finish().await.ok().said("withdrawn").stdout, "first half,\nfirst half,other half.\n");
    assert_eq!(rig.command(&["watch", "--quiet", "cut"]).finish().await.ok().stdout, "first half,other half.\n");
    rig.finish().await;
}

#[tokio::test]
async fn tool_calls_reasoning_refusals_and_structured_answers_are_shown() {
    let rig = Setup::default().config("agents.shell.allow_hosts = ['a.test']").start().await;
    for agent in ["claude", "codex"] {
        let prompt = "RUN: seq 101 103\nTHINK: weighing it up\nSAY: done";
        let turn = rig.command(&["run", "-a", agent, "--id", agent, prompt]).finish().await.ok();
        let turn = turn.said("● ").said(" seq 101 103\n  └ 101 (+2 lines)\n");
        assert_eq!(turn.stdout, "done\n");
        assert!(!turn.stderr.contains("weighing"), "{turn:#?}");
        let verbose = rig.command(&["watch", "--verbose", agent]).finish().await.ok();
        verbose.said("weighing it up\n").said("\n    103\n").said("saving the checkpoint\n");
    }

    let schema = r#"{"type": "object", "required": ["count"]}"#;
    let prompt = "TOOL: StructuredOutput {\"count\": 3}\nSAY: not for scripts";
    assert_eq!(rig.command(&["run", "--schema", schema, prompt]).finish().await.ok().json(), json!({ "count": 3 }));

    let refused = rig.command(&["run", "-a", "shell", "curl --silent http://b.test/ >/dev/null"]).finish().await.ok();
    refused.said("under [agents.shell]:\n    allow_hosts = [\"a.test\", \"b.test\"]\n");

    let failed = rig.command(&["run", "-s", "new", "--json", "FAIL: 400"]).finish().await.exited(1).said("model_error");
    assert_eq!(failed.json_lines().last().unwrap()["end"]["state"], v1::RunState::Failed.as_str_name());
    rig.finish().await;
}
