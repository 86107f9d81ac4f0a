//! `cairn mcp`.

use cairn_tests::rig::{docker, image};
use serde_json::Value;

use super::*;

#[tokio::test]
async fn mcps_own_client_uses_every_tool() {
    let (gitea, rig) =
        with_repository(Setup::default().config("agents.careful = { harness = 'claude', ask = ['Bash'] }")).await;
    Script::run(&rig, "mcp_server.every_tool", &[]).await;
    assert_eq!(gitea.api("GET", "/pulls", Value::Null).await[0]["title"], "WIP: Add the prices up");
    rig.finish().await;
}

#[tokio::test]
async fn the_real_claude_code_hands_its_checkout_over_and_reads_the_result() {
    let rig = Rig::start().await;
    let claude = rig.folder().join("claude").display().to_string();
    let container = docker::run(&["create", image().await]).await;
    docker::run(&["cp", "--follow-link", &format!("{container}:/usr/local/bin/claude"), &claude]).await;
    docker::remove(&container).await;
    Script::run(&rig, "mcp_server.from_claude_code", &[&claude, &rig.model.url()]).await;
    rig.finish().await;
}
