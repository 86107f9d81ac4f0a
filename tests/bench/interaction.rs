//! What is measured of steers, answers, interrupts and visits.

use std::time::{Duration, Instant};

use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::v1::visit_request::Item;
use cairn_tests::rig::v1::{Decision, StopReason, Terminal, VisitStart};
use cairn_tests::rig::{Client, Rig, Setup, submission, until, visit_of};
use tokio::time::sleep;

use crate::samples::{Results, Unit, timed};

const INPUTS: usize = 20;
const INTERRUPTS: usize = 10;
const WAITING_RUNS: u64 = 500;
/// Between samples, so that each finds the machine at rest, as a person's input would.
const PAUSE: Duration = Duration::from_millis(100);

pub async fn latencies(results: &mut Results) {
    let asking = |harness| format!("agents.{harness}-asks = {{ harness = '{harness}', ask = ['Bash'] }}");
    let rig =
        Setup::postgres().config("lease = '15s'").config(&asking("claude")).config(&asking("codex")).start().await;
    for agent in ["claude-asks", "codex-asks"] {
        // The other replica joins only now, so that the first holds the lease.
        let mut watch = rig.begin(agent, agent, &"RUN: true\n".repeat(2 * INPUTS)).await;
        let (mut request, mut other) = (watch.until_request().await, rig.add_replica().await);
        for number in 0..2 * INPUTS {
            let (client, which): (&Client, _) = if number % 2 == 0 { (&rig, "same") } else { (&other, "other") };
            sleep(PAUSE).await;
            let began = Instant::now();
            assert!(client.steer(&watch.run, &format!("PS: {number}")).await.unwrap());
            results.add_time(&format!("steer, {which} replica"), began.elapsed());

            sleep(PAUSE).await;
            let began = Instant::now();
            client.answer(&request, Decision::Allow, "").await.unwrap();
            watch.until(|kind| matches!(kind, Kind::RequestResolved(_))).await;
            results.add_time(&format!("answer, {which} replica"), began.elapsed());
            if number + 1 < 2 * INPUTS {
                request = watch.until_request().await;
            }
        }
        watch.end().await.completed();
        other.terminate().await;
    }
    for agent in ["claude", "codex", "shell"] {
        interrupts(results, &rig, agent).await;
    }
    keystrokes(results, &rig).await;
    rig.finish().await;
}

async fn interrupts(results: &mut Results, rig: &Rig, agent: &str) {
    let command = "date > file; echo begun; sleep 600";
    for _ in 0..INTERRUPTS {
        let mut watch = rig
            .begin(agent, agent, &if agent == "shell" { command.to_owned() } else { format!("RUN: {command}") })
            .await;
        watch.until(|kind| matches!(kind, Kind::Text(_) | Kind::ToolCall(_))).await;
        sleep(Duration::from_secs(1)).await;
        let began = Instant::now();
        rig.interrupt(&watch.run).await.unwrap();
        let turn = watch.end().await.completed();
        results.add_time(&format!("interrupt to commit, {agent}"), began.elapsed());
        assert_eq!((turn.run.stop_reason(), turn.checkpoint().changed_files), (StopReason::Interrupted, 1));
    }
}

/// Bash echoes each key itself, as its line editor has the terminal in raw mode.
async fn keystrokes(results: &mut Results, rig: &Rig) {
    let terminal = Some(Terminal { r#type: "xterm".into(), size: None });
    let mut visit = rig.visit(VisitStart { terminal, ..visit_of("shell", "PS1=ready bash --norc") }).await.unwrap();
    visit.until_output("ready").await;
    for key in ('a'..='z').cycle().take(200) {
        sleep(PAUSE / 4).await;
        visit.output.clear();
        let began = Instant::now();
        visit.send(Item::Input(key.to_string().into())).await;
        visit.until_output(&key.to_string()).await;
        results.add_time("keystroke's echo", began.elapsed());
    }
}

/// Each run is a script in a real container, which waits for leave to reach a host.
pub async fn waiting(results: &mut Results) {
    let config = "lease = '15s'\nworkers = 4\nagents.asking = { harness = 'shell', ask_hosts = true }";
    let rig = Setup::postgres().config(config).with_metrics().start().await;
    let mut database = rig.postgres.as_ref().unwrap().connect().await;
    let mut measure = async |results: &mut Results, turns: &str, queries: &str| {
        timed(&rig, "shell", "s", "true").await;
        for number in 0..40 {
            sleep(PAUSE).await;
            results.add_turn(turns, &timed(&rig, "shell", "s", &format!("echo {number} > file")).await);
        }
        // Postgres publishes its counts up to ten seconds late.
        let mut count_after = async |seconds| {
            sleep(Duration::from_secs(seconds)).await;
            let query = "SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = current_database()";
            sqlx::query_scalar::<_, i64>(query).fetch_one(&mut database).await.unwrap()
        };
        let (before, after) = (count_after(12).await, count_after(60).await);
        results.add(queries, Unit::Count, (after - before) as f64 / 60.0);
    };
    measure(results, "warm, no run waiting", "no run waiting, queries a second").await;
    for number in 1..=WAITING_RUNS {
        rig.submit(submission("asking", &format!("s{number}"), "curl -s http://unlisted.example")).await.unwrap();
        if number % 50 == 0 {
            until("the requests", async || rig.metric("cairn_waiting_runs").await == number).await;
        }
    }
    measure(results, "warm, 500 runs waiting, 4 workers", "500 waiting runs, queries a second").await;
    results.add("500 waiting runs, coordinator's memory", Unit::Bytes, rig.status("VmRSS") as f64 * 1024.0);
    let requests = cairn_tests::rig::v1::ListRequestsRequest { page_size: 1000, ..Default::default() };
    assert_eq!(rig.requests().list_requests(requests).await.unwrap().into_inner().requests.len() as u64, WAITING_RUNS);
    rig.finish().await;
}
