//! Runs across sessions: finding them, cancelling them, and whose goes next.

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, GATE, Setup, eventually, reason, submission, until};

use super::{ASKS, second_replica};
use crate::harnesses::assert_has;

async fn submit(client: &Client, id: &str, session: &str, prompt: &str, labels: &[(&str, &str)]) -> Run {
    let metadata = labels.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect();
    client.submit(Submission { run_id: id.into(), metadata, ..submission("shell", session, prompt) }).await.unwrap()
}

async fn ids(client: &Client, filter: RunFilter) -> String {
    client.search(filter, 2).await.unwrap().iter().map(|run| &run.name["runs/".len()..]).collect::<Vec<_>>().join(" ")
}

fn in_states(states: &[RunState]) -> RunFilter {
    RunFilter { states: states.iter().map(|state| (*state).into()).collect(), ..RunFilter::default() }
}

fn labelled(key: &str, value: &str) -> RunFilter {
    RunFilter { metadata: [(key.to_owned(), value.to_owned())].into(), ..RunFilter::default() }
}

#[tokio::test]
async fn runs_are_found_by_any_filter_with_what_they_do_and_cancelled_by_the_same() {
    for setup in Setup::each_database() {
        let rig = setup
            .config("agents.shell.ask_hosts = true\nagents.other = { harness = 'shell', setup = 'true' }")
            .start()
            .await;
        let (ann, bob) = (rig.as_user("ann").await, rig.as_user("bob").await);
        let odd = format!("it's \0 %{}", "é".repeat(5000));
        for (id, prompt, labels) in
            [("ok", "\n  # Mend the test\ntrue", &[("a", "bc"), ("odd", &*odd)][..]), ("bad", "false", &[("ab", "c")])]
        {
            ann.watch(&submit(&ann, id, "first", prompt, labels).await).await.end().await;
        }
        let middle = ann
            .take(Submission { run_id: "other".into(), ..submission("other", "second", "true") })
            .await
            .completed()
            .run;
        ann.watch(&submit(&ann, "asks", "third", ASKS, &[("a", "bc")]).await).await.until_request().await;
        submit(&ann, "behind", "third", "true", &[]).await;
        bob.watch(&submit(&bob, "bobs", "s", &format!("echo up; {GATE}"), &[("a", "bc")]).await)
            .await
            .until_text("up")
            .await;

        let all = RunFilter { all_owners: true, ..RunFilter::default() };
        for (client, filter, expected) in [
            (&ann, RunFilter::default(), "behind asks other bad ok"),
            (&ann, in_states(&[RunState::Failed, RunState::Running, RunState::Queued]), "behind asks bad"),
            (&ann, in_states(&[RunState::Completed]), "other ok"),
            (&ann, labelled("a", "bc"), "asks ok"),
            (&ann, labelled("odd", &odd), "ok"),
            (&ann, RunFilter { agent: "other".into(), ..labelled("a", "bc") }, ""),
            (&ann, RunFilter { agent: "shell".into(), ..in_states(&[RunState::Failed]) }, "bad"),
            (&ann, RunFilter { since: middle.end_time, ..RunFilter::default() }, "behind asks"),
            (&ann, RunFilter { until: middle.end_time, ..labelled("a", "bc") }, "ok"),
            (&rig, all.clone(), "bobs behind asks other bad ok"),
            (&rig, RunFilter { all_owners: true, ..labelled("a", "bc") }, "bobs asks ok"),
        ] {
            assert_eq!(ids(client, filter.clone()).await, expected, "{:.200}", format!("{filter:?}"));
        }
        assert_eq!(reason(ann.search(all.clone(), 0).await), "permission_denied");
        let found = rig.search(all, 0).await.unwrap();
        assert_eq!((&*found[0].owner, &*found[0].activity), ("bob", "writing"));
        assert_eq!(found[1].activity, "waiting for run asks of its session");
        assert!(found[2].waiting && found[2].activity.starts_with("waiting for an answer to request"));
        assert_eq!((&*found[5].session_title, &*found[5].activity), ("# Mend the test", ""));
        rig.cli_ok(&["title", "first", "Flaky test", "--owner", "ann"]).await;
        ann.shell("first", "true").await;
        assert_eq!(ann.session("first").await.title, "Flaky test");

        let unfiltered = ann.runs().cancel_runs(CancelRunsRequest::default()).await;
        assert_eq!(reason(unfiltered), "invalid_argument");
        let cancel = ["runs", "--all-owners", "--metadata", "a=bc", "--cancel"];
        let asked = rig.cli(&cancel).await;
        assert_has(&String::from_utf8_lossy(&asked.stderr), "would cancel 2 unfinished runs");
        assert_eq!((asked.status.code(), &*ids(&ann, in_states(&[RunState::Cancelled])).await), (Some(2), ""));
        rig.cli_ok(&[&cancel[..], &["--yes"]].concat()).await;
        assert_eq!(ids(&rig, RunFilter { all_owners: true, ..in_states(&[RunState::Cancelled]) }).await, "bobs asks");
        ann.remove("first").await;
        assert_eq!(ids(&ann, RunFilter::default()).await, "behind asks other");
        rig.finish().await;
    }
}

#[tokio::test]
async fn one_owners_batch_starves_nobody() {
    for setup in Setup::each_database() {
        let rig = setup.config("workers = 1").start().await;
        let mut gate = rig.begin("shell", "gate", &format!("echo up; {GATE}")).await;
        gate.until_text("up").await;
        let mut runs = Vec::new();
        for (owner, count) in [("ann", 4), ("bob", 2), ("cy", 1)] {
            let client = rig.as_user(owner).await;
            for number in 0..count {
                runs.push((owner, client.begin("shell", &format!("s{number}"), "true").await));
            }
        }
        rig.open_gate().await;
        let mut order = Vec::new();
        for (owner, watch) in runs {
            let start = watch.end().await.completed().run.start_time.unwrap();
            order.push((start.seconds, start.nanos, owner));
        }
        order.sort_unstable();
        assert_eq!(order.iter().map(|it| it.2).collect::<Vec<_>>(), ["ann", "bob", "cy", "ann", "bob", "ann", "ann"]);
        rig.finish().await;
    }
}

#[tokio::test]
async fn an_owners_limit_holds_across_replicas_and_spares_waits_and_takeovers() {
    for setup in Setup::each_database() {
        let mut rig =
            setup.config("limits.running_per_owner = 2\nagents.shell.ask_hosts = true\nlease = '3s'").start().await;
        let _other = second_replica(&rig).await;
        let secret = rig.token_for("ann").await;
        let ann = rig.with_token(&secret);
        let mut waits = ann.begin("shell", "waits", ASKS).await;
        waits.until_request().await;
        let batch = (0..5)
            .map(async |number| ann.submit(submission("shell", &format!("s{number}"), "echo up; sleep 600")).await);
        futures::future::join_all(batch).await;
        let activities = async |client: &Client| {
            let mut all: Vec<_> = client
                .search(RunFilter::default(), 0)
                .await
                .unwrap()
                .into_iter()
                .filter(|run| !run.waiting)
                .map(|run| run.activity)
                .collect();
            all.sort();
            all
        };
        let held = "waiting for another of its owner's turns to end";
        until("two turns", async || activities(&ann).await == [held, held, held, "writing", "writing"]).await;
        rig.as_user("bob").await.shell("s", "true").await;

        ann.cancel(&waits.run).await;

        // An owner at their limit still has their running turns taken over.
        rig.restart().await;
        let ann = rig.with_token(&secret);
        let running = ann.search(in_states(&[RunState::Running]), 0).await.unwrap();
        assert_eq!(running.len(), 2);
        ann.interrupt(&running[0]).await.unwrap();
        ann.watch(&running[0]).await.end().await.completed();
        eventually("the next to start", async || {
            (ann.search(in_states(&[RunState::Queued]), 0).await.unwrap().len() == 2).then_some(())
        })
        .await;
        assert_eq!(ann.search(in_states(&[RunState::Running]), 0).await.unwrap().len(), 2);
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_queue_that_one_owner_has_filled_still_takes_a_run_from_another() {
    for setup in Setup::each_database() {
        let rig = setup.config("limits.queued = 2\nworkers = 1").start().await;
        let (ann, bob) = (rig.as_user("ann").await, rig.as_user("bob").await);
        ann.begin("shell", "s", "echo up; sleep 600").await.until_text("up").await;
        let mut taken = Vec::new();
        for owner in [&ann, &ann, &ann, &bob, &bob] {
            taken.push(owner.submit(submission("shell", "s", "true")).await.is_ok());
        }
        assert_eq!(taken, [true, true, false, true, false]);
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_search_says_which_checkpoints_have_expired() {
    let rig = Setup::default().config("agents.shell.keep_checkpoints = 1").start().await;
    for session in ["a", "a", "b"] {
        rig.shell(session, "true").await;
    }
    let runs = rig.search(RunFilter::default(), 10).await.unwrap();
    assert_eq!(
        runs.iter().map(|run| run.checkpoint.as_ref().unwrap().expired).collect::<Vec<_>>(),
        [false, false, true]
    );
    rig.finish().await;
}
