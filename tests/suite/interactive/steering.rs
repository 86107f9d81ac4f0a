//! Steers and interrupts.

use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::v1::{RunState, StopReason};
use cairn_tests::rig::{GATE, Rig, Setup, docker, reason, submission};

use super::gate;
use crate::harnesses::{CLIS, assert_has, assert_lacks, last_request, recall, run};

pub async fn steers_arrive_once_and_in_order(rig: &Rig, harness: &str) {
    let session = &format!("steer-{harness}");
    let mut watch = rig.begin(harness, session, &format!("RUN: {}; echo finished", gate(harness, session))).await;
    rig.model.held(session).await;
    for text in ["PS: first", "PS: second", "PS: first"] {
        assert!(rig.steer(&watch.run, text).await.unwrap());
    }
    rig.model.release(session);
    watch.until_text("HEARD").await;
    let turn = watch.end().await.completed();
    assert_has(&turn.run.answer, "finished");
    assert_has(&turn.run.answer, r#"HEARD: ["PS: first", "PS: second"]"#);
    let steers: Vec<_> = turn.steers().iter().map(|steer| (&*steer.author, &*steer.text)).collect();
    assert_eq!(steers, [("admin", "PS: first"), ("admin", "PS: second")]);
    assert_eq!(reason(rig.steer(&turn.run, "PS: late").await), "steer_too_late");
}

/// The command ignores the signals that ask it to stop, and would go on writing if it were left alive.
pub async fn an_interrupt_keeps_the_work_so_far(rig: &Rig, harness: &str) {
    let session = &format!("interrupt-{harness}");
    let command = "trap '' INT TERM HUP; echo half > file; for _ in {1..6000}; do echo >> ticks; sleep 0.1; done";
    let prompt = run(
        harness,
        &format!("({command}) & until [ -e ticks ]; do sleep 0.01; done; {}; wait", signal(harness, session)),
    );
    let mut watch = rig.begin(harness, session, &prompt).await;
    if harness == "shell" {
        watch.until_text("begun").await
    } else {
        rig.model.held(session).await
    }
    rig.interrupt(&watch.run).await.unwrap();
    let turn = watch.end().await.completed();
    assert_eq!((turn.run.stop_reason(), &turn.run.left_processes[..]), (StopReason::Interrupted, &[][..]));
    assert!(turn.kinds().any(|kind| matches!(kind, Kind::Interrupt(by) if by.author == "admin")));
    assert_eq!(rig.read(session, "file").await.unwrap(), b"half\n");

    let next = rig
        .turn(harness, session, &run(harness, "cat file; ! grep -l 'tick[s]' /proc/[0-9]*/cmdline"))
        .await
        .completed();
    assert!(next.run.warm && next.run.answer.trim_end().ends_with("half"), "{:?}", next.run);
    if harness != "shell" {
        rig.fork(&turn.checkpoint().name, &format!("{session}-cold")).await.unwrap();
        assert_eq!(recall(rig, harness, &format!("{session}-cold")).await, [prompt]);
    }
}

fn signal(harness: &str, name: &str) -> String {
    if harness == "shell" { "echo begun".to_owned() } else { gate(harness, name) }
}

#[tokio::test]
async fn both_clis_take_steers_during_a_command_a_reply_and_the_queue() {
    let rig = Rig::start().await;
    for harness in CLIS {
        steers_arrive_once_and_in_order(&rig, harness).await;

        // No tool call follows, so the model has to be asked once more.
        let (session, hold) = (&format!("steer-{harness}"), &format!("reply-{harness}"));
        let replying = rig.begin(harness, session, &format!("HOLD: {hold}")).await;
        let queued = rig.begin(harness, session, "RUN: true").await;
        rig.model.held(hold).await;
        assert!(rig.steer(&replying.run, "PS: during the reply").await.unwrap());
        assert!(!rig.steer(&queued.run, "PS: in the queue").await.unwrap());
        rig.model.release(hold);
        assert_eq!(replying.end().await.completed().run.answer, r#"HEARD: ["PS: during the reply"]"#);
        assert_has(&queued.end().await.completed().run.answer, r#"HEARD: ["PS: in the queue"]"#);
    }
    rig.finish().await;
}

#[tokio::test]
async fn every_harness_can_be_interrupted_in_a_command() {
    let rig = Rig::start().await;
    for harness in crate::harnesses::ALL {
        an_interrupt_keeps_the_work_so_far(&rig, harness).await;
    }
    let running = rig.begin("shell", "s", GATE).await;
    let queued = rig.submit(submission("shell", "s", "true")).await.unwrap();
    assert_eq!(rig.interrupt(&queued).await.unwrap().state(), RunState::Cancelled);
    assert_eq!(reason(rig.steer(&running.run, "left").await), "invalid_argument");
    rig.interrupt(&running.run).await.unwrap();
    running.end().await;
    rig.finish().await;
}

#[tokio::test]
async fn an_interrupt_stops_a_reply_and_sub_agents() {
    let rig = Rig::start().await;
    for harness in CLIS {
        let hold = &format!("reply-{harness}");
        let watch = rig.begin(harness, harness, &format!("HOLD: {hold}")).await;
        rig.model.held(hold).await;
        rig.interrupt(&watch.run).await.unwrap();
        assert_eq!(watch.end().await.completed().run.stop_reason(), StopReason::Interrupted);
        rig.model.hung_up(hold).await;

        let hold = &format!("child-{harness}");
        let watch = rig
            .begin(harness, harness, &format!("SPAWN: RUN: touch begun\\nRUN: {}; touch late", gate(harness, hold)))
            .await;
        rig.model.held(hold).await;
        rig.interrupt(&watch.run).await.unwrap();
        assert_eq!(watch.end().await.completed().run.stop_reason(), StopReason::Interrupted);
        rig.model.release(hold);
        let listed = rig.turn(harness, harness, "RUN: sleep 0.5; ls").await.completed().run.answer;
        assert_has(&listed, "begun");
        assert_lacks(&listed, "late");
        assert_has(&last_request(&rig).to_string(), &format!("HOLD: reply-{harness}"));
    }
    rig.finish().await;
}

#[tokio::test]
async fn a_harness_that_ignores_an_interrupt_fails_with_a_salvage() {
    let rig = Setup::default().start().await;
    let watch = rig
        .begin("claude", "s", &format!("RUN: echo work > file; kill -STOP $PPID; {}", gate("claude", "stopped")))
        .await;
    rig.model.held("stopped").await;
    assert_has(&docker::run(&["top", &rig.container().await, "-o", "pid,state,comm"]).await, "T");
    rig.interrupt(&watch.run).await.unwrap();
    let turn = watch.end().await;
    turn.failed("interrupt_ignored");
    rig.recover(&turn.run).await.unwrap();
    assert_eq!(rig.read("s", "file").await.unwrap(), b"work\n");
    rig.finish().await;
}
