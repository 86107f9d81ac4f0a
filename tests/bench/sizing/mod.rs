//! What one replica and Postgres spend on sessions and turns. Both are real, and the cluster and its sandboxes are not.

mod cluster;
mod supervisors;

use std::time::{Duration, Instant};

use cairn_tests::rig::{Rig, Setup};
use futures::StreamExt;
use sqlx::PgConnection;

use crate::samples::{Results, Unit, timed};

const TURNS: usize = 2000;
const AT_ONCE: usize = 16;
const IDLE_TIME: Duration = Duration::from_secs(60);

pub async fn many_sessions(results: &mut Results) {
    let (api, _supervisors) = (cluster::serve().await, supervisors::serve().await);
    let kubeconfig = cluster::kubeconfig(&api);
    let rig = Setup::postgres()
        .config("lease = '15s'\ngc_interval = '1h'")
        .config("kubernetes = { namespace = 'none', context = 'none', direct = true }")
        .every_agent("provider = 'kubernetes'\nimage = 'none'\nwarm = '1h'\npod.accept_open_network = true")
        .env("KUBECONFIG", kubeconfig.path().to_str().unwrap())
        .start()
        .await;
    let (mut database, mut made) = (rig.postgres.as_ref().unwrap().connect().await, 0);
    for sessions in [1000, 10_000] {
        let mut add = |what: &str, unit, value| _ = results.add(&format!("{sessions} sessions, {what}"), unit, value);
        take_turns(&rig, made..sessions, false).await;
        made = sessions;

        let before = Spent::now(&rig, &mut database).await;
        take_turns(&rig, (0..TURNS).map(|turn| turn * 7 % sessions), true).await;
        let busy = Spent::now(&rig, &mut database).await;
        add("turns a second", Unit::Count, TURNS as f64 / (busy.at - before.at).as_secs_f64());
        add("the replica's CPU for a turn", Unit::Seconds, (busy.replica - before.replica) / TURNS as f64);
        add("Postgres's CPU for a turn", Unit::Seconds, (busy.postgres - before.postgres) / TURNS as f64);
        add("the database's growth for a turn", Unit::Bytes, (busy.bytes - before.bytes) / TURNS as f64);

        tokio::time::sleep(IDLE_TIME).await;
        let (idle, seconds) = (Spent::now(&rig, &mut database).await, IDLE_TIME.as_secs_f64());
        add("the replica's CPU for an idle second", Unit::Seconds, (idle.replica - busy.replica) / seconds);
        add("Postgres's CPU for an idle second", Unit::Seconds, (idle.postgres - busy.postgres) / seconds);
        add("the replica's memory", Unit::Bytes, rig.status("VmRSS") as f64 * 1024.0);
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", rig.pid())).unwrap().count();
        add("the replica's open files", Unit::Count, descriptors as f64);
        add("the database's size", Unit::Bytes, idle.bytes);

        rig.collect(false).await;
        let (after, changed) = (Spent::now(&rig, &mut database).await, sessions as f64);
        add("the replica's CPU to collect a session", Unit::Seconds, (after.replica - idle.replica) / changed);
        add("Postgres's CPU to collect a session", Unit::Seconds, (after.postgres - idle.postgres) / changed);
    }
    rig.finish().await;
}

async fn take_turns(rig: &Rig, sessions: impl Iterator<Item = usize>, are_warm: bool) {
    let take = async |session| assert_eq!(timed(rig, "shell", &format!("s{session}"), "true").await.run.warm, are_warm);
    futures::stream::iter(sessions).for_each_concurrent(AT_ONCE, take).await;
}

/// Seconds of CPU, and the database's size.
struct Spent {
    at: Instant,
    replica: f64,
    postgres: f64,
    bytes: f64,
}

impl Spent {
    async fn now(rig: &Rig, database: &mut PgConnection) -> Self {
        let query = sqlx::query_as::<_, (i32, i64)>("SELECT pg_backend_pid(), pg_database_size(current_database())");
        let (backend, bytes) = query.fetch_one(database).await.unwrap();
        let server = stat(&backend.to_string())[1].clone();
        let children = std::fs::read_to_string(format!("/proc/{server}/task/{server}/children")).unwrap();
        let postgres = children.split_whitespace().chain([&*server]).map(cpu_seconds).sum();
        Self { at: Instant::now(), replica: cpu_seconds(&rig.pid().to_string()), postgres, bytes: bytes as f64 }
    }
}

/// With that of its children that have ended.
fn cpu_seconds(pid: &str) -> f64 {
    stat(pid).iter().skip(11).take(4).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}

/// The fields after the process's name. There are none if it has ended.
fn stat(pid: &str) -> Vec<String> {
    let line = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    line.rsplit(')').next().unwrap().split_whitespace().map(str::to_owned).collect()
}
