//! What a run may bring besides its prompt: a schema for the answer, and metadata.

use cairn_tests::rig::v1::Submission;
use cairn_tests::rig::{Rig, reason, submission};
use serde_json::{Value, json};

use super::{ALL, assert_has, last_request};

/// A run in which the harness gives `answer`.
fn answering(harness: &str, schema: &Value, answer: &Value) -> Submission {
    let prompt = match harness {
        "claude" if answer.is_object() => format!("TOOL: StructuredOutput {answer}"),
        "claude" => format!("TOOL: StructuredOutput {}", json!({ "answer": answer })),
        "codex" => format!("SAY: {answer}"),
        _ => format!("echo noise >&2; echo '{answer}'"),
    };
    Submission { output_schema: schema.to_string(), ..submission(harness, harness, &prompt) }
}

#[tokio::test]
async fn answers_are_held_to_their_schema() {
    let rig = Rig::start().await;
    let object = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object", "properties": { "herons": { "type": "integer" } }, "required": ["herons"],
    });
    let list =
        json!({ "type": "array", "items": { "$ref": "#/$defs/egret" }, "$defs": { "egret": { "type": "string" } } });
    let unusual = json!({ "type": "array", "prefixItems": [{ "const": "ibis" }], "x-note": "not a keyword" });
    for harness in ALL {
        for (schema, answer, sign) in [
            (&object, json!({ "herons": 3 }), "herons"),
            (&list, json!(["a"]), "egret"),
            (&unusual, json!(["ibis"]), "ibis"),
        ] {
            let run = rig.take(answering(harness, schema, &answer)).await.completed().run;
            assert_eq!(serde_json::from_str::<Value>(&run.structured_output).unwrap(), answer);
            if let Some(field) = [("claude", "tools"), ("codex", "input")].iter().find(|(name, _)| *name == harness) {
                assert_has(&last_request(&rig)[field.1].to_string(), sign);
            }
        }
        let plain = rig.turn(harness, harness, "echo plain").await.completed();
        assert_eq!((&*plain.run.structured_output, plain.run.answer.contains("plain")), ("", true));

        let wrong = rig.take(answering(harness, &object, &json!({ "herons": "three" }))).await;
        wrong.failed("output_invalid");
        assert_eq!(wrong.run.session_head, plain.checkpoint().name);
    }
    assert_eq!(reason(rig.submit(answering("shell", &json!({ "type": 7 }), &json!(1))).await), "schema_invalid");
    rig.finish().await;
}

#[tokio::test]
async fn metadata_stays_with_its_run_and_away_from_the_model() {
    let rig = Rig::start().await;
    let metadata = [("ticket".to_owned(), "OPS-4711 é".to_owned())].into();
    let labelled = Submission { metadata, ..submission("claude", "s", "hello") };
    let run = rig.take(labelled.clone()).await.completed().run;
    assert_eq!((&run.metadata, &rig.run(&run).await.metadata), (&labelled.metadata, &labelled.metadata));
    super::assert_lacks(&last_request(&rig).to_string(), "OPS-4711");
    rig.finish().await;
}
