//! Pods on the test node beside Docker. The two take turns, since a machine's speed drifts.

use std::time::Duration;

use cairn_tests::kubernetes::Namespace;
use cairn_tests::rig::{Rig, until};

use crate::cases::{self, USUAL};
use crate::samples::{Results, Timed, timed};
use crate::{peers, prepared};

/// Each case, and how many times Docker's time a pod may take.
pub const TARGETS: [(&str, f64); 3] = [("warm, usual", 1.0), ("capture, usual", 1.5), ("first turn, spare", 2.0)];

pub async fn beside_docker(results: &mut Results) {
    let namespace = Namespace::enforced().await;
    let setup = || cases::setup().env("CAIRN_LOG", "cairn=info,cairn::engine::spares=debug");
    let (mut docker, mut pods) = (setup().start().await, namespace.host(setup()).await.start().await);
    for round in 0..5 {
        if round > 0 {
            for rig in [&docker, &pods] {
                rig.remove("s").await;
            }
            namespace.until_none("cairn.role=sandbox").await;
            until("the layer to go", async || docker.layers().await.is_empty()).await;
        }
        results.add_turn("capture, usual, Docker", &cases::capture(&docker, &USUAL).await);
        results.add_turn("first turn, no spare, pod", &timed(&pods, "shell", "s", "mkdir .incoming").await);
        results.add_turn("capture, usual, pod", &capture(&namespace, &pods).await);
    }
    for _ in 0..40 {
        for (rig, name) in [(&docker, "Docker"), (&pods, "pod")] {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let turn = timed(rig, "shell", "s", &USUAL.edit()).await;
            assert!(turn.run.warm);
            results.add_turn(&format!("warm, usual, {name}"), &turn);
        }
    }
    for _ in 0..3 {
        pods.stop("s").await;
        namespace.until_none("cairn.role=sandbox").await;
        results.add_turn("cold, usual, pod", &timed(&pods, "shell", "s", &USUAL.edit()).await);
    }

    for rig in [&mut docker, &mut pods] {
        rig.stop("s").await;
        rig.terminate().await;
        rig.restart_with(|setup| setup.config("agents.shell.spare = 1")).await;
    }
    for number in 0..11 {
        for (rig, name, other, its_spares) in [(&docker, "Docker", &pods, 1), (&pods, "pod", &docker, 2)] {
            rig.until_logged("a spare is ready", number + 1).await;
            other.until_logged("a spare is ready", number + its_spares).await;
            tokio::time::sleep(Duration::from_millis(300)).await;
            let turn = timed(rig, "shell", &format!("new{number}"), "echo > file").await;
            results.add_turn(&format!("first turn, spare, {name}"), &turn);
        }
    }
    tokio::join!(docker.finish(), pods.finish());
}

async fn capture(namespace: &Namespace, rig: &Rig) -> Timed {
    let (source, pod) = (prepared(USUAL.name), namespace.pod().await);
    let into = format!("kubectl -n {} exec -i {pod} -- tar -C /workspace/.incoming -x", namespace.name);
    peers::shell(&format!("tar -C '{}' -c . | {into}", source.display())).await;
    let turn = timed(rig, "shell", "s", cases::MOVE_IN).await;
    assert!(turn.run.checkpoint.as_ref().unwrap().changed_files > 25_000);
    turn
}
