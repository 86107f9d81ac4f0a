//! Fork, rewind, retention and removal.

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Rig, Setup, reason, until};

use super::{rewind, store_bytes};

#[tokio::test]
async fn files_and_conversation_go_back_together() {
    let rig = Rig::start().await;
    for agent in ["claude", "codex"] {
        let (copy, at) = (format!("{agent}-fork"), |turn| format!("{agent}@{turn}"));
        let first = rig.turn(agent, agent, "RUN: echo 1 > one\nSAY: alpha").await.completed();
        rig.turn(agent, agent, "RUN: rm one; echo 2 > two\nSAY: beta").await.completed();
        let look = async |session: &str| {
            let recalled = rig.turn("", session, "RECALL").await.completed();
            let has = async |path| rig.read(&recalled.checkpoint().name, path).await.is_ok();
            let text = recalled.text();
            (
                recalled.checkpoint().turn,
                [has("one").await, text.contains("alpha")],
                [has("two").await, text.contains("beta")],
            )
        };

        rig.fork(&first.run.name, &copy).await.unwrap();
        assert_eq!(look(&copy).await, (1, [true, true], [false, false]));
        assert_eq!(rig.session(agent).await.head, format!("sessions/{agent}/checkpoints/2"));

        rewind(&rig, &at(1)).await.unwrap();
        assert_eq!(look(agent).await, (3, [true, true], [false, false]));
        rewind(&rig, &at(2)).await.unwrap();
        assert_eq!(look(agent).await, (4, [false, true], [true, true]));
    }
    rig.finish().await;
}

#[tokio::test]
async fn a_fork_copies_nothing_and_outlives_its_parent() {
    for setup in Setup::each_database() {
        let rig = setup.config("gc_delay = '0s'").start().await;
        let sum = rig.shell("prepared", "head -c 3M /dev/urandom > data; sha256sum data").await;
        let before = store_bytes(&rig);
        assert_eq!(rig.fork("prepared", "copy").await.unwrap().head, "sessions/copy/checkpoints/0");
        let to_claude = ForkSessionRequest {
            checkpoint: "prepared".into(),
            session: "c".into(),
            agent: "claude".into(),
            files_only: false,
        };
        assert_eq!(reason(rig.sessions().fork_session(to_claude.clone()).await), "harness_mismatch");
        rig.sessions().fork_session(ForkSessionRequest { files_only: true, ..to_claude }).await.unwrap();
        assert!(store_bytes(&rig) - before < 2048);
        assert_eq!(reason(rig.fork("prepared", "copy").await), "session_exists");
        assert_eq!(reason(rig.fork("prepared@9", "other").await), "checkpoint_not_found");

        rig.remove("prepared").await;
        assert_eq!(rig.containers().await, [""; 0]);
        rig.collect(false).await;
        assert_eq!(rig.shell("copy", "sha256sum data").await, sum);
        assert!(rig.turn("", "c", "RUN: sha256sum data").await.completed().text().contains(&sum));

        let busy = rig.begin("shell", "copy", "sleep 600").await;
        assert_eq!(reason(rewind(&rig, "copy@0").await), "session_busy");
        rig.remove("copy").await;
        rig.remove("c").await;
        assert_eq!(reason(rig.runs().get_run(GetRunRequest { name: busy.run.name }).await), "run_not_found");
        until("the data to go", async || rig.collect(false).await.busy_lineages == 0 && rig.packs().is_empty()).await;
        rig.finish().await;
    }
}

#[tokio::test]
async fn old_turns_expire_and_their_bytes_wait_for_the_delay() {
    let mut rig = Setup::default().config("agents.shell.keep_checkpoints = 2").start().await;
    let first = rig.turn("shell", "s", "head -c 1M /dev/urandom > data").await.completed();
    for _ in 0..2 {
        rig.shell("s", "echo small > data").await;
    }
    assert_eq!(reason(rig.read("s@1", "data").await), "checkpoint_expired");
    assert_eq!(reason(rewind(&rig, "s@1").await), "checkpoint_expired");
    assert_eq!(reason(rig.fork("s@1", "late").await), "checkpoint_expired");
    assert!(rig.run(&first.run).await.checkpoint.unwrap().expired);
    assert_eq!(rig.read("s@2", "data").await.unwrap(), b"small\n");

    let packs = rig.packs();
    let planned = rig.collect(true).await;
    assert_eq!((rig.packs(), planned.dropped_packs > 0), (packs, true));
    assert_eq!(rig.collect(false).await, planned);
    assert!(store_bytes(&rig) > 1 << 20, "a database backup would still need these bytes");

    rig.restart_with(|setup| setup.config("gc_delay = '0s'\ngc_interval = '200ms'")).await;
    until("collection by itself", async || rig.log().contains("collected garbage")).await;
    assert!(store_bytes(&rig) < 1 << 14);
    rig.finish().await;
}
