//! The Python SDK.

use serde_json::Value;

use super::*;

#[tokio::test]
async fn installed_from_a_wheel_or_a_git_url_it_runs_the_first_program() {
    let (gitea, rig) = with_repository(Setup::default()).await;
    Script::run(&rig, "sdk.first_program", &[&gitea.url()]).await;
    assert_eq!(gitea.api("GET", "/pulls", Value::Null).await.as_array().unwrap().len(), 2);
    rig.finish().await;
}

#[tokio::test]
async fn its_examples_review_a_branch_and_keep_the_best_of_three_forks() {
    let (_gitea, rig) = with_repository(Setup::default()).await;
    Script::run(&rig, "sdk.examples", &[]).await;
    rig.finish().await;
}

#[tokio::test]
async fn it_covers_files_exec_forks_rewinds_pages_and_errors() {
    let rig = Rig::start().await;
    Script::run(&rig, "sdk.files_and_errors", &[]).await;
    rig.finish().await;
}

#[tokio::test]
async fn both_clis_call_its_functions_and_give_its_types() {
    let asking = "[agents.claude]\nask = ['Bash']\n[agents.codex]\nask = ['Bash']";
    let rig = Setup::default().config(asking).start().await;
    Script::run(&rig, "sdk.tools_and_requests", &[]).await;
    rig.finish().await;
}

#[tokio::test]
async fn it_reconnects_to_a_killed_replica_and_drops_withdrawn_text() {
    let mut rig = Setup::postgres().start().await;
    for kind in ["synchronous", "asynchronous"] {
        let mut script = Script::start(&rig, "sdk.reconnecting", &[kind]);
        let kill = async {
            rig.model.held(kind).await;
            rig.kill().await;
            rig.model.release(kind);
            rig.restart().await;
        };
        script.on_cue("half", kill).await;
        script.finish().await;
    }
    rig.finish().await;
}
