//! Order, idempotence, streaming and cancellation.

use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Replica, Setup, reason, submission, until};
use futures::future::join_all;

use super::begin_gated;

#[tokio::test]
async fn runs_of_a_session_go_in_order_and_wait_without_a_slot() {
    for setup in Setup::each_database() {
        let rig = setup.config("workers = 2").start().await;
        let first = begin_gated(&rig, "s", "0").await;
        let mut waiting = Vec::new();
        for number in 1..=5 {
            waiting.push(rig.begin("shell", "s", &format!("echo {number} >> log")).await);
        }
        // One slot is left, and the waiting runs do not take it.
        assert_eq!(rig.shell("other", "echo beside").await, "beside");
        let mut second = rig.begin("shell", "other", "echo busy; sleep 600").await;
        second.until_text("busy").await;
        let third = rig.begin("shell", "third", "true").await;
        // No event says that a run was left alone, so a wrong claim is given time to show.
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        assert_eq!(rig.session("s").await.unfinished_runs, 6);
        for run in waiting.iter().chain([&third]).map(|watch| &watch.run) {
            let run = rig.run(run).await;
            assert_eq!((run.state(), run.attempts), (RunState::Queued, 0));
        }
        rig.cancel(&second.run).await;
        third.end().await.completed();
        rig.stop("third").await;

        rig.open_gate().await;
        first.end().await.completed();
        for (number, watch) in (2..).zip(waiting) {
            let turn = watch.end().await.completed();
            assert_eq!((turn.checkpoint().turn, turn.run.attempts, turn.run.warm), (number, 1, true));
        }
        assert_eq!(rig.shell("s", "paste -s -d ' ' log").await, "0 1 2 3 4 5");

        let (mut page_token, mut turns) = (String::new(), Vec::new());
        loop {
            let request = ListRunsRequest { parent: "sessions/s".into(), page_size: 3, page_token };
            let page = rig.runs().list_runs(request).await.unwrap().into_inner();
            turns.extend(page.runs.iter().map(|run| run.checkpoint.as_ref().unwrap().turn));
            page_token = page.next_page_token;
            if page_token.is_empty() {
                break;
            }
        }
        assert_eq!(turns, [7, 6, 5, 4, 3, 2, 1]);
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_run_for_another_harness_that_was_queued_behind_the_first_turn_does_not_keep_the_session() {
    let rig = Setup::default().start().await;
    let first = begin_gated(&rig, "s", "first").await;
    let foreign = rig.begin("claude", "s", "hello").await;
    rig.open_gate().await;
    first.end().await.completed();
    foreign.end().await.failed("harness_mismatch");
    assert_eq!(rig.turn("", "s", "cat log").await.completed().text(), "first\n");
    rig.finish().await;
}

#[tokio::test]
async fn a_run_id_is_used_once_however_often_it_is_sent() {
    let rig = Setup::postgres().start().await;
    let other = rig.add_replica().await;
    // With no session named, each request that got through would make its own.
    let same = Submission { run_id: "once".into(), ..submission("shell", "", "echo x >> log; wc -l < log") };
    let runs =
        join_all([&rig as &_, &other].repeat(5).into_iter().map(|replica: &Replica| replica.submit(same.clone())))
            .await;
    assert!(runs.iter().all(|run| run.as_ref().unwrap().session == runs[0].as_ref().unwrap().session));
    assert_eq!(other.take(same.clone()).await.completed().text(), "1\n");
    assert_eq!(rig.take(Submission { agent: "agents/shell".into(), ..same.clone() }).await.checkpoint().turn, 1);
    assert_eq!(
        rig.sessions().list_sessions(ListSessionsRequest::default()).await.unwrap().into_inner().sessions.len(),
        1
    );
    assert_eq!(reason(other.submit(Submission { prompt: "true".into(), ..same }).await), "run_id_conflict");
    rig.finish().await;
}

#[tokio::test]
async fn a_refused_submission_writes_nothing() {
    for setup in Setup::each_database() {
        let rig = setup.config("[limits]\nqueued_per_session = 2\nqueued = 3\noutput_size = '1MiB'").start().await;
        let good = submission("shell", "new", "true");
        for (bad, expected) in [
            (submission("nobody", "new", "true"), "agent_not_found"),
            (submission("shell", "new", " \n"), "prompt_empty"),
            (submission("shell", "new", &"x".repeat((1 << 20) + 1)), "prompt_too_large"),
            (submission("shell", "new", &"x".repeat(5 << 20)), "prompt_too_large"),
            (submission("shell", "../new", "true"), "invalid_argument"),
            (Submission { run_id: "a b".into(), ..good.clone() }, "invalid_argument"),
            (Submission { output_schema: "{".into(), ..good.clone() }, "schema_invalid"),
            (Submission { metadata: [("k".into(), "v".repeat(20_000))].into(), ..good.clone() }, "invalid_argument"),
        ] {
            assert_eq!(reason(rig.submit(bad).await), expected);
        }
        assert_eq!(
            rig.sessions().list_sessions(ListSessionsRequest::default()).await.unwrap().into_inner().sessions,
            []
        );

        rig.shell("a", "true").await;
        assert_eq!(reason(rig.submit(submission("claude", "a", "hello")).await), "harness_mismatch");
        rig.turn("shell", "a", "yes | head -c 3000000").await.failed("output_too_large");

        let _running = [begin_gated(&rig, "a", "x").await, begin_gated(&rig, "b", "x").await];
        for session in ["a", "a", "b"] {
            rig.submit(submission("shell", session, "true")).await.unwrap();
        }
        for (session, limit) in [("a", "limits.queued_per_session is 2"), ("new", "limits.queued is 3")] {
            let refusal = rig.submit(submission("shell", session, "true")).await;
            assert!(refusal.as_ref().unwrap_err().message().contains(limit));
            assert_eq!(reason(refusal), "queue_full");
        }
        assert_eq!(
            reason(rig.sessions().get_session(GetSessionRequest { name: "new".into() }).await),
            "session_not_found"
        );
        rig.finish().await;
    }
}

#[tokio::test]
async fn ten_thousand_events_arrive_once_each_across_reconnections() {
    let rig = Setup::postgres().start().await;
    let other = rig.add_replica().await;
    // The scripted model sends sixteen characters to a piece, and each piece is an event.
    let answer: String = (0..10_000).map(|number| format!("{number:015},")).collect();
    let run = rig.submit(submission("claude", "s", &format!("SAY: {answer}"))).await.unwrap();
    // This client never reads, and must hold nobody up.
    let _idle = rig.watch(&run).await;

    let (mut cursor, mut text, mut connections) = (0, String::new(), 0);
    'run: loop {
        connections += 1;
        let request = WatchRunRequest { name: run.name.clone(), after_sequence: cursor };
        let mut events = [&rig as &_, &other][connections % 2].runs().watch_run(request).await.unwrap().into_inner();
        for _ in 0..97 {
            let event = events.message().await.unwrap().unwrap().event.unwrap();
            assert_eq!(event.sequence, cursor + 1);
            cursor = event.sequence;
            match event.kind.unwrap() {
                Kind::Text(piece) => text += &piece.delta,
                Kind::End(_) => break 'run,
                _ => {}
            }
        }
    }
    assert!(cursor > 10_000 && connections > 100, "{cursor} events");
    assert_eq!(text, answer);
    let past_the_end = WatchRunRequest { name: run.name, after_sequence: cursor };
    assert_eq!(other.runs().watch_run(past_the_end).await.unwrap().into_inner().message().await.unwrap(), None);
    rig.finish().await;
}

#[tokio::test]
async fn any_replica_cancels_and_the_session_goes_on() {
    let rig = Setup::postgres().start().await;
    rig.shell("s", "echo kept > log").await;
    let running = begin_gated(&rig, "s", "lost").await;
    let container = rig.container().await;
    let (queued, last) = (rig.begin("shell", "s", "echo never >> log").await, rig.begin("shell", "s", "cat log").await);
    let other = rig.add_replica().await;

    let cancelled = other.cancel(&queued.run).await;
    assert_eq!((cancelled.state(), cancelled.edits_discarded), (RunState::Cancelled, false));
    assert_eq!(rig.run(&running.run).await.state(), RunState::Running);

    let cancelled = other.cancel(&running.run).await;
    assert_eq!((cancelled.state(), cancelled.edits_discarded), (RunState::Cancelled, true));
    assert_eq!(cancelled.session_head, "sessions/s/checkpoints/1");
    assert_eq!(rig.cancel(&running.run).await, cancelled);
    assert_eq!(running.end().await.run, cancelled);
    until("its sandbox to be destroyed", async || !rig.containers().await.contains(&container)).await;

    let last = last.end().await.completed();
    assert_eq!((last.text().as_str(), last.checkpoint().turn), ("kept\n", 2));
    assert_eq!(other.cancel(&last.run).await.state(), RunState::Completed);

    // With no run behind it, nothing but the cancel can end this sandbox.
    other.cancel(&begin_gated(&rig, "s", "lost").await.run).await;
    until("the last sandbox to be destroyed", async || rig.containers().await.is_empty()).await;
    rig.finish().await;
}

#[tokio::test]
async fn a_cancel_and_a_commit_have_one_winner() {
    for setup in Setup::each_database() {
        let rig = setup.start().await;
        for (failpoint, winner) in [("before_commit", RunState::Cancelled), ("after_commit", RunState::Completed)] {
            rig.arm(failpoint, "hold");
            let watch = rig.begin("shell", "s", &format!("echo {failpoint} >> log")).await;
            rig.reached(failpoint).await;
            assert_eq!(rig.cancel(&watch.run).await.state(), winner);
            rig.release(failpoint);
            assert_eq!(watch.end().await.run.state(), winner);
        }
        assert_eq!(rig.shell("s", "cat log").await, "after_commit");
        rig.finish().await;
    }
}

#[tokio::test]
async fn work_before_the_prompt_is_retried_a_bounded_number_of_times() {
    let mut rig = Setup::default().start().await;
    rig.arm("after_create_sandbox", "error");
    let turn = rig.turn("shell", "s", "echo x >> log; cat log").await.completed();
    assert_eq!((turn.text().as_str(), turn.run.attempts, turn.run.generation), ("x\n", 2, 2));
    assert!(turn.statuses()[0].ends_with("trying again"));

    let socket = rig.folder().join("no-docker.sock");
    rig.stop("s").await;
    rig.restart_with(|setup| setup.config(&format!("docker.host = 'unix://{}'", socket.display()))).await;
    let turn = rig.turn("shell", "s", "true").await;
    turn.failed("provider_unavailable");
    assert_eq!((turn.run.attempts, turn.run.edits_discarded), (4, false));
    rig.finish().await;
}

#[tokio::test]
async fn a_run_that_cannot_be_read_holds_up_no_other_session() {
    let rig = Setup::postgres().start().await;
    let (first, newer) = (begin_gated(&rig, "s", "x").await, rig.begin("shell", "s", "true").await);
    let from_a_newer_release = r#"UPDATE submissions SET agent = '{"new_setting": 1}'"#;
    sqlx::query(from_a_newer_release).execute(&mut rig.postgres.as_ref().unwrap().connect().await).await.unwrap();
    rig.cancel(&first.run).await;
    until("the warning", async || rig.log().contains("cannot read a session's next run")).await;
    assert_eq!(rig.shell("other", "echo beside").await, "beside");
    assert_eq!(rig.cancel(&newer.run).await.state(), RunState::Cancelled);
    assert_eq!(rig.shell("s", "echo again").await, "again");
    rig.finish().await;
}
