//! Turns that go wrong. Each names its reason, and the session goes on from its last commit.

use cairn_tests::rig::v1::ListCheckpointsRequest;
use cairn_tests::rig::{Rig, Setup};
use serde_json::json;

use super::{ALL, CLIS, assert_has, execute, recall, run};

/// Takes a turn that edits a file and then fails, in the session named after the harness. Returns the message.
async fn fail(rig: &Rig, agent: &str, harness: &str, command: &str, reason: &str) -> String {
    let head = rig.session(harness).await.head;
    let turn = rig.turn(agent, harness, &run(harness, &format!("echo lost > file; {command}"))).await;
    let message = turn.failed(reason).to_owned();
    assert_eq!((&turn.run.session_head, turn.run.edits_discarded), (&head, true));
    message
}

async fn commit(rig: &Rig, harness: &str) {
    execute(rig, harness, "echo committed > file").await;
}

async fn assert_recovers(rig: &Rig, harness: &str) {
    assert_has(&execute(rig, harness, "cat file").await, "committed");
}

#[tokio::test]
async fn a_model_error_fails_the_run_and_stays_out_of_the_history() {
    let rig = Rig::start().await;
    for harness in CLIS {
        rig.turn(harness, harness, "first").await.completed();
        for status in [400, 404] {
            let turn = rig.turn(harness, harness, &format!("FAIL: {status}")).await;
            turn.failed("model_error");
            assert_eq!(turn.text(), "", "the error was shown as an answer");
        }
        assert_eq!(recall(&rig, harness, harness).await, ["first"]);
    }
    rig.finish().await;
}

/// A model goes on generating, and billing, for as long as its connection is open.
#[tokio::test]
async fn the_model_is_hung_up_on_when_the_run_ends() {
    let rig = Rig::start().await;

    // The run completes while a process that it left behind is still reading an answer.
    let request = json!({ "stream": true, "messages": [{ "role": "user", "content": "HOLD: background" }] });
    let ask = format!("curl -sN $HTTP_PROXY/anthropic/v1/messages --json '{request}'");
    let command = format!("setsid {ask} &>/tmp/answer & until [ -s /tmp/answer ]; do sleep 0.05; done");
    let watch = rig.begin("claude", "s", &format!("RUN: {command}\nSAY: done\nHOLD: last")).await;
    rig.model.held("background").await;
    rig.model.release("last");
    assert!(watch.end().await.completed().run.left_processes.concat().contains("curl"));
    rig.model.hung_up("background").await;

    // The run is cancelled in the middle of an answer. Removing the sandbox would also close the connection, so the
    // removal is held back.
    let watch = rig.begin("claude", "s", "HOLD: cancelled").await;
    rig.model.held("cancelled").await;
    rig.arm("before_destroy", "hold");
    rig.cancel(&watch.run).await;
    rig.reached("before_destroy").await;
    rig.model.hung_up("cancelled").await;
    rig.release("before_destroy");
    rig.finish().await;
}

#[tokio::test]
async fn a_harness_that_crashes_or_goes_silent_ends_the_run() {
    let hasty = ALL.map(|it| format!("[agents.hasty-{it}]\nharness = '{it}'\ntimeout = '1s'")).join("\n");
    let rig = Setup::default().config(&hasty).start().await;
    for harness in ALL {
        let (pid, reason) = if harness == "shell" { ("$$", "script_failed") } else { ("$PPID", "harness_crashed") };
        commit(&rig, harness).await;
        let crash = format!("exec 8>/proc/{pid}/fd/1 9>/proc/{pid}/fd/2; setsid sleep 600 & kill -9 {pid}");
        assert_has(&fail(&rig, harness, harness, &crash, reason).await, "signal 9");
        let silence = format!("kill -STOP {pid}");
        assert_has(&fail(&rig, &format!("hasty-{harness}"), harness, &silence, "turn_timeout").await, "timeout");
        assert_recovers(&rig, harness).await;
    }
    rig.finish().await;
}

#[tokio::test]
async fn a_turn_whose_transcript_is_deleted_does_not_commit() {
    let rig = Rig::start().await;
    for (harness, folder) in [("codex", "sessions"), ("shell", "transcripts")] {
        commit(&rig, harness).await;
        fail(&rig, harness, harness, &format!("rm -r /state/{harness}/{folder}/*"), "native_state_missing").await;
        assert_recovers(&rig, harness).await;
    }
    // Claude Code writes the rest of the turn to a new file.
    commit(&rig, "claude").await;
    fail(&rig, "claude", "claude", "rm /state/claude/projects/*/*.jsonl", "transcript_rewritten").await;
    assert_recovers(&rig, "claude").await;
    rig.finish().await;
}

#[tokio::test]
async fn running_out_of_memory_is_named() {
    let rig = Setup::default().every_agent("memory = '96MiB'").start().await;
    commit(&rig, "shell").await;
    let hog = "python3 -c 'b\"x\" * (512 << 20)'";
    assert_has(&execute(&rig, "shell", &format!("{hog} || echo survived")).await, "survived");
    fail(&rig, "shell", "shell", "false", "script_failed").await;
    assert_has(&fail(&rig, "shell", "shell", hog, "out_of_memory").await, "memory");
    assert_recovers(&rig, "shell").await;
    rig.finish().await;
}

#[tokio::test]
async fn a_full_folder_names_its_setting() {
    let sizes = "workspace_size = '2MiB'\nhome_size = '2MiB'\nstate_size = '2MiB'\ntmp_size = '2MiB'";
    let rig = Setup::default().every_agent(sizes).start().await;
    let fill = |folder: &str| format!("head -c 3000000 /dev/zero > {folder}/filler");
    commit(&rig, "shell").await;
    for (folder, setting) in [("/workspace", "workspace_size"), ("~", "home_size"), ("/tmp", "tmp_size")] {
        assert_has(&fail(&rig, "shell", "shell", &fill(folder), "workspace_full").await, setting);
    }
    let unnoticed = format!("{}; true", fill("/state"));
    assert_has(&fail(&rig, "shell", "shell", &unnoticed, "workspace_full").await, "state_size");

    let turn = rig.turn("shell", "shell", &format!("{}; true", fill("."))).await.completed();
    assert_has(&turn.statuses().concat(), "workspace_size");
    rig.stop("shell").await;
    let turn = rig.turn("shell", "shell", "rm filler; cat file").await.completed();
    assert_eq!((&*turn.run.answer, turn.statuses().concat().contains("is full")), ("committed\n", false));
    rig.finish().await;
}

#[tokio::test]
async fn a_container_that_dies_during_capture_leaves_the_head_alone() {
    let rig = Rig::start().await;
    commit(&rig, "shell").await;
    rig.arm("during_capture", "hold");
    let saboteur = async {
        rig.reached("during_capture").await;
        rig.remove_running_container().await;
        rig.release("during_capture");
    };
    tokio::join!(fail(&rig, "shell", "shell", "head -c 20000000 /dev/urandom > big", "sandbox_lost"), saboteur);

    let request = ListCheckpointsRequest { parent: "sessions/shell".to_owned(), ..Default::default() };
    assert_eq!(rig.checkpoints().list_checkpoints(request).await.unwrap().into_inner().checkpoints.len(), 1);
    assert_eq!(rig.shell("shell", "ls; cat file").await, "file\ncommitted");
    rig.finish().await;
}
