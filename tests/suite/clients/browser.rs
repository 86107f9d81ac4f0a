//! The console, in real Chromium.

use cairn_tests::web::{WebServer, reply};
use serde_json::Value;

use super::*;

/// The agents that scripts/demo-sessions.sh needs, and one with an environment.
const AGENTS: &str = "agents.quick = { harness = 'claude', timeout = '4s' }
    agents.careful = { harness = 'claude', ask = ['Bash', 'Write'] }
    agents.prepared = { harness = 'shell', setup = 'echo \"<img src=x onerror=alert(1)>\"' }
    webhooks.allow_private_hosts = ['127.0.0.1']";

#[tokio::test]
async fn both_clis_go_from_a_prompt_to_a_pull_request() {
    let asking = "agents.claude.ask = ['Write']\nagents.codex.ask = ['Write']";
    let (gitea, rig) = with_repository(Setup::default().config(asking)).await;
    for (index, chosen) in [["claude", "claude-sonnet-5-6"], ["codex", "gpt-6-sol"]].into_iter().enumerate() {
        let mut script = Script::start(&rig, "browser_work.daily_loop", &chosen);
        script.on_cue("steered", rig.open_gates()).await;
        script.finish().await;
        let pull = gitea.api("GET", &format!("/pulls/{}", index + 1), Value::Null).await;
        assert_eq!((&pull["title"], &pull["base"]["ref"]), (&"WIP: Add them up".into(), &"topic".into()));
    }
    rig.finish().await;
}

#[tokio::test]
async fn turns_are_compared_rewound_forked_recovered_and_browsed() {
    let rig = Rig::start().await;
    Script::run(&rig, "browser_work.turns_and_files", &[]).await;
    rig.finish().await;
}

#[tokio::test]
async fn an_administrator_runs_the_team() {
    let (rig, receiver) =
        (Setup::default().config(AGENTS).start().await, WebServer::start(|_| reply(204, &[], "")).await);
    Script::run(&rig, "browser_work.team", &[&receiver.url()]).await;
    rig.finish().await;
}

#[tokio::test]
async fn a_replica_that_is_killed_during_a_stream_loses_and_doubles_no_text() {
    let mut rig = Setup::postgres().start().await;
    let mut script = Script::start(&rig, "browser_faults.killed_replica", &[]);
    let kill = async {
        rig.model.held("half").await;
        rig.kill().await;
        rig.model.release("half");
    };
    script.on_cue("streaming", kill).await;
    script.on_cue("lost", rig.restart()).await;
    script.on_cue("answered", rig.open_gates()).await;
    script.finish().await;
    rig.finish().await;
}

#[tokio::test]
async fn text_that_is_sent_again_after_a_lost_reply_reaches_the_agent_once() {
    let rig = Setup::default().config(AGENTS).start().await;
    Script::run(&rig, "browser_faults.lost_replies", &[]).await;
    rig.finish().await;
}

#[tokio::test]
async fn two_tabs_give_a_request_one_answer() {
    let rig = Setup::default().config(AGENTS).start().await;
    Script::run(&rig, "browser_faults.two_tabs", &[]).await;
    rig.finish().await;
}

#[tokio::test]
async fn the_inbox_outlasts_an_error_and_lets_nothing_be_approved_unseen() {
    let rig = Setup::default().config(AGENTS).start().await;
    Script::run(&rig, "browser_faults.inbox", &[]).await;
    rig.finish().await;
}

#[tokio::test]
async fn drafts_comments_and_queued_prompts_are_not_lost() {
    let rig = Rig::start().await;
    Script::run(&rig, "browser_faults.drafts", &[]).await;
    rig.finish().await;
}

#[tokio::test]
async fn hostile_text_stays_text_in_every_field() {
    let (rig, lure) = (Setup::default().config(AGENTS).start().await, WebServer::start(|_| reply(204, &[], "")).await);
    Script::run(&rig, "browser_faults.hostile_text", &[&lure.url()]).await;
    assert_eq!(lure.visits().len(), 0);
    rig.finish().await;
}

#[tokio::test]
async fn another_site_can_neither_frame_it_nor_use_its_sign_in() {
    let page = |_: &_| reply(200, &[("content-type", "text/html")], "<title>Another site</title>");
    let (rig, site) = (Rig::start().await, WebServer::start(page).await);
    Script::run(&rig, "browser_faults.other_sites", &[&site.url()]).await;
    rig.finish().await;
}

#[tokio::test]
async fn every_screen_fits_passes_axe_and_shows_a_reader_no_button_that_writes() {
    let rig = Setup::default().config(AGENTS).start().await;
    Script::run(&rig, "browser_screens.every_screen", &[]).await;
    rig.finish().await;
}
