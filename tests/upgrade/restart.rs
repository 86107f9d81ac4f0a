//! A server of the release is stopped in the middle of its work, and today's takes its place.

use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::v1::*;
use cairn_tests::rig::{GATE, Setup, image, until};

use super::{released, upgraded};

const HARNESSES: [&str; 3] = ["shell", "claude", "codex"];

fn running(harness: &str, command: &str) -> String {
    if harness == "shell" { command.to_owned() } else { format!("RUN: {command}") }
}

#[tokio::test]
async fn all_that_the_release_made_and_began_goes_on() {
    for setup in Setup::each_database() {
        let mut rig = released(setup).await.start().await;
        let token = rig.token_for("team").await;
        let team = rig.with_token(&token);
        for harness in HARNESSES {
            team.turn(harness, harness, &running(harness, "echo first-turn > file; echo warm > /tmp/note"))
                .await
                .completed();
            team.fork(harness, &format!("{harness}-fork")).await.unwrap();
        }
        let mut unfinished: Vec<(Run, Run)> = Vec::new();
        for harness in HARNESSES {
            let session = format!("{harness}-busy");
            let mut watch = team
                .begin(harness, &session, &running(harness, &format!("echo ran >> log; echo waiting; {GATE}")))
                .await;
            watch.until(|kind| matches!(kind, Kind::ToolCall(_) | Kind::Text(_))).await;
            unfinished.push((watch.run, team.begin(harness, &session, &running(harness, "cat log")).await.run));
        }
        // With a session of its own, whose sandbox may be at any stage when the signal comes.
        team.add_schedule("often", "*/2 * * * * *", "echo fired >> log").await.unwrap();
        until("a firing", async || !team.firings("often").await.is_empty()).await;

        rig.terminate().await;
        rig.restart_with(upgraded).await;
        let team = rig.with_token(&token);
        let fired = team.firings("often").await.len();
        until("more firings", async || team.firings("often").await.len() > fired + 1).await;
        team.schedules().delete_schedule(DeleteScheduleRequest { name: "often".into() }).await.unwrap();
        team.shell("often", "true").await;
        let runs = team.runs().list_runs(ListRunsRequest { parent: "often".into(), ..Default::default() }).await;
        assert!(runs.unwrap().into_inner().runs.iter().all(|run| run.state() == RunState::Completed));
        team.stop("often").await;

        rig.open_gates().await;
        for (interrupted, queued) in &unfinished {
            let turn = team.watch(interrupted).await.end().await.completed();
            assert!(turn.statuses().iter().any(|status| status.contains("taken the turn over")));
            assert_eq!(
                (turn.run.generation, team.read(&turn.checkpoint().name, "log").await.unwrap()),
                (1, b"ran\n".to_vec())
            );
            assert!(team.watch(queued).await.end().await.completed().text().contains("ran"));
        }
        for harness in HARNESSES {
            let turn = team.turn(harness, harness, &running(harness, "cat /tmp/note")).await.completed();
            assert!(turn.run.warm && turn.text().contains("warm"), "{harness}");
        }

        // The second step of an upgrade: the new image.
        let image = image().await;
        rig.restart_with(|setup| setup.every_agent(&format!("image = '{image}'"))).await;
        let team = rig.with_token(&token);
        for (harness, suffix) in HARNESSES.into_iter().flat_map(|harness| [(harness, ""), (harness, "-fork")]) {
            let prompt = if harness == "shell" { "cat file" } else { "RECALL" };
            let turn = team.turn(harness, &format!("{harness}{suffix}"), prompt).await.completed();
            assert!(!turn.run.warm && turn.text().contains("first-turn"), "{harness}{suffix}: {}", turn.text());
        }
        rig.finish().await;
    }
}
