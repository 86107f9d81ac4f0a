//! Titles, labels, shares and limits, for what the release stored and beside its replicas and its image.

use std::time::{Duration, SystemTime};

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Setup, reason, submission, until};

use super::{released, upgraded, with_released_image};

fn labelled(session: &str) -> Submission {
    let metadata = [("ticket".to_owned(), "7".to_owned())].into();
    Submission { metadata, ..submission("shell", session, &format!("echo {session}\ntouch file")) }
}

async fn titles_with_the_label(client: &Client) -> Vec<String> {
    let runs = client.search(RunFilter { metadata: labelled("").metadata, ..RunFilter::default() }, 0).await.unwrap();
    runs.into_iter().map(|run| run.session_title).collect()
}

#[tokio::test]
async fn the_releases_sessions_are_found_titled_and_shared() {
    for setup in Setup::each_database() {
        let mut rig = released(setup).await.start().await;
        rig.take(labelled("old")).await.completed();
        rig.shell("other", "true").await;
        rig.terminate().await;
        rig.restart_with(upgraded).await;

        until("the labels", async || titles_with_the_label(&rig).await == ["echo old"]).await;
        assert_eq!(rig.search(RunFilter::default(), 0).await.unwrap().len(), 2);
        let guest = rig.as_user("guest").await;
        rig.share("old", "guest", false).await;
        guest.read("old", "file").await.unwrap();
        rig.finish().await;
    }
}

#[tokio::test]
async fn what_a_released_replica_would_ignore_waits_until_it_has_gone() {
    let mut rig = released(Setup::postgres()).await.start().await;
    let today = upgraded(rig.setup.clone())
        .config("models.own = { api = 'anthropic', base_url = 'http://127.0.0.1:1', auth = 'none' }")
        .config("agents.own = { harness = 'claude', model_server = 'own' }\nagents.codex.max_steps = 1");
    let new = rig.try_replica(&today).await.unwrap();
    let expire_time = Some((SystemTime::now() + Duration::from_secs(3600)).into());
    let token = Token { owner: "ann".into(), role: Role::User.into(), expire_time, ..Token::default() };
    let create_token = async || new.tokens().create_token(CreateTokenRequest { token: Some(token.clone()) }).await;
    assert_eq!(reason(create_token().await), "upgrade_unfinished");
    for agent in ["own", "codex"] {
        assert_eq!(reason(new.submit(submission(agent, agent, "hello")).await), "upgrade_unfinished");
    }
    let scheduled = new.cli(&["schedule", "add", "daily", "-a", "shell", "--metadata", "a=b", "true"]).await;
    assert!(String::from_utf8_lossy(&scheduled.stderr).contains("upgrade_unfinished"));

    // The new replica has already been through the runs once.
    rig.take(labelled("late")).await.completed();
    rig.terminate().await;
    until("the upgrade to finish", async || create_token().await.is_ok()).await;
    until("the labels", async || titles_with_the_label(&new).await == ["echo late"]).await;
    rig.setup = today;
    rig.finish().await;
}

#[tokio::test]
async fn the_releases_image_is_metered_and_capped() {
    let config = "spending.deployment = { usd = 2, period = 'month' }\nagents.codex.max_steps = 1
                  prices.claude-opus-5-6 = { input = 10000, output = 0 }";
    let rig = with_released_image(Setup::default().config(config)).await.start().await;
    rig.turn("codex", "limited", "hello").await.failed("image_incompatible");
    assert_eq!(rig.turn("claude", "s", "hello").await.completed().run.usage.unwrap().cost_usd, Some(1.0));
    // That image cannot be interrupted, so the turn fails instead.
    rig.turn("claude", "s", "RUN: true\nRUN: true").await.failed("spending_cap_reached");
    assert_eq!(rig.model.served(), 2);
    rig.finish().await;
}
