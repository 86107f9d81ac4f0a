//! The three harnesses through the public API: the real CLIs, a scripted model and real containers.

mod any_model;
mod attachments;
mod confinement;
pub mod contract;
mod faults;
mod output;
mod projects;
mod schemas;
mod servers;
mod settings;
mod shell;

use cairn_shared::harness::HarnessKind;
use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::v1::{ToolCall, ToolResult};
use cairn_tests::rig::{Client, Rig, Turn};

/// Each is also the name of a default agent.
pub const CLIS: [&str; 2] = ["claude", "codex"];
pub const ALL: [&str; 3] = [CLIS[0], CLIS[1], "shell"];

/// The prompt that makes a harness run one line of bash and answer with its output.
pub fn run(harness: &str, command: &str) -> String {
    match harness.parse().unwrap() {
        HarnessKind::Shell => command.to_owned(),
        HarnessKind::Claude | HarnessKind::Codex => format!("RUN: {command}"),
    }
}

/// Runs a command in the session that is named after the harness, and returns the answer.
async fn execute(rig: &Rig, harness: &str, command: &str) -> String {
    rig.turn(harness, harness, &run(harness, command)).await.completed().run.answer
}

/// The prompts that the model is given as history.
pub async fn recall(rig: &Client, agent: &str, session: &str) -> Vec<String> {
    let answer = rig.turn(agent, session, "RECALL").await.completed().run.answer;
    serde_json::from_str(answer.strip_prefix("RECALLED: ").unwrap()).unwrap()
}

pub fn last_request(rig: &Rig) -> serde_json::Value {
    rig.model.requests().pop().expect("the model was called").body
}

pub fn tool_calls(turn: &Turn) -> Vec<&ToolCall> {
    turn.kinds().filter_map(|kind| if let Kind::ToolCall(call) = kind { Some(call) } else { None }).collect()
}

pub fn tool_results(turn: &Turn) -> Vec<&ToolResult> {
    turn.kinds().filter_map(|kind| if let Kind::ToolResult(result) = kind { Some(result) } else { None }).collect()
}

#[track_caller]
pub fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in {text:.3000}");
}

#[track_caller]
pub fn assert_lacks(text: &str, unwanted: &str) {
    assert!(!text.contains(unwanted), "{unwanted:?} is in {text:.3000}");
}
