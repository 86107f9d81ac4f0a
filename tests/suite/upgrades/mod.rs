//! What can be shown of an upgrade without the release's binaries. `make test-upgrade` shows the rest.

mod release_0_2;

use std::collections::BTreeSet;
use std::path::Path;

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{GATE, Rig, Setup, docker, image, reason, until};
use sqlx::{AssertSqlSafe, PgConnection};

/// The columns of the tables that release 0.1 reads with `SELECT *`.
const FROZEN_COLUMNS: &str = "
    SELECT string_agg(table_name || '.' || column_name || ' ' || data_type, ', ' ORDER BY table_name, ordinal_position)
    FROM information_schema.columns WHERE table_schema = 'public'
        AND table_name IN ('runs', 'sessions', 'checkpoints', 'sandboxes', 'schedules', 'tokens', 'objects')";

async fn execute(database: &mut PgConnection, statements: &str) {
    sqlx::raw_sql(AssertSqlSafe(statements.to_owned())).execute(database).await.unwrap();
}

async fn frozen_columns(database: &mut PgConnection) -> String {
    sqlx::query_scalar(FROZEN_COLUMNS).fetch_one(database).await.unwrap()
}

#[tokio::test]
async fn runs_that_the_release_left_unfinished_go_on_or_fail_but_never_run_twice() {
    docker::run(&["tag", image().await, "cairn-test:fixture"]).await;
    for (setup, name) in Setup::each_database().into_iter().zip(["sqlite", "postgres"]) {
        let mut rig = setup.config("lease = '3s'").start().await;
        rig.kill().await;
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1-unfinished").join(name);
        let copy = format!("cd '{}' && rm -rf data store && cp -r '{}'/* .", rig.folder().display(), fixture.display());
        assert!(tokio::process::Command::new("sh").args(["-c", &copy]).status().await.unwrap().success());
        let mut released = None;
        if let Some(postgres) = &rig.postgres {
            let mut database = postgres.connect().await;
            execute(&mut database, "DROP SCHEMA public CASCADE; CREATE SCHEMA public").await;
            execute(&mut database, &std::fs::read_to_string(fixture.join("postgres.sql")).unwrap()).await;
            released = Some((frozen_columns(&mut database).await, database));
        }
        rig.restart().await;
        rig.deployment = rig.logged("deployment").unwrap();
        if let Some((columns, mut database)) = released {
            assert_eq!(frozen_columns(&mut database).await, columns, "this would break the release's queries");
        }

        let team = rig.with_token(std::fs::read_to_string(fixture.join("token")).unwrap().trim());
        let end = async |name: &str| team.watch(&Run { name: name.into(), ..Run::default() }).await.end().await;
        let interrupted = end("running").await;
        // Which it is depends on whether this is the Docker daemon that made the fixture.
        let error = interrupted.run.error.as_ref().unwrap();
        assert!(["sandbox_lost", "sandbox_unreachable"].contains(&error.reason.as_str()), "{error:?}");
        assert_eq!((interrupted.text().as_str(), interrupted.run.edits_discarded), ("waiting\n", true));
        assert_eq!(end("behind").await.completed().text(), "one\nbehind\n");
        assert_eq!(end("queued").await.completed().run.structured_output, "[1]");
        assert_eq!(team.read("fork", "log").await.unwrap(), b"one\nqueued\n");
        let schedule = team.schedules().get_schedule(GetScheduleRequest { name: "yearly".into() }).await.unwrap();
        assert_eq!(schedule.into_inner().schedule.unwrap().next_times.len(), 5);
        rig.finish().await;
    }
}

/// Uses every table, often enough that each pooled connection has prepared its statements.
async fn use_everything(rig: &Rig, round: &str) {
    let team = rig.with_token(&rig.token_for(round).await);
    team.add_schedule("often", "* * * * * *", "true").await.unwrap();
    for number in 0..4 {
        team.shell("s", "head -c 100K /dev/urandom > file").await;
        team.fork("s", &format!("fork-{number}")).await.unwrap();
        team.read("s", "file").await.unwrap();
        team.sessions().list_sessions(ListSessionsRequest::default()).await.unwrap();
        team.runs().list_runs(ListRunsRequest { parent: "s".into(), ..Default::default() }).await.unwrap();
        team.remove(&format!("fork-{number}")).await;
        rig.tokens().list_tokens(ListTokensRequest::default()).await.unwrap();
        rig.collect(false).await;
    }
    until("a firing", async || !team.firings("often").await.is_empty()).await;
    team.schedules().delete_schedule(DeleteScheduleRequest { name: "often".into() }).await.unwrap();
}

#[tokio::test]
async fn a_replica_goes_on_while_the_next_release_adds_a_column_to_every_table() {
    let mut rig = Setup::postgres().config("gc_delay = '0s'\nagents.shell.keep_checkpoints = 1").start().await;
    let mut database = rig.postgres.as_ref().unwrap().connect().await;
    use_everything(&rig, "before").await;
    let tables =
        "SELECT tablename::TEXT FROM pg_tables WHERE schemaname = 'public' AND tablename NOT LIKE '%migrations'";
    for table in sqlx::query_scalar::<_, String>(tables).fetch_all(&mut database).await.unwrap() {
        execute(&mut database, &format!("ALTER TABLE {table} ADD COLUMN next_release TEXT")).await;
    }
    let recorded = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
                    VALUES (9999, 'additive: next release', TRUE, '', 0)";
    execute(&mut database, recorded).await;
    use_everything(&rig, "after").await;
    rig.restart().await;
    rig.shell("s", "true").await;
    rig.finish().await;
}

#[tokio::test]
async fn what_another_release_would_get_wrong_is_kept_from_it() {
    let rig = Setup::postgres().start().await;
    let mut database = rig.postgres.as_ref().unwrap().connect().await;

    // An older replica is alive: it announces nothing.
    execute(&mut database, "INSERT INTO replicas (id, place, expires_at) VALUES (1, 'elsewhere', 9e15)").await;
    assert_eq!(reason(rig.add_schedule("new", "0/15 * * * *", "true").await), "upgrade_unfinished");
    rig.add_schedule("old", "0 0 1 1 *", "true").await.unwrap();
    execute(&mut database, "DELETE FROM replicas WHERE id = 1").await;
    rig.add_schedule("new", "0/15 0 1 1 *", "true").await.unwrap();

    // A newer replica has queued a submission with field 1000, which this one must not ignore.
    let mut first = rig.begin("shell", "s", &format!("echo waiting; {GATE}")).await;
    first.until_text("waiting").await;
    let newer = rig.begin("shell", "s", "true").await;
    execute(&mut database, r"UPDATE submissions SET body = body || '\xc03e01'").await;
    rig.open_gate().await;
    until("the warning", async || rig.log().contains("cannot read a session's next run")).await;
    assert_eq!(rig.run(&newer.run).await.state(), RunState::Queued);
    rig.finish().await;
}

/// One that locked two could deadlock with a replica that is serving.
#[test]
fn each_later_migration_locks_at_most_one_table_that_is_in_use() {
    let paths = cairn_tests::files::files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../coordinator/migrations"));
    assert!(paths.len() > 1);
    for path in paths.iter().filter(|path| !path.ends_with("0001_initial.sql")) {
        let text = std::fs::read_to_string(path).unwrap();
        let words: Vec<_> =
            text.lines().filter(|line| !line.trim_start().starts_with("--")).flat_map(str::split_whitespace).collect();
        let after = |keywords: &[&str]| -> BTreeSet<_> {
            let names = words
                .windows(keywords.len() + 1)
                .filter(|run| run.starts_with(keywords))
                .map(|run| run[keywords.len()]);
            names.filter(|name| name.starts_with(char::is_lowercase)).collect()
        };
        let touched: BTreeSet<_> =
            [&["ALTER", "TABLE"][..], &["REFERENCES"], &["ON"], &["UPDATE"]].into_iter().flat_map(after).collect();
        assert!(touched.difference(&after(&["CREATE", "TABLE"])).count() <= 1, "{}: {touched:?}", path.display());
    }
}
