//! The usage that is recorded, held against what the scripted model served.

use cairn_tests::model::{INPUT_TOKENS, OUTPUT_TOKENS};
use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Setup, eventually, submission, until};

use crate::harnesses::{CLIS, assert_has};
use crate::interactive::gate;

async fn groups(client: &Client, grouping: UsageGrouping) -> Vec<(String, i64)> {
    let (mut found, mut page_token) = (Vec::new(), String::new());
    loop {
        let request = ListUsageRequest {
            group_by: grouping.into(),
            since: Some(Default::default()),
            page_size: 1,
            page_token,
            until: None,
        };
        let page = client.usage().list_usage(request).await.unwrap().into_inner();
        found.extend(page.groups.into_iter().map(|group| (group.key, group.usage.unwrap().requests)));
        if page.next_page_token.is_empty() {
            return found;
        }
        page_token = page.next_page_token;
    }
}

#[tokio::test]
async fn every_request_of_a_turn_is_counted_whatever_its_harness_reports() {
    let rig = Setup::default().start().await;
    rig.model.release("open");
    for harness in CLIS {
        // The harness knows nothing of the request that the agent makes by itself.
        let own = format!("RUN: {}", gate(harness, "open"));
        let compact = Submission { mode: Mode::Compact.into(), ..submission(harness, harness, "") };
        let asked =
            [own.as_str(), "SPAWN: RUN: true", "FLAKY: 503 1"].map(|prompt| submission(harness, harness, prompt));
        for (asked, at_least) in asked.into_iter().chain([compact]).zip([3, 4, 1, 1]) {
            let before = rig.model.served();
            let turn = rig.take(asked).await.completed();
            let (usage, served) = (turn.run.usage.unwrap(), rig.model.served() - before);
            assert!(served >= at_least, "{harness}: {served}");
            let expected = (served, served * INPUT_TOKENS, served * OUTPUT_TOKENS, 0);
            assert_eq!(
                (usage.requests, usage.input_tokens, usage.output_tokens, usage.estimated_requests),
                expected,
                "{harness}"
            );
            let events: Vec<_> = turn.kinds().filter(|kind| matches!(kind, Kind::Usage(_))).collect();
            assert_eq!(events, [&Kind::Usage(usage)]);
        }
    }
    assert_eq!(rig.total_usage().await.requests, rig.model.served());
    rig.finish().await;
}

#[tokio::test]
async fn a_run_that_fails_or_is_cancelled_says_what_it_spent() {
    let rig = Setup::default().config("agents.hasty = { harness = 'codex', timeout = '10s' }").start().await;
    let late = rig.turn("hasty", "late", "RUN: sleep 8\nRUN: sleep 8\nRUN: sleep 8").await;
    late.failed("turn_timeout");
    assert_eq!(late.run.usage.unwrap().requests, rig.model.served());
    for harness in CLIS {
        let watch =
            rig.begin(harness, harness, &format!("RUN: true\nHOLD: {harness}\nSAY: {}", "word ".repeat(100))).await;
        rig.model.held(harness).await;
        assert_eq!(rig.run(&watch.run).await.usage.unwrap().requests, 2, "a running turn has its usage so far");
        let usage = rig.cancel(&watch.run).await.usage.unwrap();
        assert_eq!((usage.requests, usage.estimated_requests), (2, 1));
        // Half of the 500 bytes had come.
        until("the estimate", async || (70..=80).contains(&rig.run(&watch.run).await.usage.unwrap().output_tokens))
            .await;
    }
    until("the last charge", async || rig.total_usage().await.requests == rig.model.served()).await;
    assert_eq!(rig.total_usage().await.estimated_requests, 2);
    rig.finish().await;
}

#[tokio::test]
async fn a_request_that_dies_with_its_replica_is_charged_once_as_an_estimate() {
    for setup in Setup::each_database() {
        let mut rig = setup.config("lease = '2s'").armed("after_settle_charge", "error").start().await;
        let run = rig.begin("claude", "s", "RUN: true\nHOLD: here").await.run;
        rig.model.held("here").await;
        rig.restart_with(Setup::disarmed).await;
        rig.model.release("here");
        let usage = rig.watch(&run).await.end().await.completed().run.usage.unwrap();
        assert_eq!((usage.requests, usage.estimated_requests), (rig.model.served(), 1));
        let total =
            eventually("the estimate", async || Some(rig.total_usage().await).filter(|it| it.estimated_requests > 0))
                .await;
        assert_eq!(total, usage);
        rig.finish().await;
    }
}

#[tokio::test]
async fn usage_is_priced_grouped_and_outlives_its_sessions() {
    for setup in Setup::each_database() {
        let config = "prices.'gpt-6.1-sol' = { input = 100, output = 1000 }\nagents.novel = { harness = 'codex', model = 'novel' }";
        let rig = setup.config(config).start().await;
        let (ann, bob) = (rig.as_user("ann").await, rig.as_user("bob").await);
        assert_eq!(ann.turn("codex", "s", "hello").await.completed().run.usage.unwrap().cost_usd, Some(0.02));
        ann.share("s", "bob", true).await;
        bob.naming("ann").turn("codex", "s", "RUN: true").await.completed();
        let novel = bob.turn("novel", "n", "hello").await.completed();
        assert_has(&novel.statuses().join("\n"), "the model \"novel\" has no price");
        assert_eq!(novel.run.usage.map(|it| (it.cost_usd, it.unpriced_requests)), Some((Some(0.00225), 1)));
        ann.remove("s").await;

        for (client, grouping, expected) in [
            (&**rig, UsageGrouping::Owner, &[("ann", 1), ("bob", 3)][..]),
            (&rig, UsageGrouping::Agent, &[("codex", 3), ("novel", 1)]),
            (&rig, UsageGrouping::Model, &[("gpt-6.1-sol", 3), ("novel", 1)]),
            (&rig, UsageGrouping::Session, &[("ann/s", 3), ("bob/n", 1)]),
            (&bob, UsageGrouping::Session, &[("ann/s", 2), ("bob/n", 1)]),
            (&ann, UsageGrouping::Owner, &[("ann", 1)]),
            (&rig.naming("ann"), UsageGrouping::Agent, &[("codex", 1)]),
        ] {
            let expected: Vec<_> = expected.iter().map(|(key, requests)| ((*key).to_owned(), *requests)).collect();
            assert_eq!(groups(client, grouping).await, expected);
        }
        let days = groups(&rig, UsageGrouping::Day).await;
        assert!(days.iter().all(|(day, _)| day.parse::<jiff::civil::Date>().is_ok()));
        assert_eq!(days.iter().map(|(_, requests)| requests).sum::<i64>(), 4);
        let table = rig.cli_ok(&["usage", "--since", "2d"]).await;
        let costs: Vec<_> =
            table.lines().skip(1).map(|line| line.split_whitespace().take(2).collect::<Vec<_>>()).collect();
        assert_eq!(
            costs,
            [["bob", "$0.0423?"], ["ann", "$0.0200"], ["(total)", "$0.0622?"]].map(|row| row.to_vec()),
            "{table}"
        );
        let long_ago = rig.cli_ok(&["usage", "--since", "2020-01-01", "--until", "2020-02-01", "--json"]).await;
        assert!(long_ago.contains(r#""groups":[]"#) && long_ago.contains(r#""total":{"#), "{long_ago}");
        rig.finish().await;
    }
}
