//! `kill -9` of the lease holder in the middle of a turn of each real CLI.
//!
//! The scenarios use only the API and the model, so they hold on any provider. The rig must be on Postgres.

use cairn_tests::rig::v1::Run;
use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::{Rig, Setup, Turn};
use serde_json::json;

use crate::harnesses::{CLIS, tool_calls, tool_results};

/// No tool runs twice, and its result is not lost.
pub async fn during_a_tool_call(rig: &mut Rig) {
    let mut runs = Vec::new();
    for (harness, path) in CLIS.into_iter().zip(["anthropic/v1/messages", "openai/responses"]) {
        // The tool asks the model itself, so it cannot finish before a successor is serving the gateway.
        let gate = format!("tool-{harness}");
        let ask = [json!({ "role": "user", "content": format!("HOLD: {gate}") })];
        let body = json!({ "stream": true, "messages": ask, "input": ask });
        let wait = format!("until curl -sf -o /dev/null $HTTP_PROXY/{path} --json '{body}'; do sleep 0.1; done");
        let mut watch = rig.begin(harness, &gate, &format!("RUN: echo ran >> log; {wait}; cat log")).await;
        watch.until_tool_call().await;
        rig.model.held(&gate).await;
        runs.push((gate, watch.run));
    }
    for turn in kill_the_lease_holder(rig, &runs).await {
        assert_eq!(tool_calls(&turn).len(), 1);
        assert_eq!(tool_results(&turn).iter().map(|it| it.output.trim()).collect::<Vec<_>>(), ["ran"]);
        assert_eq!(turn.text(), turn.run.answer);
    }
}

/// The abandoned text is withdrawn, and the answer holds it once.
pub async fn during_a_model_response(rig: &mut Rig) {
    let answer = "the first half of this answer is streamed twice, and the second half only once";
    let mut runs = Vec::new();
    for harness in CLIS {
        let gate = format!("response-{harness}");
        let mut watch = rig.begin(harness, &gate, &format!("RUN: echo ran >> log\nSAY: {answer}\nHOLD: {gate}")).await;
        watch.until_text("the first half").await;
        rig.model.held(&gate).await;
        runs.push((gate, watch.run));
    }
    for turn in kill_the_lease_holder(rig, &runs).await {
        assert_eq!((&*turn.text(), &*turn.run.answer), (answer, answer));
        assert!(turn.kinds().any(|kind| matches!(kind, Kind::Discarded(_))));
        assert_eq!(tool_calls(&turn).len(), 1);
    }
}

/// Each run is held at the gate that shares its session's name. Returns the turns as another replica completed them.
async fn kill_the_lease_holder(rig: &mut Rig, runs: &[(String, Run)]) -> Vec<Turn> {
    let mut successor = rig.add_replica().await;
    rig.kill().await;
    runs.iter().for_each(|(gate, _)| rig.model.release(gate));
    let mut turns = Vec::new();
    for (session, run) in runs {
        let turn = successor.watch(run).await.end().await.completed();
        assert_eq!((turn.run.generation, turn.checkpoint().turn), (1, 1));
        assert_eq!(successor.read(&turn.checkpoint().name, "log").await.unwrap(), b"ran\n");

        successor.stop(session).await;
        let recalled = successor.turn("", session, "RECALL").await.completed().run.answer;
        assert_eq!(recalled, format!("RECALLED: [{}]", json!(turn.run.prompt)));
        turns.push(turn);
    }
    successor.terminate().await;
    rig.restart().await;
    turns
}

#[tokio::test]
async fn both_clis_outlive_their_replica() {
    let mut rig = Setup::postgres().start().await;
    during_a_tool_call(&mut rig).await;
    during_a_model_response(&mut rig).await;
    rig.finish().await;
}
