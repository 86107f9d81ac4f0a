//! A crash on each side of every durable step of a turn.

use cairn_tests::rig::v1::RunState;
use cairn_tests::rig::{Rig, Setup, submission, until};

/// The steps that get a turn its sandbox, in order.
const COLD_STEPS: [&str; 8] = [
    "before_submit",
    "after_submit",
    "after_lease",
    "before_record_sandbox",
    "before_create_sandbox",
    "after_create_sandbox",
    "after_claim_sandbox",
    "after_restore",
];

/// The steps that follow, which are the same in a new sandbox and a warm one.
const LATER_STEPS: [&str; 13] = [
    "before_record_prompt",
    "after_record_prompt",
    "after_start",
    "before_append",
    "after_append",
    "before_capture",
    "during_capture",
    "before_register_pack",
    "before_put_pack",
    "after_put_pack",
    "before_commit",
    "after_commit",
    "before_pause",
];

#[tokio::test]
async fn every_step_can_crash_on_sqlite() {
    crash_at_every_step(Setup::default()).await;
}

#[tokio::test]
async fn every_step_can_crash_on_postgres() {
    crash_at_every_step(Setup::postgres().config("lease = '1s'")).await;
}

async fn crash_at_every_step(setup: Setup) {
    let mut rig = setup.config("gc_delay = '0s'").start().await;
    rig.shell("s", ": > log").await;
    let mut expected = String::new();
    for (turn, step) in (2..).zip(LATER_STEPS.into_iter().chain(COLD_STEPS)) {
        if COLD_STEPS.contains(&step) {
            rig.stop("s").await;
        }
        let mut request = submission("shell", "s", &format!("echo {step} >> log; cat log"));
        request.run_id = step.to_owned();
        crash(&mut rig, step, async |rig| drop(rig.submit(request.clone()).await)).await;

        // The sandbox and the checkpoint both hold every earlier turn, and this one ran once.
        expected += &format!("{step}\n");
        let taken = rig.take(request).await.completed();
        assert_eq!((taken.text(), taken.checkpoint().turn), (expected.clone(), turn), "{step}");
        assert_eq!(rig.session("s").await.head, taken.checkpoint().name);
        assert_eq!(rig.read("s", "log").await.unwrap(), expected.as_bytes(), "{step}");
    }

    for step in ["before_fail", "after_fail", "before_destroy", "after_destroy"] {
        rig.shell("s", "true").await;
        until("earlier sandboxes to go", async || rig.containers().await.len() == 1).await;
        let head = rig.session("s").await.head;
        let mut request = submission("shell", "s", "echo lost >> log; exit 1");
        request.run_id = step.to_owned();
        crash(&mut rig, step, async |rig| drop(rig.submit(request.clone()).await)).await;
        let run = rig.take(request).await.run;
        assert_eq!(
            (run.state(), super::reason_of(&run), run.session_head.as_str()),
            (RunState::Failed, "script_failed", &*head)
        );
    }
    assert_eq!(rig.shell("s", "cat log").await, expected.trim());

    rig.stop("s").await;
    until("leaks to drain", async || rig.containers().await.is_empty()).await;
    until("abandoned packs to go", async || {
        rig.collect(false).await;
        rig.packs().len() as i64 == rig.check(false).await.1.packs
    })
    .await;
    rig.finish().await;
}

async fn crash(rig: &mut Rig, step: &str, cause: impl AsyncFnOnce(&Rig)) {
    rig.arm(step, "crash");
    cause(rig).await;
    rig.reached(step).await;
    rig.exited().await;
    rig.restart().await;
}
