//! A crash on each side of every durable step of a request and of an input.

use cairn_tests::rig::v1::{Decision, StopReason};
use cairn_tests::rig::{Rig, Setup, eventually};

use super::with_approvals;
use crate::harnesses::{CLIS, assert_has};

const DELIVERY_STEPS: [&str; 3] = ["before_deliver_input", "after_deliver_input", "after_settle_input"];

#[tokio::test]
async fn claude_runs_what_was_approved_once_and_nothing_else_on_sqlite() {
    crash_at_every_step(Setup::default(), CLIS[0]).await;
}

#[tokio::test]
async fn codex_runs_what_was_approved_once_and_nothing_else_on_postgres() {
    crash_at_every_step(Setup::postgres().config("lease = '1s'"), CLIS[1]).await;
}

async fn crash_at_every_step(setup: Setup, harness: &str) {
    let (mut rig, agent) = (with_approvals(setup).start().await, &format!("{harness}-asks"));
    let open_request = async |rig: &Rig| eventually("a request", async || rig.open_requests().await.pop()).await;
    let mut expected = String::new();
    for step in
        ["before_open_request", "after_open_request", "before_answer", "after_answer"].into_iter().chain(DELIVERY_STEPS)
    {
        let is_opening = step.ends_with("open_request");
        let decisions = if is_opening { &[Decision::Allow][..] } else { &[Decision::Allow, Decision::Deny] };
        for &decision in decisions {
            rig.arm(step, "crash");
            let run = rig
                .submit(cairn_tests::rig::submission(agent, "s", &format!("RUN: echo {step} {decision:?} >> log")))
                .await
                .unwrap();
            if !is_opening {
                let _ = rig.answer(&open_request(&rig).await, decision, "").await;
            }
            restart_after(&mut rig, step).await;
            if is_opening || step == "before_answer" {
                rig.answer(&open_request(&rig).await, decision, "").await.unwrap();
            }
            let turn = rig.watch(&run).await.end().await.completed();
            assert_eq!(
                turn.resolutions().iter().map(|it| it.answer.as_ref().unwrap().decision()).collect::<Vec<_>>(),
                [decision]
            );
            expected += &if decision == Decision::Allow { format!("{step} Allow\n") } else { String::new() };
            assert_eq!(String::from_utf8(rig.read("s", "log").await.unwrap()).unwrap(), expected);
        }
    }

    // An open request holds the turn still, while a steer and then an interrupt meet the crash.
    for step in ["after_store_input"].into_iter().chain(DELIVERY_STEPS) {
        let watch = rig.begin(agent, "s", "RUN: true").await;
        let (run, request) = (watch.run, open_request(&rig).await);
        rig.arm(step, "crash");
        let _ = rig.steer(&run, "PS: once").await;
        restart_after(&mut rig, step).await;
        assert!(rig.steer(&run, "PS: once").await.unwrap());
        rig.answer(&request, Decision::Allow, "").await.unwrap();
        let turn = rig.watch(&run).await.end().await.completed();
        assert_has(&turn.run.answer, r#"HEARD: ["PS: once"]"#);
        assert_eq!(turn.steers().len(), 1, "{step}");

        let run = rig.begin(agent, "s", "RUN: echo unanswered >> log").await.run;
        open_request(&rig).await;
        rig.arm(step, "crash");
        let _ = rig.interrupt(&run).await;
        restart_after(&mut rig, step).await;
        let turn = rig.watch(&run).await.end().await.completed();
        assert_eq!((turn.run.stop_reason(), turn.checkpoint().changed_files), (StopReason::Interrupted, 0), "{step}");
    }
    rig.finish().await;
}

async fn restart_after(rig: &mut Rig, step: &str) {
    rig.reached(step).await;
    rig.exited().await;
    rig.restart().await;
}

#[tokio::test]
async fn any_replica_takes_an_answer_or_a_steer_and_a_request_outlives_its_own() {
    let mut rig = with_approvals(Setup::postgres()).start().await;
    let mut watch = rig.begin("claude-asks", "s", "RUN: echo one >> log\nRUN: echo two >> log").await;
    let (first, other) = (watch.until_request().await, rig.add_replica().await);
    assert!(other.steer(&watch.run, "PS: from afar").await.unwrap());
    other.answer(&first, Decision::Allow, "").await.unwrap();
    let second = watch.until_request().await;
    rig.kill().await;
    other.answer(&second, Decision::Allow, "").await.unwrap();
    assert_has(&other.watch(&watch.run).await.end().await.completed().run.answer, "PS: from afar");
    assert_eq!(other.read("s", "log").await.unwrap(), b"one\ntwo\n");
    rig.finish().await;
}

#[tokio::test]
async fn a_crash_during_a_salvage_loses_nothing() {
    let mut rig = Rig::start().await;
    for step in ["before_salvage", "during_capture", "before_fail", "after_fail"] {
        rig.arm(step, "crash");
        let run = rig
            .submit(cairn_tests::rig::submission("shell", "s", &format!("echo {step} >> log; exit 1")))
            .await
            .unwrap();
        restart_after(&mut rig, step).await;
        rig.watch(&run).await.end().await.failed("script_failed");
        rig.recover(&run).await.unwrap();
    }
    assert_eq!(rig.shell("s", "xargs < log").await, "before_salvage during_capture before_fail after_fail");
    rig.finish().await;
}

#[tokio::test]
async fn crashes_are_not_held_against_a_run_that_is_only_waiting() {
    let mut rig = with_approvals(Setup::postgres().config("lease = '1s'")).start().await;
    let mut watch = rig.begin("codex-asks", "s", "RUN: true").await;
    let (request, mut database) = (watch.until_request().await, rig.postgres.as_ref().unwrap().connect().await);
    let mut last_epoch = 0;
    for _ in 0..3 {
        last_epoch = eventually("the wait to count as quiet", async || {
            let query = sqlx::query_scalar::<_, Option<i64>>("SELECT quiet_epoch FROM waits");
            query.fetch_one(&mut database).await.unwrap().filter(|epoch| *epoch > last_epoch)
        })
        .await;
        rig.restart().await;
    }
    rig.answer(&request, Decision::Allow, "").await.unwrap();
    rig.watch(&watch.run).await.end().await.completed();
    assert!(!rig.logs().contains("may have crashed its replicas"));
    rig.finish().await;
}
