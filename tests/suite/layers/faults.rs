//! Whatever happens to a layer costs time and nothing else.

use cairn_tests::rig::{Setup, docker, until};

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
