//! Working with an agent while it runs, and with what it left: inputs, requests, salvages and visits.
//!
//! A scenario that takes a `&Rig` uses only the API and the model, so the AgentCore tests run it too.

mod crashes;
mod endings;
mod options;
pub mod requests;
pub mod salvages;
pub mod steering;
pub mod visits;

use cairn_tests::rig::Setup;
use cairn_tests::rig::v1::request::Subject;
use cairn_tests::rig::v1::{Approval, Request};
use serde_json::json;

/// Adds the agents `claude-asks` and `codex-asks`, whose commands and edits need approval.
pub fn with_approvals(setup: Setup) -> Setup {
    let agent = |harness| format!("agents.{harness}-asks = {{ harness = '{harness}', ask = ['Bash', 'Write'] }}");
    setup.config(&agent("claude")).config(&agent("codex"))
}

/// A command for either CLI's sandbox that waits until the model's `HOLD: name` is released.
pub fn gate(harness: &str, name: &str) -> String {
    let path = if harness == "claude" { "anthropic/v1/messages" } else { "openai/responses" };
    let ask = [json!({ "role": "user", "content": format!("HOLD: {name}") })];
    format!(
        "curl -sf -o /dev/null $HTTP_PROXY/{path} --json '{}'",
        json!({ "stream": true, "messages": ask, "input": ask })
    )
}

#[track_caller]
fn approval(request: &Request) -> &Approval {
    let Some(Subject::Approval(approval)) = &request.subject else { panic!("{request:?} is no approval") };
    approval
}
