//! Schemas and answers that cost more than they look, and runs that crash their replica.

use cairn_tests::hostile::{branching_schema, deep_schema};
use cairn_tests::rig::v1::{Run, RunState, Submission};
use cairn_tests::rig::{Rig, Setup, eventually, reason, submission, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::begin_neighbour;

#[tokio::test]
async fn a_costly_schema_gets_its_verdict_or_a_named_limit_and_no_replica_notices() {
    let rig = Rig::start().await;
    let neighbour = begin_neighbour(&rig, "neighbour").await;
    let before = rig.status("VmHWM");

    rig.take(deep_schema("s", 8)).await.completed();
    rig.take(branching_schema("s", 4, json!(1))).await.completed();
    assert!(rig.take(branching_schema("s", 3, json!("x"))).await.failed("output_invalid").contains("does not match"));
    for (costly, limit) in [
        (deep_schema("s", 1500), "MiB of memory and stack"),
        (branching_schema("s", 9, json!("x")), "more than the limit of"),
        (branching_schema("s", 20, json!(1)), "more than the limit of"),
    ] {
        let turn = rig.take(costly).await;
        assert!(turn.failed("output_invalid").contains(limit), "{:?}", turn.run.error);
    }

    assert!(rig.status("VmHWM") < before + (64 << 10));
    until("only the neighbour's sandbox", async || rig.containers().await.len() == 1).await;
    rig.open_gate().await;
    neighbour.end().await.completed();
    rig.finish().await;
}

/// Submits a turn whose answer takes seconds to check, and stops its checker so that it would take for ever.
async fn stop_the_checker(rig: &Rig, agent: &str) -> (Run, String) {
    let run = rig.submit(Submission { agent: agent.into(), ..branching_schema(agent, 20, json!(1)) }).await.unwrap();
    let child = || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", rig.pid())).unwrap().flatten();
        let mut lists = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok());
        lists.find_map(|list| list.split_whitespace().next()?.parse::<i32>().ok())
    };
    // A child that is stopped before it has become the checker also stops the replica's thread that started it.
    let is_checker =
        |pid: &i32| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|name| name == b"cairn-schema-checker\0");
    let checker = eventually("the checker", async || child().filter(is_checker)).await;
    kill_process(Pid::from_raw(checker).unwrap(), Signal::STOP).unwrap();
    (run, format!("/proc/{checker}"))
}

#[tokio::test]
async fn a_cancel_and_the_timeout_end_a_check() {
    let rig = Setup::default().config("agents.brief = { harness = 'shell', timeout = '5s' }").start().await;
    let (run, checker) = stop_the_checker(&rig, "shell").await;
    assert_eq!(rig.cancel(&run).await.state(), RunState::Cancelled);
    until("the checker to end", async || !std::fs::exists(&checker).unwrap()).await;

    let (run, checker) = stop_the_checker(&rig, "brief").await;
    assert!(rig.watch(&run).await.end().await.failed("turn_timeout").contains("being checked"));
    until("the checker to end", async || !std::fs::exists(&checker).unwrap()).await;
    rig.finish().await;
}

#[tokio::test]
async fn true_and_false_are_schemas() {
    let rig = Rig::start().await;
    assert_eq!(rig.cli_ok(&["run", "--agent", "shell", "--schema", "true", "echo '[1]'"]).await.trim(), "[1]");
    let with = |schema: &str| Submission { output_schema: schema.into(), ..submission("shell", "s", "echo 1") };
    assert_eq!(rig.take(with(" true\r\n")).await.completed().run.structured_output, "1");
    rig.take(with("false")).await.failed("output_invalid");
    assert_eq!(reason(rig.submit(with("null")).await), "schema_invalid");
    rig.finish().await;
}

#[tokio::test]
async fn a_run_that_crashes_every_replica_fails_and_its_neighbours_go_on() {
    for setup in Setup::each_database() {
        let mut rig = setup.armed("after_start_of_poison", "crash").start().await;
        let neighbours = [begin_neighbour(&rig, "first").await.run, begin_neighbour(&rig, "second").await.run];
        let poison = Submission { run_id: "poison".into(), ..submission("shell", "s", "echo x >> file") };
        let poison = rig.submit(poison).await.unwrap();
        rig.exited().await;

        let mut crashes = 1;
        let survivor = loop {
            if let Ok(mut replica) = rig.try_replica(&rig.setup).await {
                until("a crash or a verdict", async || {
                    !replica.is_running() || replica.log().contains("replica_crashed")
                })
                .await;
                if replica.is_running() {
                    break replica;
                }
            }
            crashes += 1;
            assert!(crashes <= 4, "the run is still being taken over");
        };
        survivor.watch(&poison).await.end().await.failed("replica_crashed");
        until("the run's sandbox to go", async || rig.containers().await.len() == 2).await;
        rig.open_gates().await;
        for neighbour in &neighbours {
            let turn = survivor.watch(neighbour).await.end().await.completed();
            assert_eq!(survivor.read(&turn.checkpoint().name, "file").await.unwrap(), b"edited\n");
        }
        assert_eq!(survivor.shell("s", "ls").await, "");
        { survivor }.terminate().await;
        rig.finish().await;
    }
}

#[tokio::test]
async fn handing_a_run_over_on_purpose_never_counts_against_it() {
    let mut rig = Rig::start().await;
    let run = begin_neighbour(&rig, "s").await.run;
    for _ in 0..9 {
        rig.terminate().await;
        rig.restart().await;
        until("the takeover", async || rig.log().contains("taking over")).await;
    }
    rig.open_gate().await;
    rig.watch(&run).await.end().await.completed();
    assert!(!rig.logs().contains("may have crashed"));
    rig.finish().await;
}
