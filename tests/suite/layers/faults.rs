//! Whatever happens to a layer costs time and nothing else.

use std::path::Path;

use cairn_tests::rig::{Setup, docker, until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};

use super::{PLANT, SURVEY, assert_cold, in_layer, layered, plant, until_no_sandbox};

#[tokio::test]
async fn a_damaged_or_removed_layer_is_replaced() {
    let rig = layered(Setup::default()).start().await;
    let survey = plant(&rig, "s").await;
    let damages = [
        Some("cd workspace/src; touch -r data /tmp/time; printf x | dd of=data conv=notrunc; touch -r /tmp/time data"),
        Some("rm -r workspace"),
        None,
    ];
    for (round, damage) in (2..).zip(damages) {
        rig.stop("s").await;
        until_no_sandbox(&rig).await;
        for layer in &rig.layers().await {
            match damage {
                Some(script) => in_layer(layer, &format!("{script} || true")).await,
                None => docker::run(&["volume", "rm", "--force", layer]).await,
            };
        }
        assert_cold(&rig, "s", &survey, "tmpfs").await;
        rig.until_logged("a layer is ready", round).await;
        assert_cold(&rig, "s", &survey, "overlayfs").await;
    }
    rig.finish().await;
}

#[tokio::test]
async fn a_layer_whose_filler_died_is_never_used() {
    for failpoint in ["before_fill_layer", "after_fill_layer"] {
        let mut rig = layered(Setup::postgres()).armed(failpoint, "hold").start().await;
        let survey = rig.shell("s", &format!("{PLANT}; {SURVEY}")).await;
        rig.reached(failpoint).await;
        let [unfinished] = <[String; 1]>::try_from(rig.layers().await).unwrap();
        rig.restart_with(|setup| setup.disarmed()).await;

        assert_cold(&rig, "s", &survey, "tmpfs").await;
        until("its removal", async || !rig.layers().await.contains(&unfinished)).await;
        rig.stop("s").await;
        rig.shell("s", "true").await;
        rig.until_logged("a layer is ready", 1).await;
        assert_cold(&rig, "s", &survey, "overlayfs").await;
        rig.finish().await;
    }
}

#[tokio::test]
async fn a_sandbox_outlives_the_holder_of_its_overlays() {
    let rig = layered(Setup::default()).start().await;
    let survey = plant(&rig, "s").await;
    assert_cold(&rig, "s", &survey, "overlayfs").await;
    let edited = rig.shell("s", &format!("echo new > file; {SURVEY}")).await;
    for holder in rig.holders().await {
        docker::remove(&holder).await;
    }
    let turn = rig.turn("shell", "s", SURVEY).await.completed();
    assert_eq!((turn.run.warm, turn.text().trim()), (true, &*edited));
    assert_cold(&rig, "s", &edited, "overlayfs").await;
    rig.finish().await;
}

/// Stands in for a daemon whose kernel has no overlayfs: the real one, asked for a file system that does not exist.
fn serve_docker_without_overlays(socket: &Path) {
    async fn relay(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, [old, new]: [&[u8]; 2]) {
        let mut buffer = vec![0; 1 << 20];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            for start in 0..length.saturating_sub(old.len()) {
                if buffer[start..].starts_with(old) {
                    buffer[start..start + new.len()].copy_from_slice(new);
                }
            }
            if to.write_all(&buffer[..length]).await.is_err() {
                return;
            }
        }
    }
    let (listener, real, unknown) =
        (UnixListener::bind(socket).unwrap(), br#""type":"overlay""#, br#""type":"nothing""#);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (from_client, to_client) = client.into_split();
            let (from_daemon, to_daemon) = UnixStream::connect(docker::socket()).await.unwrap().into_split();
            tokio::spawn(relay(from_client, to_daemon, [real, unknown]));
            tokio::spawn(relay(from_daemon, to_client, [unknown, real]));
        }
    });
}

#[tokio::test]
async fn without_overlays_sandboxes_are_restored_in_full_and_doctor_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("docker.sock");
    serve_docker_without_overlays(&socket);
    let rig = layered(Setup::postgres()).config(&format!("docker.host = 'unix://{}'", socket.display())).start().await;
    let survey = plant(&rig, "s").await;
    for filled in 1..=3 {
        rig.until_logged("a layer is ready", filled).await;
        assert_cold(&rig, "s", &survey, "tmpfs").await;
    }
    rig.until_logged("layers keep failing", 1).await;
    assert_cold(&rig, "s", &survey, "tmpfs").await;
    assert_eq!(rig.logs().matches("restoring in full").count(), 3);

    let report = rig.cli(&["doctor", "--config", rig.config_file.to_str().unwrap()]).await.stdout;
    let report = String::from_utf8(report).unwrap();
    let line = report.lines().find(|line| line.contains("layers")).unwrap();
    assert!(
        line.starts_with("warning") && line.contains("restores all") && line.contains("no such device"),
        "{report}"
    );
    rig.finish().await;
}
