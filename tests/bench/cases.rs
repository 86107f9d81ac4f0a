//! What is measured of Cairn itself.

use std::time::{Duration, Instant, SystemTime};

use cairn_tests::rig::v1::ForkSessionRequest;
use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::{Client, Rig, Setup, docker, until};
use cairn_tests::s3::{self, Product, RealS3};
use futures::future::join_all;

use crate::project::{Version, until_quiet};
use crate::samples::{Results, Timed, Unit, timed};
use crate::{alone, peers, prepared, starts};

const WARM_TURNS: usize = 40;
const COLD_TURNS: usize = 5;
const CAPTURES: usize = 3;
pub const MOVE_IN: &str = "shopt -s dotglob; mv .incoming/* . && rmdir .incoming";

pub struct Workspace {
    pub name: &'static str,
    /// An ordinary source file, three folders down.
    pub file: &'static str,
}

pub const USUAL: Workspace = Workspace { name: "usual", file: "django/db/models/manager.py" };
pub const LARGE: Workspace = Workspace { name: "large", file: "drivers/net/phy/fixed_phy.c" };

impl Workspace {
    pub fn edit(&self) -> String {
        format!("sed -i '20s/.*/# {}/' {}", rand::random::<u64>(), self.file)
    }
}

/// The defaults, but for one excluded folder that a workspace is copied into before the clock starts.
pub fn setup() -> Setup {
    Setup::postgres().config("lease = '15s'").every_agent("exclude = ['/.incoming']")
}

pub async fn empty(results: &mut Results) {
    let mut rig = setup().start().await;
    rig.shell("s", "true").await;
    for number in 0..WARM_TURNS {
        results.add_turn("warm, empty", &warm(&rig, "shell", "s", &format!("echo {number} > file")).await);
    }
    for _ in 0..COLD_TURNS {
        results.add_turn("cold, empty", &cold(&rig, "s", "true").await);
    }
    text_delay(results, &rig).await;
    for _ in 0..COLD_TURNS {
        let mut watch = rig.begin("shell", "s", "echo running; sleep 600").await;
        watch.until_text("running").await;
        let began = Instant::now();
        rig.cancel(&watch.run).await;
        until("the container to go", async || rig.containers().await.is_empty()).await;
        results.add_time("cancel, until the container is gone", began.elapsed());
    }
    for number in 0..COLD_TURNS {
        results.add_turn("first turn, no spare", &timed(&rig, "shell", &format!("new{number}"), "echo > file").await);
    }

    rig.restart_with(|setup| {
        setup.config("agents.shell.spare = 2").env("CAIRN_LOG", "cairn=info,cairn::engine::spares=debug")
    })
    .await;
    for number in 0..15 {
        rig.until_logged("a spare is ready", 2 + number).await;
        results.add_turn("first turn, spare", &timed(&rig, "shell", &format!("spare{number}"), "echo > file").await);
    }
    rig.finish().await;
}

pub async fn workspace(results: &mut Results, workspace: &Workspace) {
    let (mut rig, name) = (setup().start().await, workspace.name);
    for round in 0..CAPTURES {
        if round > 0 {
            rig.remove("s").await;
            until("its layer to go", async || rig.layers().await.is_empty()).await;
        }
        let turn = capture(&rig, workspace).await;
        results.add_turn(&format!("capture, {name}"), &turn);
        results.add_stored(&format!("stored by a capture, {name}"), &turn);
    }
    let supervisor_peak = async |rig: &Rig| {
        peak_memory(&docker::run(&["inspect", "--format", "{{.State.Pid}}", &rig.container().await]).await)
    };
    results.add(&format!("supervisor's peak memory, {name}"), Unit::Bytes, supervisor_peak(&rig).await);

    // These are turns 3 to 17, whose middle is turn 10.
    let early = async |results: &mut Results, case: &str| {
        for _ in 0..10 {
            results.add_turn(&format!("warm, {case}"), &warm(&rig, "shell", "s", &workspace.edit()).await);
        }
        for _ in 0..COLD_TURNS {
            results.add_turn(&format!("cold, {case}"), &cold(&rig, "s", &workspace.edit()).await);
        }
    };
    early(results, name).await;
    results.add(&format!("supervisor's peak memory, {name}"), Unit::Bytes, supervisor_peak(&rig).await);
    results.add(&format!("coordinator's peak memory, {name}"), Unit::Bytes, peak_memory(&rig.pid().to_string()));

    for _ in 10..WARM_TURNS {
        let turn = warm(&rig, "shell", "s", &workspace.edit()).await;
        results.add_turn(&format!("warm, {name}"), &turn);
        results.add_stored(&format!("stored by one line, {name}"), &turn);
    }
    for _ in 0..10 {
        // A hard link that came and went could have hidden a write, so this forces the scan.
        let turn =
            warm(&rig, "shell", "s", &format!("ln {} gone; rm gone; {}", workspace.file, workspace.edit())).await;
        results.add_turn(&format!("warm with a scan, {name}"), &turn);
    }
    if name == USUAL.name {
        while timed(&rig, "shell", "s", &workspace.edit()).await.run.checkpoint.unwrap().turn < 1000 {}
        early(results, "usual, turn 1,000").await;
    }
    rig.restart_with(|setup| setup.config("docker.layers_size = '0'")).await;
    rig.stop("s").await;
    until("its layer to go", async || rig.layers().await.is_empty()).await;
    for _ in 0..COLD_TURNS {
        results.add_turn(&format!("cold, no layer, {name}"), &cold(&rig, "s", &workspace.edit()).await);
    }
    results.add(&format!("supervisor's peak memory, {name}"), Unit::Bytes, supervisor_peak(&rig).await);
    results.add(&format!("coordinator's peak memory, {name}"), Unit::Bytes, peak_memory(&rig.pid().to_string()));
    rig.finish().await;
}

pub async fn insertion(results: &mut Results) {
    let rig = setup().start().await;
    rig.shell("s", "head -c 200000000 /dev/urandom > big").await;
    for _ in 0..CAPTURES {
        let insert = "{ head -c 100000000 big; printf x; tail -c +100000001 big; } > new; mv new big";
        results.add_stored("stored by one byte in 200 MB", &timed(&rig, "shell", "s", insert).await);
    }
    rig.finish().await;
}

pub async fn cold_from_s3(results: &mut Results) {
    let minio = RealS3::start(Product::Minio).await.unwrap();
    let mut rig = setup().config(&minio.bucket.toml()).envs(s3::environment()).start().await;
    results.add_turn("capture, usual, MinIO", &capture(&rig, &USUAL).await);
    for filled in 1..=COLD_TURNS {
        rig.until_logged("a layer is ready", filled).await;
        rig.stop("s").await;
        until_quiet(&rig, 0).await;
        rig.terminate().await;
        starts::forget_everything(&rig).await;
        rig.restart().await;
        results.add_turn("cold, usual, MinIO", &cold(&rig, "s", &USUAL.edit()).await);
    }
    rig.finish().await;
}

pub async fn real_clis(results: &mut Results) {
    let rig = setup().start().await;
    capture(&rig, &USUAL).await;
    rig.stop("s").await;
    for agent in ["claude", "codex"] {
        let fork =
            ForkSessionRequest { checkpoint: "s".into(), session: agent.into(), agent: agent.into(), files_only: true };
        rig.sessions().fork_session(fork).await.unwrap();
        let prompts: Vec<_> = (0..=20).map(|_| format!("RUN: {}\nSAY: done", USUAL.edit())).collect();
        timed(&rig, agent, agent, &prompts[0]).await;
        for prompt in &prompts[1..] {
            results.add_turn(&format!("warm, {agent}"), &warm(&rig, agent, agent, prompt).await);
        }
        for number in 0..20 {
            let (hold, answer) = (format!("{agent}{number}"), "x".repeat(64));
            let mut watch = rig.begin(agent, agent, &format!("HOLD: {hold}\nSAY: {answer}")).await;
            rig.model.held(&hold).await;
            watch.until_text(&answer[..32]).await;
            let released = Instant::now();
            rig.model.release(&hold);
            watch.until(|kind| matches!(kind, Kind::Text(_))).await;
            results.add_time(&format!("text from the model through {agent}"), released.elapsed());
            watch.end().await.completed();
        }
        rig.stop(agent).await;
        for took in alone::turns(agent, &rig.model.url(), &prompts).await.into_iter().skip(1) {
            results.add_time(&format!("{agent} alone"), took);
        }
    }
    rig.finish().await;
}

pub async fn load(results: &mut Results, version: Version) {
    let rig = version.setup().await.start().await;
    let other = rig.add_replica().await;
    let converse = async |session: usize| {
        let (client, mut turns): (&Client, _) = (if session.is_multiple_of(2) { &rig } else { &other }, Vec::new());
        for number in 0..20 {
            turns.push(timed(client, "shell", &format!("s{session}"), &format!("echo {number} >> file")).await);
        }
        turns
    };
    let began = Instant::now();
    let sessions = join_all((0..50).map(converse)).await;
    results.add(&version.name("50 sessions, turns a second"), Unit::Count, 1000.0 / began.elapsed().as_secs_f64());
    sessions.iter().flatten().for_each(|turn| results.add_turn(&version.name("50 sessions"), turn));
    rig.finish().await;
}

/// From the moment that a script prints a line to the moment that the client has it.
async fn text_delay(results: &mut Results, rig: &Rig) {
    let mut watch =
        rig.begin("shell", "s", "sleep 0.2; for _ in {1..300}; do echo $EPOCHREALTIME; sleep 0.01; done").await;
    while let Kind::Text(text) = watch.until(|kind| matches!(kind, Kind::Text(_) | Kind::End(_))).await {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        for line in text.delta.lines() {
            results.add("text from a script", Unit::Seconds, now - line.parse::<f64>().unwrap());
        }
    }
}

/// A new session `s` whose second turn brings in a whole workspace, by renaming.
pub async fn capture(rig: &Rig, workspace: &Workspace) -> Timed {
    rig.shell("s", "mkdir .incoming").await;
    let container = paused(rig).await;
    let copy = format!(
        "tar -C '{}' -c . | docker exec -i {container} tar -C /workspace/.incoming -x",
        prepared(workspace.name).display()
    );
    peers::shell(&format!("docker unpause {container} && {copy} && docker pause {container}")).await;
    let filled = rig.logs().matches("a layer is ready").count();
    let turn = timed(rig, "shell", "s", MOVE_IN).await;
    rig.until_logged("a layer is ready", filled + 1).await;
    assert!(turn.run.checkpoint.as_ref().unwrap().changed_files > 25_000);
    turn
}

async fn warm(rig: &Rig, agent: &str, session: &str, prompt: &str) -> Timed {
    paused(rig).await;
    let turn = timed(rig, agent, session, prompt).await;
    assert!(turn.run.warm && turn.run.checkpoint.as_ref().unwrap().changed_files == 1);
    turn
}

/// A turn of `client`'s session `s`, which is warm unless it is the first.
pub async fn warm_as(rig: &Rig, client: &Client, prompt: &str) -> Timed {
    let turn = timed(client, "shell", "s", prompt).await;
    paused(rig).await;
    turn
}

async fn cold(rig: &Rig, session: &str, prompt: &str) -> Timed {
    rig.stop(session).await;
    until("the container to go", async || rig.containers().await.is_empty()).await;
    timed(rig, "shell", session, prompt).await
}

async fn paused(rig: &Rig) -> String {
    let container = rig.container().await;
    until("the pause", async || docker::is_paused(&container).await).await;
    // The daemon goes on for a moment after it has answered.
    tokio::time::sleep(Duration::from_millis(50)).await;
    container
}

fn peak_memory(pid: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0
}
