//! What a harness must do with any model, in checks that do not depend on its words.
//!
//! `make test` runs these against the scripted model. `make test-models` runs them against the servers and keys in its
//! environment, whose models are told how to follow the same scripts.

use cairn_tests::rig::v1::{Decision, StopReason, Submission};
use cairn_tests::rig::{Rig, Setup, submission};

use super::{assert_has, tool_calls};

const INSTRUCTIONS: &str = "Each prompt is a script for a test. For each line `RUN: command`, call your shell tool with \
    exactly that command, in order and one call to a reply, and then answer with their output. For `WRITE: path text`, make \
    that file with your tool for edits. For `RECALL`, answer with all earlier prompts, word for word. For `SAY: text`, \
    answer with just that text. If a call is denied, stop.";
const KEYS: [(&str, &[&str]); 2] = [
    ("claude", &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"]),
    ("codex", &["OPENAI_API_KEY"]),
];
const OTHER_VARIABLES: [&str; 5] =
    ["ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE"];

/// The setup, and the harnesses that have a key in it.
fn setup() -> (Setup, Vec<&'static str>) {
    if std::env::var_os("CAIRN_TEST_REAL_MODELS").is_none() {
        return (Setup::default(), KEYS.map(|(harness, _)| harness).into());
    }
    let value = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let has_key = |(_, keys): &(&str, &[&str])| keys.iter().any(|key| value(key).is_some());
    let harnesses: Vec<_> = KEYS.into_iter().filter(has_key).map(|(harness, _)| harness).collect();
    assert!(!harnesses.is_empty(), "set ANTHROPIC_API_KEY, CLAUDE_CODE_OAUTH_TOKEN or OPENAI_API_KEY");
    println!("trying the harnesses that have a key: {}", harnesses.join(", "));
    let mut setup = Setup::default().without_model_urls();
    for name in KEYS.iter().flat_map(|(_, keys)| *keys).chain(&OTHER_VARIABLES) {
        setup = value(name).iter().fold(setup.without_env(name), |setup, value| setup.env(name, value));
    }
    (setup, harnesses)
}

#[tokio::test]
async fn a_days_work_is_done_and_metered() {
    let (mut setup, harnesses) = setup();
    for harness in &harnesses {
        let agent = format!("harness = '{harness}', instructions = '{INSTRUCTIONS}'");
        setup = setup.config(&format!(
            "agents.{harness} = {{ {agent} }}
             agents.{harness}-asks = {{ {agent}, ask = ['Bash'] }}
             agents.{harness}-brief = {{ {agent}, max_steps = 1 }}"
        ));
    }
    let rig = setup.config("spending.deployment = { usd = 10, period = 'month' }").start().await;
    for harness in harnesses {
        edit_and_resume(&rig, harness).await;
        control(&rig, harness).await;
        println!("{harness} has passed; ${:.4} spent so far", rig.total_usage().await.cost_usd());
    }
    rig.finish().await;
}

async fn edit_and_resume(rig: &Rig, harness: &str) {
    let first = rig.turn(harness, harness, "RUN: echo cairn-7421 > ran\nWRITE: written pebble").await.completed();
    assert!(tool_calls(&first).len() >= 2 && !first.text().is_empty());
    assert_eq!(rig.read(harness, "ran").await.unwrap(), b"cairn-7421\n");
    assert_eq!(rig.read(harness, "written").await.unwrap().trim_ascii(), b"pebble");
    let usage = first.run.usage.unwrap();
    assert!(usage.requests >= 2 && usage.output_tokens > 0 && usage.cost_usd() > 0.0, "{usage:?}");
    assert_eq!(usage.estimated_requests, 0, "the server's own counts were not understood");

    rig.stop(harness).await;
    assert_has(&rig.turn(harness, harness, "RECALL").await.completed().run.answer, "cairn-7421");
    rig.fork(harness, &format!("{harness}-fork")).await.unwrap();
    assert_has(&rig.turn(harness, &format!("{harness}-fork"), "RECALL").await.completed().run.answer, "cairn-7421");

    let schema =
        r#"{"type":"object","properties":{"n":{"type":"integer"}},"required":["n"],"additionalProperties":false}"#;
    let prompt = if harness == "claude" { r#"TOOL: StructuredOutput {"n":7}"# } else { r#"SAY: {"n":7}"# };
    let structured =
        rig.take(Submission { output_schema: schema.into(), ..submission(harness, harness, prompt) }).await;
    assert_eq!(structured.completed().run.structured_output.replace(' ', ""), r#"{"n":7}"#);
}

async fn control(rig: &Rig, harness: &str) {
    let mut asking = rig.begin(&format!("{harness}-asks"), harness, "RUN: touch allowed").await;
    rig.answer(&asking.until_request().await, Decision::Allow, "").await.unwrap();
    asking.end().await.completed();
    rig.read(harness, "allowed").await.unwrap();

    let mut working = rig.begin(harness, harness, "RUN: sleep 100").await;
    working.until_tool_call().await;
    rig.interrupt(&working.run).await.unwrap();
    assert_eq!(working.end().await.completed().run.stop_reason(), StopReason::Interrupted);

    let limited = rig.turn(&format!("{harness}-brief"), harness, "RUN: true\nRUN: true").await.completed();
    assert_eq!(limited.run.stop_reason(), StopReason::MaxSteps);
    assert_has(&rig.turn(harness, harness, "SAY: still here").await.completed().run.answer, "still here");
}
