//! Warm and spare sandboxes, and the reconciler.

use cairn_tests::rig::v1::{SandboxState, StopSessionRequest};
use cairn_tests::rig::{Rig, Setup, docker, eventually, reason, until};

use super::begin_gated;

async fn generation(rig: &Rig, session: &str) -> i64 {
    let turn = rig.turn("shell", session, "cat kept").await.completed();
    assert_eq!(turn.text(), "yes\n");
    turn.run.generation
}

#[tokio::test]
async fn a_warm_sandbox_is_reused_only_while_it_is_the_same() {
    let mut rig = Rig::start().await;
    rig.shell("s", "echo yes > kept").await;
    let container = rig.container().await;
    until("the pause", async || docker::is_paused(&container).await).await;
    assert_eq!(rig.session("s").await.sandbox_state(), SandboxState::Warm);
    assert_eq!(generation(&rig, "s").await, 1);

    until("the pause", async || docker::is_paused(&container).await).await;
    docker::run(&["unpause", &container]).await;
    docker::run(&["exec", &container, "sh", "-c", "echo tampered > /workspace/kept"]).await;
    assert_eq!(generation(&rig, "s").await, 2);

    rig.remove_containers().await;
    assert_eq!(generation(&rig, "s").await, 3);

    rig.restart().await;
    assert_eq!(generation(&rig, "s").await, 3);
    rig.restart_with(|setup| setup.config("[agents.shell]\nmemory = '1GiB'\nwarm = '1s'")).await;
    assert_eq!(generation(&rig, "s").await, 4);
    until("the warm window to end", async || rig.containers().await.is_empty()).await;
    assert_eq!(rig.session("s").await.sandbox_state(), SandboxState::None);

    rig.restart_with(|setup| setup.config("agents.shell.warm = '0s'")).await;
    assert_eq!([generation(&rig, "s").await, generation(&rig, "s").await], [5, 6]);
    rig.finish().await;
}

#[tokio::test]
async fn the_least_recently_used_goes_when_warm_memory_is_full() {
    let rig = Setup::default().config("limits.warm_memory = '100MiB'").start().await;
    let fill = "head -c 40M /dev/zero > /tmp/ballast";
    for (session, script) in [("a", fill), ("b", fill), ("a", "true"), ("c", fill)] {
        rig.shell(session, script).await;
    }
    until("an eviction", async || rig.containers().await.len() == 2).await;
    for (session, state) in [("a", SandboxState::Warm), ("b", SandboxState::None), ("c", SandboxState::Warm)] {
        assert_eq!(rig.session(session).await.sandbox_state(), state, "{session}");
    }
    rig.finish().await;
}

#[tokio::test]
async fn a_spare_serves_one_session_and_is_replaced() {
    let mut rig = Setup::default().config("agents.shell.spare = 1").env("CAIRN_LOG", "debug").start().await;
    let mut used: Vec<String> = Vec::new();
    for (count, (session, script)) in
        (1..).zip([("a", "echo a > kept"), ("b", "test ! -e kept"), ("a", "test -e kept")])
    {
        until("a spare", async || rig.log().matches("a spare is ready").count() == count).await;
        let fresh = async || rig.containers().await.into_iter().find(|id| !used.contains(id));
        let spare = eventually("its container", fresh).await;
        let hostname = docker::run(&["inspect", "--format", "{{.Config.Hostname}}", &spare]).await;
        assert_eq!(
            rig.shell(session, &format!("{script} && touch /tmp/{count} && cat /proc/sys/kernel/hostname")).await,
            hostname
        );
        until("the pause", async || docker::is_paused(&spare).await).await;
        rig.stop(session).await;
        used.push(spare);
    }
    until("a spare", async || rig.log().matches("a spare is ready").count() == 4).await;
    rig.terminate().await;
    rig.restart_with(|setup| setup.config("agents.shell.spare = 0")).await;
    until("spares to go with their replica", async || rig.containers().await.is_empty()).await;
    rig.finish().await;
}

#[tokio::test]
async fn a_sandbox_is_not_removed_while_it_is_being_paused() {
    let rig = Rig::start().await;
    rig.arm("before_pause", "hold");
    rig.shell("s", "true").await;
    rig.reached("before_pause").await;
    rig.stop("s").await;
    assert_eq!(rig.containers().await.len(), 1);
    rig.release("before_pause");
    until("the container to go", async || rig.containers().await.is_empty()).await;
    rig.finish().await;
}

#[tokio::test]
async fn leaks_are_removed_but_only_this_deployments() {
    let setup = Setup::default().config("lease = '1s'").every_agent("storage = 'disk'");
    let (mut rig, neighbour) = (setup.clone().start().await, setup.start().await);
    neighbour.shell("s", "echo theirs > /tmp/mark").await;
    let (their_container, their_volumes) = (neighbour.container().await, neighbour.volumes().await);

    rig.arm("after_create_sandbox", "crash");
    let run = rig.begin("shell", "s", "true").await.run;
    rig.exited().await;
    let leaked = rig.container().await;
    // And a volume that the database has never heard of.
    let (ours, id) =
        (format!("cairn.deployment={}", rig.deployment), format!("cairn.sandbox={:032x}", rand::random::<u128>()));
    docker::run(&["volume", "create", "--label", &ours, "--label", &id]).await;
    rig.restart().await;
    rig.watch(&run).await.end().await.completed();
    assert_ne!(rig.container().await, leaked);

    let running = begin_gated(&rig, "s", "x").await;
    assert_eq!(reason(rig.sessions().stop_session(StopSessionRequest { name: "s".into() }).await), "session_busy");
    rig.remove("s").await;
    drop(running);
    until("all to be gone", async || rig.containers().await.is_empty() && rig.volumes().await.is_empty()).await;

    assert_eq!((neighbour.container().await, neighbour.volumes().await), (their_container, their_volumes));
    assert_eq!(neighbour.shell("s", "cat /tmp/mark").await, "theirs");
    neighbour.finish().await;
    rig.finish().await;
}
