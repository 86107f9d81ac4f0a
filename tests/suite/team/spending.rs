//! Caps on spending. Every scripted request costs a dollar here.

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Setup, reason, submission};
use cairn_tests::web::{WebServer, reply};
use futures::future::join_all;
use serde_json::Value;

use super::second_replica;
use crate::harnesses::{CLIS, assert_has, recall};

const PRICES: &str = "prices.claude-opus-5-6 = { input = 10000, output = 0 }
                      prices.'gpt-6.1-sol' = { input = 10000, output = 0 }
                      webhooks.allow_private_hosts = ['127.0.0.1']";

fn long_turn() -> String {
    (1..=12).map(|step| format!("RUN: touch step{step}\n")).collect()
}

#[tokio::test]
async fn at_a_cap_a_turn_ends_with_its_work_and_no_other_begins() {
    for (setup, harness) in Setup::each_database().into_iter().zip(CLIS) {
        let caps = "[spending]\nper_owner = { usd = 5, period = 'month' }\nowners.bob = { usd = 50, period = 'week' }";
        let rig = setup.config(PRICES).config(caps).start().await;
        let (ann, receiver) = (rig.as_user("ann").await, WebServer::start(|_| reply(200, &[], "")).await);
        ann.add_webhook("w", &receiver.url(), false).await.unwrap();
        let running = ann.begin(harness, "s", &long_turn()).await;
        let queued = ann.begin(harness, "s", "hello").await;

        let capped = running.end().await.completed();
        assert_eq!((capped.run.stop_reason(), rig.model.served()), (StopReason::SpendingCap, 5));
        assert_eq!(capped.checkpoint().changed_files, 5);
        let warnings: Vec<_> = capped.statuses().into_iter().filter(|status| status.starts_with("warning")).collect();
        assert!(
            matches!(warnings[..], [only] if only.contains("ann has spent $4.00 of a cap of $5.00 a month")),
            "{warnings:?}"
        );
        queued.end().await.failed("spending_cap_reached");
        let refusal = ann.submit(submission(harness, "new", "hello")).await.unwrap_err();
        let reset = ann.usage_by(UsageGrouping::Owner).await.caps[0].reset_time.unwrap();
        assert_has(refusal.message(), &format!("resets at {reset}"));
        assert!(reset.to_string().ends_with("-01T00:00:00Z"));
        let mut events: Vec<_> =
            ann.deliveries("w").await.into_iter().filter(|it| it.event.starts_with("spending")).collect();
        events.sort_by_key(|delivery| delivery.event.clone());
        let spent: Vec<_> = events
            .iter()
            .map(|it| serde_json::from_str::<Value>(&it.body).unwrap()["data"]["spent_usd"].clone())
            .collect();
        assert_eq!(spent, [5.0, 4.0]);

        // What costs nothing goes on, and so does a guest with a cap of their own.
        ann.shell("free", "true").await;
        let bob = rig.as_user("bob").await;
        ann.share("s", "bob", true).await;
        bob.naming("ann").turn(harness, "s", "hello").await.completed();
        assert_eq!(reason(ann.submit(submission(harness, "s", "hello")).await), "spending_cap_reached");
        rig.rewrite_config(&rig.setup.clone().config("spending.per_owner.usd = 6"));
        rig.reload().await.unwrap();
        assert_has(&recall(&ann, harness, "s").await[0], "step12");
        rig.finish().await;
    }
}

#[tokio::test]
async fn parallel_runs_overshoot_the_deployments_cap_only_by_their_requests_in_flight() {
    for setup in Setup::each_database() {
        let rig = setup
            .config(PRICES)
            .config("workers = 4\nspending.deployment = { usd = 14, period = 'month' }")
            .start()
            .await;
        let _other = second_replica(&rig).await;
        let count = if rig.postgres.is_some() { 6 } else { 3 };
        let script = format!("RUN: {}\n{}", crate::interactive::gate("codex", "all"), long_turn());
        let mut watches = Vec::new();
        for owner in 0..count {
            let mut watch = rig.as_user(&format!("owner{owner}")).await.begin("codex", "s", &script).await;
            watch.until_tool_call().await;
            watches.push(watch);
        }
        rig.model.release("all");
        for turn in join_all(watches.into_iter().map(|watch| watch.end())).await {
            assert_eq!(turn.completed().run.stop_reason(), StopReason::SpendingCap);
        }
        let served = rig.model.served();
        // Each gate is a request too, which names no model and costs less than a cent.
        assert!((14..14 + count).contains(&(served - count)), "{served}");
        assert_eq!(rig.total_usage().await.requests, served);
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_turn_that_is_taken_over_as_it_stops_keeps_its_limit_and_its_reason() {
    let limited = "agents.codex.max_steps = 3\nlease = '2s'";
    let mut rig = Setup::default().config(limited).armed("after_deliver_input", "crash").start().await;
    let run =
        rig.submit(submission("codex", "s", &format!("SPAWN: RUN: true\\nRUN: true\n{}", long_turn()))).await.unwrap();
    rig.exited().await;
    rig.restart_with(Setup::disarmed).await;
    let turn = rig.watch(&run).await.end().await.completed();
    assert_eq!(turn.run.stop_reason(), StopReason::MaxSteps);
    let requests = rig.model.requests();
    assert_eq!(requests.iter().filter(|request| !request.headers.contains_key("x-openai-subagent")).count(), 3);
    assert!(requests.len() > 3, "a sub-agent's requests are not steps");
    rig.finish().await;
}

#[tokio::test]
async fn a_cap_that_no_request_has_crossed_is_announced_once_when_it_refuses_a_run() {
    let rig =
        Setup::default().config(PRICES).config("spending.per_owner = { usd = 0, period = 'month' }").start().await;
    rig.add_webhook("hook", "http://127.0.0.1:1", false).await.unwrap();
    for _ in 0..2 {
        assert_eq!(reason(rig.submit(submission("codex", "s", "hello")).await), "spending_cap_reached");
    }
    let events: Vec<_> = rig.deliveries("hook").await.into_iter().map(|delivery| delivery.event).collect();
    assert_eq!(events, ["spending.capped"]);
    rig.finish().await;
}
