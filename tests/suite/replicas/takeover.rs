//! A turn outlives the replica that holds its lease. `takeover_harnesses.rs` shows the same for the real CLIs.

use std::path::Path;

use cairn_tests::rig::v1::RunState;
use cairn_tests::rig::{Setup, docker, until};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio_util::task::AbortOnDropHandle;

use super::begin_gated;

#[tokio::test]
async fn a_restarted_server_goes_on_with_its_turn_and_its_queue() {
    let mut rig = Setup::default().start().await;
    let run = begin_gated(&rig, "s", "once").await.run;
    let queued = rig.begin("shell", "s", "cat log").await.run;
    rig.restart().await;
    rig.open_gate().await;
    assert_eq!(rig.watch(&run).await.end().await.completed().text(), "waiting\ndone\n");
    assert_eq!(rig.watch(&queued).await.end().await.completed().text(), "once\n");
    rig.finish().await;
}

#[tokio::test]
async fn a_lost_sandbox_fails_the_run_and_leaves_the_head() {
    let mut rig = Setup::postgres().start().await;
    rig.shell("s", "echo kept > log").await;
    let watch = begin_gated(&rig, "s", "lost").await;
    rig.remove_running_container().await;
    watch.end().await.failed("sandbox_lost");

    let run = begin_gated(&rig, "s", "lost with its replica").await.run;
    let successor = rig.add_replica().await;
    rig.kill().await;
    rig.remove_running_container().await;
    let turn = successor.watch(&run).await.end().await;
    turn.failed("sandbox_lost");
    assert_eq!((turn.run.session_head.as_str(), turn.run.edits_discarded), ("sessions/s/checkpoints/1", true));
    assert_eq!(successor.shell("s", "cat log").await, "kept");
    rig.finish().await;
}

#[tokio::test]
async fn a_thawed_lease_holder_changes_nothing() {
    // Frozen while following the harness, with its checkpoint ready to commit, and about to pause the sandbox.
    for failpoint in [None, Some("before_commit"), Some("before_pause")] {
        let rig = Setup::postgres().start().await;
        failpoint.inspect(|failpoint| rig.arm(failpoint, "hold"));
        let run = begin_gated(&rig, "s", "first").await.run;
        if let Some(failpoint) = failpoint {
            rig.open_gate().await;
            rig.reached(failpoint).await;
        }
        let successor = rig.add_replica().await;
        rig.signal(Signal::STOP);
        if failpoint.is_none() {
            rig.open_gate().await;
        }
        assert_eq!(successor.watch(&run).await.end().await.completed().text(), "waiting\ndone\n");
        let (second, container) = (begin_gated(&successor, "s", "second").await, rig.container().await);

        failpoint.inspect(|failpoint| rig.release(failpoint));
        rig.signal(Signal::CONT);
        if failpoint == Some("before_pause") {
            let paused = [
                "events",
                "--since",
                "0",
                "--until",
                "0s",
                "--filter",
                &format!("container={container}"),
                "--format",
                "{{.Action}}",
            ];
            until("the late pause to be undone", async || docker::run(&paused).await.lines().any(|it| it == "unpause"))
                .await;
        } else {
            until("the old lease holder to give up", async || {
                rig.log().contains("taken over") || rig.log().contains("completed")
            })
            .await;
        }
        rig.open_gate().await;
        let second = second.end().await.completed();
        assert_eq!((second.checkpoint().turn, second.run.generation), (2, 1));
        assert_eq!(rig.shell("s", "cat log").await, "first\nsecond");
        assert_eq!(rig.container().await, container);
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_lease_holder_that_was_replaced_before_the_prompt_cannot_record_it() {
    let rig = Setup::postgres().start().await;
    rig.arm("before_record_prompt", "hold");
    let watch = rig.begin("shell", "s", "echo once >> log; cat log").await;
    rig.reached("before_record_prompt").await;
    // The write has to wait for the lock, and to see afterwards that the epoch has moved.
    let mut rival = rig.postgres.as_ref().unwrap().connect().await;
    sqlx::raw_sql("BEGIN; SELECT 1 FROM sessions FOR UPDATE").execute(&mut rival).await.unwrap();
    rig.release("before_record_prompt");
    let mut observer = rig.postgres.as_ref().unwrap().connect().await;
    let waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE 'UPDATE runs%'";
    until("the write to wait", async || sqlx::query(waiting).fetch_optional(&mut observer).await.unwrap().is_some())
        .await;
    sqlx::raw_sql("UPDATE sessions SET epoch = epoch + 1; COMMIT").execute(&mut rival).await.unwrap();

    let turn = watch.end().await.completed();
    assert_eq!((turn.text().as_str(), turn.run.attempts, turn.run.generation), ("once\n", 2, 2));
    rig.finish().await;
}

#[tokio::test]
async fn a_rolling_restart_fails_no_turn_and_repeats_no_response() {
    // With this lease, only a handover can let the turn go on before the test gives up.
    let mut rig = Setup::postgres().config("lease = '10m'").start().await;
    let run = rig
        .begin(
            "claude",
            "s",
            "RUN: echo x >> log\nHOLD: answer\nSAY: an answer that is long enough to come in several pieces",
        )
        .await
        .run;
    rig.model.held("answer").await;
    let mut second = rig.add_replica().await;
    rig.signal(Signal::TERM);
    until("the drain", async || rig.log().contains("stopping")).await;
    rig.model.release("answer");
    assert!(rig.exited().await.success());
    let turn = second.watch(&run).await.end().await.completed();
    assert_eq!(turn.text(), "an answer that is long enough to come in several pieces");
    assert_eq!(rig.model.requests().len(), 2, "the response in flight was asked for again");
    second.stop("s").await;

    let run = begin_gated(&second, "t", "once").await.run;
    rig.restart().await;
    second.terminate().await;
    rig.open_gate().await;
    assert_eq!(rig.watch(&run).await.end().await.completed().run.attempts, 1);
    assert_eq!(rig.shell("t", "cat log").await, "once");
    rig.finish().await;
}

#[tokio::test]
async fn a_container_that_a_dead_replica_paused_is_used_again() {
    let mut rig = Setup::postgres().start().await;
    rig.shell("s", "echo warm > /tmp/mark").await;
    let container = rig.container().await;
    until("the pause", async || docker::is_paused(&container).await).await;
    let successor = rig.add_replica().await;
    rig.kill().await;
    assert_eq!(successor.shell("s", "cat /tmp/mark").await, "warm");
    rig.finish().await;
}

#[tokio::test]
async fn a_database_crash_delays_a_turn_and_its_watchers() {
    let mut rig = Setup::postgres().start().await;
    let watch = begin_gated(&rig, "s", "once").await;
    rig.postgres.as_mut().unwrap().stop();
    rig.open_gate().await;
    until("the outage to be noticed", async || rig.log().contains("waiting for the database")).await;
    rig.postgres.as_mut().unwrap().resume().await;
    assert_eq!(watch.end().await.completed().text(), "waiting\ndone\n");

    rig.arm("before_commit", "hold");
    let watch = rig.begin("shell", "s", "echo twice >> log").await;
    rig.reached("before_commit").await;
    rig.postgres.as_mut().unwrap().stop();
    rig.release("before_commit");
    rig.postgres.as_mut().unwrap().resume().await;
    watch.end().await.completed();
    assert_eq!(rig.shell("s", "cat log").await, "once\ntwice");
    rig.finish().await;
}

#[tokio::test]
async fn an_outage_of_the_database_fails_no_run_on_its_last_attempt_or_after_its_prompt() {
    let rig = Setup::postgres().start().await;
    let (first, last) = (begin_gated(&rig, "s", "one").await, rig.begin("shell", "s", "echo two >> log").await);
    let used_up = "UPDATE runs SET attempts = 3 WHERE attempts = 0";
    let updated = sqlx::query(used_up).execute(&mut rig.postgres.as_ref().unwrap().connect().await).await;
    assert_eq!(updated.unwrap().rows_affected(), 1);
    rig.arm("after_lease", "error");
    rig.open_gate().await;
    first.end().await.completed();
    assert_eq!(last.end().await.completed().run.attempts, 4);
    rig.reached("after_lease").await;

    rig.arm("before_capture", "error");
    assert_eq!(rig.shell("s", "echo three >> log; cat log").await, "one\ntwo\nthree");
    rig.reached("before_capture").await;
    assert_eq!(rig.shell("s", "cat log").await, "one\ntwo\nthree");
    rig.finish().await;
}

#[tokio::test]
async fn a_write_whose_reply_was_lost_happens_once() {
    for setup in Setup::each_database() {
        let rig = setup.start().await;
        for (turn, failpoint) in (1..).zip(["after_record_prompt", "after_append", "after_commit"]) {
            rig.arm(failpoint, "error");
            let taken = rig.turn("shell", "s", "echo x >> log; wc -l < log").await.completed();
            rig.reached(failpoint).await;
            assert_eq!((taken.text(), taken.checkpoint().turn, taken.run.generation), (format!("{turn}\n"), turn, 1));
        }
        // The lease holder knows that it committed, so it keeps the sandbox warm.
        until("the pause", async || docker::is_paused(&rig.container().await).await).await;
        rig.finish().await;
    }
}

#[tokio::test]
async fn the_lease_is_renewed_through_a_slow_store() {
    let rig = Setup::postgres().config("lease = '2s'").start().await;
    rig.arm("before_put_pack", "hold");
    let watch = rig.begin("shell", "s", "echo x > log").await;
    rig.reached("before_put_pack").await;
    let rival = rig.add_replica().await;
    // The store's slowness is the scenario: three leases.
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    assert_eq!(rival.run(&watch.run).await.state(), RunState::Running);
    rig.release("before_put_pack");
    assert_eq!(watch.end().await.completed().statuses(), [""; 0], "it was taken over");
    assert_eq!(rig.packs().len(), 1);
    rig.finish().await;
}

#[tokio::test]
async fn replicas_with_their_own_daemons_prefer_the_one_that_has_the_sandbox() {
    let mut rig = Setup::postgres().start().await;
    rig.shell("s", "echo kept > log").await;
    let socket = rig.folder().join("docker.sock");
    let _daemon = daemon_under_another_id(&socket).await;
    let far = rig.setup.clone().config(&format!("docker.host = 'unix://{}'", socket.display()));
    let far = rig.try_replica(&far).await.unwrap();
    for _ in 0..3 {
        assert!(far.turn("shell", "s", "true").await.completed().run.warm);
    }

    // However overdue a turn looks, as after an outage, it is left to the replica that can reach it.
    let watch = begin_gated(&far, "s", "kept too").await;
    rig.signal(Signal::STOP);
    let mut database = rig.postgres.as_ref().unwrap().connect().await;
    for change in ["UPDATE replicas SET expires_at = expires_at + 600000", "UPDATE sessions SET due_at = 1"] {
        sqlx::query(change).execute(&mut database).await.unwrap();
    }
    far.shell("elsewhere", "true").await;
    far.stop("elsewhere").await;
    rig.signal(Signal::CONT);
    rig.open_gate().await;
    watch.end().await.completed();

    let run = begin_gated(&far, "s", "lost").await.run;
    rig.kill().await;
    sqlx::query("DELETE FROM replicas").execute(&mut database).await.unwrap();
    far.watch(&run).await.end().await.failed("sandbox_unreachable");
    let restored = far.turn("shell", "s", "cat log").await.completed();
    assert_eq!((restored.text().as_str(), restored.run.generation), ("kept\nkept too\n", 2));
    rig.finish().await;
}

/// The real daemon behind a socket that gives another id, which is all that a replica tells daemons apart by.
async fn daemon_under_another_id(socket: &Path) -> AbortOnDropHandle<()> {
    let id = docker::run(&["info", "--format", "{{.ID}}"]).await.into_bytes();
    let listener = UnixListener::bind(socket).unwrap();
    AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (id, daemon) = (id.clone(), UnixStream::connect(docker::socket()).await.unwrap());
            let ((mut requests, mut to_client), (mut replies, mut to_daemon)) =
                (client.into_split(), daemon.into_split());
            tokio::spawn(async move { tokio::io::copy(&mut requests, &mut to_daemon).await });
            tokio::spawn(async move {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(count @ 1..) = replies.read(&mut buffer).await {
                    if let Some(at) = buffer[..count].windows(id.len()).position(|window| window == id) {
                        buffer[at] = b'_';
                    }
                    let _ = to_client.write_all(&buffer[..count]).await;
                }
            });
        }
    }))
}
