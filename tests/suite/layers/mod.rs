//! Sandboxes that start on a layer, or from a spare that already has files.

mod faults;
mod spares;

use cairn_tests::rig::{Rig, Setup, docker, image, until};

/// Prints the type of the workspace's file system.
const FILE_SYSTEM: &str = "stat --file-system --format=%T /workspace";
/// Prints one hash of all that a checkpoint keeps of the workspace and the home.
const SURVEY: &str = r"find /workspace ~ -path ~/.cache -prune -o -mindepth 1 \( -type d -printf '%p %m\n' \
    -o -printf '%p %y %m %T@ %n %l\n' -type f -exec sha256sum {} + \) | sort | sha256sum";
const PLANT: &str =
    "mkdir -p src/deep; head -c 2M /dev/urandom > src/data; echo one > src/deep/file; ln src/deep/file twin
    ln -s src/data link; echo mine > ~/notes";

/// Every workspace that `PLANT` makes is large enough for a layer.
fn layered(setup: Setup) -> Setup {
    setup.config("docker.layer_threshold = '1MiB'").with_metrics()
}

/// A new session that has a layer of its own.
async fn plant(rig: &Rig, session: &str) -> String {
    let before = rig.logs().matches("a layer is ready").count();
    let survey = rig.shell(session, &format!("{PLANT}; {SURVEY}")).await;
    rig.until_logged("a layer is ready", before + 1).await;
    survey
}

/// Asserts that a session's next sandbox has these files, on this file system.
async fn assert_cold(rig: &Rig, session: &str, survey: &str, file_system: &str) {
    rig.stop(session).await;
    let found = rig.shell(session, &format!("{SURVEY}; {FILE_SYSTEM}")).await;
    assert_eq!(found, format!("{survey}\n{file_system}"));
}

async fn until_no_sandbox(rig: &Rig) {
    until("the sandboxes to go", async || rig.containers().await.is_empty() && rig.volumes().await.is_empty()).await;
}

/// Runs a script as the host's root user, in the folder of a layer's files.
async fn in_layer(volume: &str, script: &str) -> String {
    let (mount, script) = (format!("--volume={volume}:/layer"), format!("cd /layer/locked/files; {script}"));
    let options = ["run", "--rm", "--network=none", "--user=0", "--entrypoint=bash", &mount];
    docker::run(&[&options[..], &[image().await, "-ec", &script]].concat()).await
}

#[tokio::test]
async fn forks_share_a_layer_and_never_each_others_edits() {
    for (setup, storage) in Setup::each_database().into_iter().zip(["tmpfs", "disk"]) {
        let rig = layered(setup).every_agent(&format!("storage = '{storage}'")).start().await;
        let planted = plant(&rig, "s").await;
        for fork in ["a", "b"] {
            rig.fork("s", fork).await.unwrap();
        }
        let edits = "mv src moved; echo two >> twin; ln moved/data alias; rm link ~/notes; chmod 700 moved/deep
            python3 -c \"import mmap; file = open('alias', 'r+b'); mmap.mmap(file.fileno(), 0)[:4] = b'mmap'\"";
        let edited = rig.shell("a", &format!("{edits}; {SURVEY}")).await;
        assert_eq!(rig.read("a", "moved/deep/file").await.unwrap(), b"one\ntwo\n");
        assert!(rig.read("a", "moved/data").await.unwrap().starts_with(b"mmap"));
        assert_cold(&rig, "b", &planted, "overlayfs").await;
        assert_eq!(rig.exec("s", &format!("{SURVEY}; {FILE_SYSTEM}")).await, format!("{planted}\noverlayfs"));

        // After a cancel, a rewind and the loss of a sandbox.
        let mut watch = rig.begin("shell", "b", "rm -r src; echo removed; sleep 600").await;
        watch.until_text("removed").await;
        rig.cancel(&watch.run).await;
        assert_cold(&rig, "b", &planted, "overlayfs").await;
        assert_cold(&rig, "a", &edited, "overlayfs").await;
        rig.cli_ok(&["rewind", "a@0"]).await;
        assert_cold(&rig, "a", &planted, "overlayfs").await;
        assert!(!rig.scrape().await.contains(r#"source="whole""#));

        // What was committed on a layer needs none.
        rig.fork("a@1", "c").await.unwrap();
        let mut rig = rig;
        rig.restart_with(|setup| {
            setup.config("lease = '1s'\ndocker.layers_size = '0'\nagents.shell.storage = 'tmpfs'")
        })
        .await;
        assert_cold(&rig, "c", &edited, "tmpfs").await;
        for session in ["s", "a", "b", "c"] {
            rig.stop(session).await;
        }
        until_no_sandbox(&rig).await;
        until("the rest to go", async || rig.layers().await.is_empty() && rig.holders().await.is_empty()).await;
        rig.finish().await;
    }
}

#[tokio::test]
async fn an_agent_can_neither_read_nor_write_its_layer() {
    let rig = layered(Setup::default()).start().await;
    plant(&rig, "s").await;
    rig.shell("s", "rm ~/notes").await;
    rig.stop("s").await;
    let secret = in_layer(&rig.layers().await[0], "basename $(pwd -P)").await;
    let attempts = "cd /opt/cairn/layer; ls . locked; readlink locked/files; cat locked/files/home/notes; touch new
        chmod 755 . locked; ls . locked; ls /proc/1/fd; cat /proc/self/mountinfo /proc/1/cmdline; env";
    let found = rig.shell("s", &format!("({attempts}) 2>&1")).await;
    assert!(found.contains(" overlay ") && found.contains("Read-only") && found.contains("Permission denied"));
    assert!(secret.len() == 32 && !found.contains(&secret) && !found.contains("mine"), "{found}");
    rig.finish().await;
}

#[tokio::test]
async fn a_turn_on_a_layer_keeps_to_the_agents_sizes() {
    let mut rig = layered(Setup::default()).every_agent("workspace_size = '4MiB'").start().await;
    plant(&rig, "s").await;
    rig.stop("s").await;
    // The overlay has room for this, since its limit counts only what is new.
    let over = rig.turn("shell", "s", &format!("{FILE_SYSTEM}; head -c 3M /dev/urandom > more")).await;
    assert!(over.text().contains("overlayfs") && over.failed("workspace_full").contains("workspace_size"));
    rig.turn("shell", "s", "head -c 5M /dev/zero > more").await.failed("workspace_full");

    let survey = rig.shell("s", &format!("rm src/data; head -c 3500K /dev/urandom > more; {SURVEY}")).await;
    rig.restart_with(|setup| setup.config("docker.layers_size = '0'")).await;
    assert_cold(&rig, "s", &survey, "tmpfs").await;
    rig.finish().await;
}

#[tokio::test]
async fn a_turn_that_fits_in_memory_only_because_of_its_layer_is_refused() {
    let mut rig = layered(Setup::default()).config("agents.shell.memory = '128MiB'").start().await;
    let survey = rig.shell("s", &format!("yes one | head -c 64M > data; {SURVEY}")).await;
    rig.until_logged("a layer is ready", 1).await;
    rig.stop("s").await;
    let over = rig.turn("shell", "s", &format!("yes two | head -c 64M > more; {FILE_SYSTEM}")).await;
    assert!(over.text().contains("overlayfs") && over.failed("out_of_memory").contains("would take about"));

    rig.restart_with(|setup| setup.config("docker.layers_size = '0'")).await;
    assert_cold(&rig, "s", &survey, "tmpfs").await;
    rig.finish().await;
}

#[tokio::test]
async fn layers_keep_to_their_budget_and_go_with_their_sessions() {
    let rig = layered(Setup::default()).config("lease = '1s'\ndocker.layers_size = '5MiB'").start().await;
    let (first, _) = (plant(&rig, "a").await, plant(&rig, "b").await);
    assert_cold(&rig, "a", &first, "overlayfs").await;
    let third = plant(&rig, "c").await;
    assert_eq!(rig.layers().await.len(), 2);
    // Both of the layers that are left are now in use, so there is no room for another.
    assert_cold(&rig, "c", &third, "overlayfs").await;
    for _ in 0..2 {
        rig.stop("b").await;
        assert_eq!(rig.shell("b", FILE_SYSTEM).await, "tmpfs");
    }
    assert_cold(&rig, "a", &first, "overlayfs").await;

    let (ours, id) = (format!("cairn.deployment={}", rig.deployment), format!("{:032x}", rand::random::<u128>()));
    let (label, leaked) = (format!("cairn.layer={id}"), format!("cairn-layer-{id}"));
    docker::run(&["volume", "create", "--label", &ours, "--label", &label, &leaked]).await;
    for session in ["a", "b", "c"] {
        rig.cli_ok(&["rm", "--yes", session]).await;
    }
    until("the layers to go", async || rig.layers().await.is_empty()).await;
    until_no_sandbox(&rig).await;
    rig.finish().await;
}
