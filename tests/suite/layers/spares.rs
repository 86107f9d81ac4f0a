//! Spares that hold a layer or a base, and whose harness is already running.

use cairn_tests::rig::{Rig, Setup, docker};

use super::{FILE_SYSTEM, SURVEY, layered, plant};

const FROM_SPARE: &str = r#"cairn_sandboxes_used_total{source="spare"}"#;

fn with_spare(agent: &str) -> Setup {
    layered(Setup::default()).config(&format!("agents.{agent}.spare = 1")).env("CAIRN_LOG", "debug")
}

async fn until_spare_on_layer(rig: &Rig, count: usize) {
    rig.until_logged(r#""has_layer":true"#, count).await;
}

#[tokio::test]
async fn a_spare_on_a_layer_serves_forks_and_visits_of_that_lineage_alone() {
    let rig = with_spare("shell").start().await;
    rig.until_logged("a spare is ready", 1).await;
    let survey = plant(&rig, "s").await;
    until_spare_on_layer(&rig, 1).await;
    assert_eq!(rig.shell("other", &format!("ls -A; {FILE_SYSTEM}")).await, "tmpfs");

    let edited = rig.shell("s", &format!("mv src/deep moved; {SURVEY}")).await;
    let before = rig.metric(FROM_SPARE).await;
    rig.fork("s", "fork").await.unwrap();
    assert_eq!(
        rig.shell("fork", &format!("{SURVEY}; {FILE_SYSTEM}; touch mine")).await,
        format!("{edited}\noverlayfs")
    );
    assert_eq!(rig.metric(FROM_SPARE).await, before + 1);

    until_spare_on_layer(&rig, 2).await;
    let waiting = rig.containers().await;
    let visit =
        rig.exec("s@1", &format!("{SURVEY}; grep -o 'containers/[0-9a-f]*' /proc/self/mountinfo | head -1")).await;
    let (found, container) = visit.split_once("\ncontainers/").unwrap_or_else(|| panic!("{visit}"));
    assert!(found == survey && waiting.iter().any(|id| id == container), "{visit}");
    rig.finish().await;
}

#[tokio::test]
async fn a_harness_that_started_in_a_spare_takes_a_new_conversation_and_no_other() {
    for agent in ["claude", "codex"] {
        let setup = with_spare(agent).config(&format!("agents.{agent}.setup = 'head -c 2M /dev/urandom > made'"));
        let rig = setup.start().await;
        rig.cli_ok(&["environment", "build", agent]).await;
        until_spare_on_layer(&rig, 1).await;
        let spare = rig.container().await;
        let list = format!("pgrep --oldest --full '[{}]{}'", &agent[..1], &agent[1..]);
        let early = docker::run(&["exec", &spare, "sh", "-c", &list]).await;
        assert!(rig.model.requests().is_empty());

        let first = rig.turn(agent, "s", &format!("RUN: {list} > pid; test -s made\nSAY: alpha")).await.completed();
        assert_eq!(String::from_utf8(rig.read("s", "pid").await.unwrap()).unwrap().trim(), early, "{}", first.text());

        // The next spare's harness has no conversation, so it must make way for one that has.
        until_spare_on_layer(&rig, 2).await;
        rig.stop("s").await;
        assert!(rig.turn(agent, "s", "RECALL").await.completed().text().contains("alpha"));
        until_spare_on_layer(&rig, 3).await;
        assert!(!rig.turn(agent, "t", "RECALL").await.completed().text().contains("alpha"));
        assert_eq!(rig.metric(FROM_SPARE).await, 3);
        rig.finish().await;
    }
}
