//! Idle things cost the database nothing, large things hold up nobody, and background failures are seen.

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{GATE, Rig, Setup, reason, submission, until};
use futures::future::join_all;
use sqlx::{Connection, PgConnection, SqliteConnection};

use super::begin_neighbour;

async fn number(database: &mut PgConnection, query: &'static str) -> i64 {
    sqlx::query_scalar(query).fetch_one(database).await.unwrap()
}

async fn await_heartbeats(database: &mut PgConnection, count: usize) {
    for _ in 0..count {
        let last = number(database, "SELECT expires_at FROM replicas").await;
        until("a heartbeat", async || number(database, "SELECT expires_at FROM replicas").await > last).await;
    }
}

#[tokio::test]
async fn a_check_of_the_store_passes_over_a_lineage_that_is_collected_as_it_arrives() {
    let rig = Setup::postgres().start().await;
    let postgres = rig.postgres.as_ref().unwrap();
    let (mut database, mut collector) = (postgres.connect().await, postgres.connect().await);
    sqlx::raw_sql("INSERT INTO lineages (id, collected_version) VALUES (7, 1)").execute(&mut database).await.unwrap();
    sqlx::raw_sql("BEGIN; DELETE FROM lineages WHERE id = 7").execute(&mut collector).await.unwrap();
    let finish_collecting = async {
        let waiting = "SELECT COUNT(*) FROM pg_locks WHERE NOT granted";
        until("the check to wait", async || number(&mut database, waiting).await > 0).await;
        sqlx::raw_sql("COMMIT").execute(&mut collector).await.unwrap();
    };
    let ((damage, _), ()) = tokio::join!(rig.check(false), finish_collecting);
    assert_eq!(damage, []);
    rig.finish().await;
}

#[tokio::test]
async fn idle_watchers_ask_the_database_nothing() {
    let rig = Setup::postgres().start().await;
    let postgres = rig.postgres.as_ref().unwrap();
    let (mut database, mut locker) = (postgres.connect().await, postgres.connect().await);
    let run = begin_neighbour(&rig, "s").await.run;
    let watchers = join_all((0..200).map(async |_| {
        let mut watch = rig.watch(&run).await;
        watch.until_text("waiting").await;
        watch
    }));
    let watchers = watchers.await;
    let recent =
        "SELECT COUNT(*) FROM pg_stat_activity WHERE query LIKE '%SELECT body FROM event%' AND pid <> pg_backend_pid()
                  AND query_start > now() - interval '2 seconds'";
    until("the watchers to settle", async || number(&mut database, recent).await == 0).await;

    // Any watcher that looked for events now would be seen waiting for this lock.
    sqlx::raw_sql("BEGIN; LOCK TABLE events").execute(&mut locker).await.unwrap();
    await_heartbeats(&mut database, 7).await;
    assert_eq!(
        number(&mut database, "SELECT COUNT(*) FROM pg_locks WHERE NOT granted AND relation IS NOT NULL").await,
        0
    );
    locker.close().await.unwrap();

    rig.open_gate().await;
    for watch in watchers {
        watch.end().await.completed();
    }
    rig.finish().await;
}

#[tokio::test]
async fn a_submission_does_not_count_a_long_queue() {
    let mut rig = Setup::postgres().config("limits.queued = 50100\nlimits.queued_per_session = 1000").start().await;
    let mut database = rig.postgres.as_ref().unwrap().connect().await;
    rig.shell("parked", "true").await;
    let fill = "INSERT INTO runs (id, owner, name, session_id, position, state, created_at, summary)
                SELECT n, owner, n, id, n + 1, 'queued', 0, '' FROM sessions, generate_series(1, 50000) n";
    sqlx::query(fill).execute(&mut database).await.unwrap();
    let _busy = begin_neighbour(&rig, "s").await;
    let mut accepted = 0;
    let refusal = loop {
        match rig.submit(submission("shell", "s", "true")).await {
            Ok(_) if accepted < 200 => accepted += 1,
            refusal => break refusal,
        }
    };
    assert_eq!(reason(refusal), "queue_full");
    // The run that is now in progress may have been counted while it was queued.
    assert!((99..=100).contains(&accepted), "{accepted}");

    // A connection reports what it has read as it closes.
    rig.kill().await;
    let others =
        "SELECT COUNT(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
    until("the connections to close", async || number(&mut database, others).await == 0).await;
    let read = "SELECT SUM(idx_tup_read)::BIGINT FROM pg_stat_user_indexes WHERE relname = 'runs'";
    assert!(number(&mut database, read).await < 25 * 50_000, "the queue was counted for most submissions");
    rig.finish().await;
}

#[tokio::test]
async fn a_long_history_is_removed_in_steps_that_let_others_write_and_survive_a_crash() {
    let mut rig = Rig::start().await;
    rig.shell("long", "true").await;
    let mut database = SqliteConnection::connect(rig.folder().join("data/cairn.db").to_str().unwrap()).await.unwrap();
    let fill = "WITH RECURSIVE numbers (n) AS (SELECT 1000 UNION ALL SELECT n + 1 FROM numbers WHERE n < 200000)
                INSERT INTO events SELECT id, n, x'' FROM runs, numbers; UPDATE runs SET last_event = 200000";
    sqlx::raw_sql(fill).execute(&mut database).await.unwrap();
    let mut events =
        async || sqlx::query_scalar::<_, i64>("SELECT COUNT(*) FROM events").fetch_one(&mut database).await.unwrap();

    rig.arm("during_purge", "hold");
    let mut sessions = rig.sessions();
    let removal =
        tokio::spawn(async move { sessions.delete_session(DeleteSessionRequest { name: "long".into() }).await });
    rig.reached("during_purge").await;
    assert!((190_000..199_000).contains(&events().await));
    assert_eq!(rig.turn("shell", "long", "echo the name is free").await.completed().checkpoint().turn, 1);

    rig.restart().await;
    assert!(removal.await.unwrap().is_err());
    until("the rest to be removed", async || events().await < 100).await;
    assert_eq!(rig.session("long").await.head, "sessions/long/checkpoints/1");
    rig.finish().await;
}

#[tokio::test]
async fn a_schedule_that_cannot_fire_is_reported_and_holds_up_no_other() {
    let rig = Setup::postgres().with_metrics().start().await;
    rig.add_schedule("broken", "0 0 1 1 *", "true").await.unwrap();
    let damage = r"UPDATE schedules SET body = '\xff', next_at = 1";
    sqlx::query(damage).execute(&mut rig.postgres.as_ref().unwrap().connect().await).await.unwrap();
    rig.add_schedule("sound", "* * * * * *", "true").await.unwrap();

    until("the other to fire twice", async || rig.firings("sound").await.len() >= 2).await;
    assert!(rig.metric(r#"cairn_background_failures_total{task="schedules"}"#).await >= 1);
    assert!(rig.log().lines().any(|line| line.contains("WARN") && line.contains("schedule broken")));
    assert_eq!(rig.check(true).await.0, []);
    // The damage is rightly logged as `internal`.
    rig.finish_despite_faults();
}

#[tokio::test]
async fn a_sessions_agent_is_that_of_its_newest_run_that_was_not_cancelled() {
    for setup in Setup::each_database() {
        let rig = setup.config("agents.a.harness = 'shell'\nagents.b.harness = 'shell'").start().await;
        let agent_by_default = async || rig.turn("", "s", "true").await.completed().run.agent;
        let mut first = rig.begin("a", "s", &format!("echo waiting; {GATE}")).await;
        first.until_text("waiting").await;
        let mut second = rig.begin("b", "s", &format!("echo waiting; {GATE}")).await;
        rig.open_gate().await;
        first.end().await.completed();
        second.until_text("waiting").await;
        let third = rig.begin("", "s", "true").await;
        assert_eq!(third.run.agent, "agents/b");

        let withdrawn = rig.submit(submission("a", "s", "true")).await.unwrap();
        rig.cancel(&withdrawn).await;
        rig.open_gate().await;
        third.end().await.completed();
        assert_eq!(agent_by_default().await, "agents/b");

        let mut running = rig.begin("a", "s", &format!("echo waiting; {GATE}")).await;
        running.until_text("waiting").await;
        rig.cancel(&running.run).await;
        assert_eq!(agent_by_default().await, "agents/b");
        rig.finish().await;
    }
}
