//! Logs, metrics, health and migrations.

use cairn_tests::rig::{ANTHROPIC_KEY, Client, GATE, Rig, Setup, TOKEN, until};
use futures::future::join_all;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

/// Asked with no token, as a load balancer would.
async fn becomes(client: &Client, status: ServingStatus) {
    let check = async || HealthClient::new(client.channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
    until("health to change", async || check().await.get_ref().status() == status).await;
}

#[tokio::test]
async fn metrics_count_and_logs_name_the_turn_but_not_its_words() {
    let mut rig = Setup::default().with_metrics().env("CAIRN_LOG", "trace").start().await;
    let mut watch = rig.begin("shell", "s", &format!("echo waiting; {GATE}")).await;
    watch.until_text("waiting").await;
    let second = rig.begin("shell", "s", "echo confidential-words").await.run;
    rig.restart().await;
    assert!(rig.scrape().await.contains("\ncairn_queue_depth 1\n"));
    rig.open_gate().await;
    rig.watch(&second).await.end().await.completed();
    rig.turn("shell", "s", "echo confidential-words >&2; exit 3").await.failed("script_failed");
    rig.turn("claude", "c", "SAY: confidential-words").await.completed();

    until("the last count", async || rig.scrape().await.contains("cairn_runs_total{state=\"completed\"} 3")).await;
    let metrics = rig.scrape().await;
    for line in [
        "cairn_queue_depth 0",
        "cairn_queue_age_seconds 0.0",
        "cairn_takeovers_total 1",
        "cairn_sandboxes_used_total{source=\"warm\"} 2",
        "cairn_run_failures_total{reason=\"script_failed\"} 1",
        "cairn_phase_seconds_count{phase=\"capturing\"} 4",
    ] {
        assert!(metrics.contains(&format!("\n{line}\n")), "no {line} in {metrics}");
    }
    assert!(metrics.contains("cairn_stored_bytes_total") && !metrics.contains("cairn_stored_bytes_total 0\n"));

    let logs = rig.logs();
    let lines: Vec<serde_json::Value> = logs.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let span = &lines.iter().find(|line| line["message"] == "failed").unwrap()["span"];
    assert!(span["session"] == "s" && span["generation"] == 1 && span["run"].is_string(), "{span}");
    for secret in ["confidential-words", TOKEN, ANTHROPIC_KEY] {
        assert!(!logs.contains(secret), "{secret} is in the log");
    }
    rig.finish().await;
}

#[tokio::test]
async fn health_follows_the_database_and_the_store() {
    let mut rig = Setup::postgres().start().await;
    becomes(&rig, ServingStatus::Serving).await;
    let (store, away) = (rig.folder().join("store"), rig.folder().join("unmounted"));
    std::fs::rename(&store, &away).unwrap();
    becomes(&rig, ServingStatus::NotServing).await;
    std::fs::rename(&away, &store).unwrap();
    becomes(&rig, ServingStatus::Serving).await;
    rig.postgres.as_mut().unwrap().stop();
    becomes(&rig, ServingStatus::NotServing).await;
    rig.postgres.as_mut().unwrap().resume().await;
    becomes(&rig, ServingStatus::Serving).await;
    rig.finish().await;
}

#[tokio::test]
async fn replicas_migrate_together_and_refuse_a_newer_database() {
    let mut rig = Setup::postgres().start().await;
    rig.kill().await;
    let mut database = rig.postgres.as_ref().unwrap().connect().await;
    sqlx::raw_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public").execute(&mut database).await.unwrap();
    std::fs::remove_dir_all(rig.folder().join("store")).unwrap();
    let replicas = join_all((0..5).map(|_| rig.add_replica())).await;
    assert!(replicas.iter().all(|replica| replica.logged("deployment") == replicas[0].logged("deployment")));

    let newer = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (9999, '', TRUE, '', 0)";
    sqlx::query(newer).execute(&mut database).await.unwrap();
    let refusal = rig.try_replica(&rig.setup).await.err().unwrap();
    assert!(refusal.contains("database_too_new") && refusal.contains("upgrade"), "{refusal}");
    rig.finish_unchecked();
}

#[tokio::test]
async fn sqlite_has_one_server_and_private_files() {
    use std::os::unix::fs::PermissionsExt;
    let rig = Rig::start().await;
    let refusal = rig.try_replica(&rig.setup).await.err().unwrap();
    assert!(refusal.contains("another `cairn serve`"), "{refusal}");
    for (path, mode) in [("data", 0o700), ("data/cairn.db", 0o600), ("data/cairn.db-wal", 0o600)] {
        assert_eq!(rig.folder().join(path).metadata().unwrap().permissions().mode() & 0o777, mode, "{path}");
    }
    rig.finish().await;
}
