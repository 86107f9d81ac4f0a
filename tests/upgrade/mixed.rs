//! One part of the release with the other parts of today.

use cairn_tests::git::GitServer;
use cairn_tests::rig::v1::{ClientTool, Mode, Submission};
use cairn_tests::rig::{Setup, reason, submission, tool, until, visit_of};
use rustix::process::Signal;

use super::{released, released_cairn, upgraded, with_released_image};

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
    // The old server would ignore the option, and work without a plan.
    assert!(!rig.cli(&["run", "--session", "s", "--plan", "RUN: rm file"]).await.status.success());
    rig.read("s", "file").await.unwrap();
    rig.finish().await;
}

const ASKING: &str = "agents.asking = { harness = 'claude', ask = ['Bash'] }";
const PREPARED: &str = "agents.prepared = { harness = 'claude', setup = 'touch made' }";
const PROJECT: &str = "agents.project = { harness = 'claude', project_settings = true }";

#[tokio::test]
async fn the_releases_image_refuses_early_what_it_cannot_do() {
    let rig = with_released_image(Setup::default().config(ASKING).config(PROJECT).config(PREPARED)).await.start().await;
    let plain = submission("claude", "s", "RUN: touch ran");
    for needing in [
        submission("asking", "asked", "RUN: touch ran"),
        submission("project", "loaded", "RUN: touch ran"),
        Submission { mode: Mode::Plan.into(), ..plain.clone() },
        Submission { client_tools: vec![ClientTool { name: "tool".into(), ..ClientTool::default() }], ..plain.clone() },
    ] {
        assert!(rig.take(needing).await.failed("image_incompatible").contains("cairn image build"));
    }
    assert!(rig.turn("prepared", "based", "hello").await.failed("setup_failed").contains("cairn image build"));
    assert!(rig.model.requests().is_empty());

    // Having a person there asks nothing of the image.
    let watch = rig
        .watch(&rig.submit(Submission { interactive: true, prompt: "HOLD: old".into(), ..plain }).await.unwrap())
        .await;
    rig.model.held("old").await;
    assert_eq!(reason(rig.steer(&watch.run, "PS: hello").await), "image_incompatible");
    assert_eq!(reason(rig.interrupt(&watch.run).await), "image_incompatible");
    rig.model.release("old");
    watch.end().await.completed();
    assert_eq!(reason(rig.visit(visit_of("s", "true")).await), "image_incompatible");
    assert!(
        rig.turn("shell", "failing", "touch file; exit 1").await.failed("script_failed").contains("cairn image build")
    );
    rig.finish().await;
}

#[tokio::test]
async fn an_agent_with_ask_never_runs_on_a_released_replica() {
    let mut rig = released(Setup::postgres()).await.start().await;
    let today = upgraded(rig.setup.clone())
        .config(ASKING)
        .config(PREPARED)
        .every_agent(&format!("image = '{}'", cairn_tests::rig::image().await));
    let new = rig.try_replica(&today).await.unwrap();
    let asking = submission("asking", "s", "RUN: touch ran");
    assert_eq!(reason(new.submit(asking.clone()).await), "upgrade_unfinished");
    // The old replica would not find a base's objects, and its collector would not keep them.
    assert_eq!(reason(new.submit(submission("prepared", "based", "hello")).await), "upgrade_unfinished");
    let planning = Submission { mode: Mode::Plan.into(), ..submission("claude", "s", "hello") };
    assert_eq!(reason(new.submit(planning).await), "upgrade_unfinished");
    assert!(rig.model.requests().is_empty());

    rig.terminate().await;
    let asking = Submission { run_id: "asking".into(), ..asking };
    until("the upgrade to finish", async || new.submit(asking.clone()).await.is_ok()).await;
    until("the request", async || new.open_requests().await.len() == 1).await;
    rig.setup = today;
    rig.finish().await;
}

#[tokio::test]
async fn the_releases_collector_keeps_a_sessions_start() {
    let git = GitServer::start(None, None).await;
    git.create("app.git").await;
    git.commit("app.git", "trunk", "readme", "original\n").await;
    let settings = format!("keep_checkpoints = 1\nrepository.url = '{}'", git.url("app.git"));
    let mut rig = released(Setup::postgres().every_agent(&settings)).await.start().await;
    rig.shell("old", "echo edited >readme").await;
    let today = upgraded(rig.setup.clone());
    let mut new = rig
        .try_replica(&today.clone().every_agent(&format!("image = '{}'", cairn_tests::rig::image().await)))
        .await
        .unwrap();
    assert!(String::from_utf8_lossy(&new.cli(&["changes", "old"]).await.stderr).contains("git diff"));

    rig.signal(Signal::STOP);
    new.shell("s", "echo edited >readme").await;
    new.terminate().await;
    rig.signal(Signal::CONT);
    rig.shell("s", "rm -r .git/objects; touch more").await;
    rig.collect(false).await;
    assert!(!rig.cli_ok(&["log", "s"]).await.contains(&i64::MAX.to_string()));

    rig.restart_with(|_| today).await;
    assert!(rig.cli_ok(&["changes", "s"]).await.contains("-original\n+edited"));
    rig.finish().await;
}
