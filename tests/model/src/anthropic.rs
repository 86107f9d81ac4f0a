//! The Messages API, as far as Claude Code uses it.

use serde_json::{Value, json};

use crate::script::{Action, Conversation, Event, Reply, fresh_id, items, pieces};
use crate::{INPUT_TOKENS, OUTPUT_TOKENS};

const SIGNATURE: &str = "c2NyaXB0ZWQ=";

/// A content block: finished, as it opens, and the deltas between the two.
struct Block {
    finished: Value,
    opened: Value,
    deltas: Vec<Value>,
}

pub fn conversation(request: &Value) -> Conversation {
    let mut conversation = Conversation::default();
    for message in items(&request["messages"]).filter(|message| message["role"] == "user") {
        conversation.add_user_message(&message["content"]);
    }
    conversation
}

pub fn reply(request: &Value, action: Action) -> Reply {
    let (stop_reason, blocks) = match action {
        Action::Shell(command) => ("tool_use", vec![tool_use("Bash", &json!({ "command": command }))]),
        Action::Tool { name, input } => ("tool_use", vec![tool_use(&name, &input)]),
        Action::Answer { reasoning, text: answer } => {
            ("end_turn", reasoning.as_deref().map(thinking).into_iter().chain([text(&answer)]).collect())
        }
    };
    let mut message = json!({
        "type": "message", "id": fresh_id("msg"), "role": "assistant", "model": request["model"], "content": [],
        "stop_reason": null, "stop_sequence": null,
        "usage": { "input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS },
    });
    let mut events = vec![Event::Other(json!({ "type": "message_start", "message": message }))];
    for (index, block) in blocks.iter().enumerate() {
        let start = json!({ "type": "content_block_start", "index": index, "content_block": block.opened });
        events.push(Event::Other(start));
        for delta in &block.deltas {
            let event = json!({ "type": "content_block_delta", "index": index, "delta": delta });
            events.push(if delta["type"] == "text_delta" { Event::Piece(event) } else { Event::Other(event) });
        }
        events.push(Event::Other(json!({ "type": "content_block_stop", "index": index })));
    }
    events.push(Event::Other(json!({
        "type": "message_delta",
        "delta": { "stop_reason": stop_reason, "stop_sequence": null },
        "usage": { "output_tokens": OUTPUT_TOKENS },
    })));
    events.push(Event::Other(json!({ "type": "message_stop" })));
    message["content"] = blocks.into_iter().map(|block| block.finished).collect();
    message["stop_reason"] = stop_reason.into();
    Reply { whole: message, events }
}

fn text(text: &str) -> Block {
    Block {
        finished: json!({ "type": "text", "text": text }),
        opened: json!({ "type": "text", "text": "" }),
        deltas: pieces(text).iter().map(|piece| json!({ "type": "text_delta", "text": piece })).collect(),
    }
}

fn thinking(text: &str) -> Block {
    let deltas = pieces(text).into_iter().map(|piece| json!({ "type": "thinking_delta", "thinking": piece }));
    Block {
        finished: json!({ "type": "thinking", "thinking": text, "signature": SIGNATURE }),
        opened: json!({ "type": "thinking", "thinking": "", "signature": "" }),
        deltas: deltas.chain([json!({ "type": "signature_delta", "signature": SIGNATURE })]).collect(),
    }
}

fn tool_use(name: &str, input: &Value) -> Block {
    let id = fresh_id("toolu");
    Block {
        finished: json!({ "type": "tool_use", "id": id, "name": name, "input": input }),
        opened: json!({ "type": "tool_use", "id": id, "name": name, "input": {} }),
        deltas: vec![json!({ "type": "input_json_delta", "partial_json": input.to_string() })],
    }
}
