//! A base is stored once, and lives as long as a checkpoint needs it.

use std::fs;

use cairn_tests::rig::v1::RunState::Completed;
use cairn_tests::rig::{Rig, Setup, until};

use super::{APP, builds, outcomes, prepared};

const MIB: u64 = 1 << 20;

fn stored(rig: &Rig) -> u64 {
    rig.packs().iter().filter_map(|pack| pack.metadata().ok()).map(|pack| pack.len()).sum()
}

#[tokio::test]
async fn a_base_is_stored_once_and_outlasts_its_last_checkpoint_by_one_collection() {
    for setup in Setup::each_database() {
        let (mut rig, _server) = prepared(setup.config("gc_delay = '0s'")).await;
        let data = rig.shell("a", "sha256sum deps/data").await;
        let before = stored(&rig);
        rig.shell("b", "cp deps/data copy").await;
        assert!(before > MIB && stored(&rig) - before < 8192, "{before} and then {}", stored(&rig));
        rig.fork("b", "fork").await.unwrap();

        rig.cli_ok(&["environment", "build", "shell"]).await;
        for session in ["a", "b"] {
            rig.cli_ok(&["rm", "--yes", session]).await;
        }
        rig.collect(false).await;
        assert_eq!(builds(&rig).await.iter().map(|build| build.kept).collect::<Vec<_>>(), [true, true]);
        let (damage, summary) = rig.check(true).await;
        assert!(damage.is_empty() && (2 * MIB..3 * MIB).contains(&summary.live_bytes.cast_unsigned()), "{summary:?}");

        // An export is whole, and a session needs neither a layer nor its agent's script.
        let archive = rig.folder().join("fork.tar").display().to_string();
        rig.cli_ok(&["export", "fork", &archive]).await;
        rig.restart_with(|setup| setup.config("docker.layers_size = '0'\n[agents.plain]\nharness = 'shell'")).await;
        rig.cli_ok(&["import", "--agent", "plain", "copy", &archive]).await;
        for session in ["fork", "copy"] {
            assert_eq!(rig.turn("plain", session, "sha256sum deps/data").await.completed().text().trim(), data);
            rig.cli_ok(&["rm", "--yes", session]).await;
        }
        let is_freed = async || {
            rig.collect(false).await;
            stored(&rig) < 3 * MIB / 2
        };
        until("the old base to go", is_freed).await;
        assert_eq!(builds(&rig).await.iter().map(|build| build.kept).collect::<Vec<_>>(), [false, true]);
        assert_ne!(rig.shell("new", "sha256sum deps/data").await, data);
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_base_that_is_given_up_as_a_session_chooses_it_is_not_used() {
    let (rig, _server) = prepared(Setup::postgres().config("gc_delay = '0s'")).await;
    rig.cli_ok(&["environment", "build", "shell"]).await;
    rig.arm("before_link_base", "hold");
    let watch = rig.begin("shell", "s", "sha256sum deps/data").await;
    rig.reached("before_link_base").await;
    rig.cli_ok(&["environment", "build", "shell"]).await;
    rig.collect(false).await;
    assert!(!builds(&rig).await[0].kept);
    rig.release("before_link_base");
    assert_eq!(watch.end().await.completed().text().trim(), rig.shell("t", "sha256sum deps/data").await);
    rig.finish().await;
}

#[tokio::test]
async fn damage_to_a_base_is_named_for_each_session_and_new_ones_get_a_new_build() {
    let (rig, server) = prepared(Setup::default()).await;
    server.commit(APP, "trunk", "readme", "second").await;
    for session in ["warm", "cold"] {
        rig.shell(session, "true").await;
    }
    let pack = rig.packs().into_iter().max_by_key(|pack| pack.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&pack).unwrap();
    bytes[500_000] ^= 1;
    fs::write(pack, bytes).unwrap();
    let damaged = async || rig.check(true).await.0.into_iter().map(|it| it.checkpoint).collect::<Vec<_>>().join(" ");
    let found = damaged().await;
    assert!(["shell-build-1", "/warm/", "/cold/"].iter().all(|name| found.contains(name)), "{found}");

    // A sandbox that still has the files stores them again.
    rig.shell("warm", "true").await;
    rig.shell("new", "true").await;
    assert_eq!(outcomes(&rig).await, [Completed, Completed]);
    let found = damaged().await;
    assert!(found.contains("/cold/") && !found.contains("/warm/") && !found.contains("/new/"), "{found}");
    rig.finish_unchecked();
}
