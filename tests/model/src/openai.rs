//! The Responses API, as far as Codex uses it.

use serde_json::{Value, json};

use crate::script::{Action, Conversation, Event, Reply, fresh_id, items, pieces};
use crate::{INPUT_TOKENS, OUTPUT_TOKENS};

/// How long Codex waits for a command before it leaves it running and reports back.
const COMMAND_WAIT_MS: u32 = 30_000;

/// The response's items, and the events that stream them.
#[derive(Default)]
struct Output {
    items: Vec<Value>,
    events: Vec<Event>,
}

pub fn conversation(request: &Value) -> Conversation {
    let mut conversation = Conversation::default();
    for item in items(&request["input"]) {
        if item["role"] == "user" {
            conversation.add_user_message(&item["content"]);
        } else if item["type"] == "function_call_output" || item["type"] == "custom_tool_call_output" {
            conversation.add_tool_output(&item["output"]);
        }
    }
    conversation
}

pub fn reply(request: &Value, action: Action) -> Reply {
    let id = fresh_id("resp");
    let mut output = Output::default();
    output.events.push(Event::Other(json!({ "type": "response.created", "response": { "id": id } })));
    match action {
        Action::Shell(command) => output.finish(shell_call(request, &command)),
        Action::Tool { name, input } => output.finish(call(&name, input)),
        Action::Answer { reasoning, text } => {
            reasoning.inspect(|reasoning| output.reason(reasoning));
            output.say(&text);
        }
    }
    let Output { items, mut events } = output;
    let whole = json!({
        "object": "response", "id": id, "status": "completed", "output": items,
        "usage": {
            "input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    });
    events.push(Event::Other(json!({ "type": "response.completed", "response": whole })));
    Reply { whole, events }
}

impl Output {
    fn reason(&mut self, text: &str) {
        let mut item = json!({ "type": "reasoning", "id": fresh_id("rs"), "summary": [] });
        self.announce("response.output_item.added", &item);
        for piece in pieces(text) {
            self.events.push(Event::Other(json!({
                "type": "response.reasoning_summary_text.delta", "delta": piece,
                "item_id": item["id"], "output_index": self.items.len(), "summary_index": 0,
            })));
        }
        item["summary"] = json!([{ "type": "summary_text", "text": text }]);
        self.finish(item);
    }

    fn say(&mut self, text: &str) {
        let mut item = json!({ "type": "message", "id": fresh_id("msg"), "role": "assistant", "content": [] });
        self.announce("response.output_item.added", &item);
        for piece in pieces(text) {
            self.events.push(Event::Piece(json!({
                "type": "response.output_text.delta", "delta": piece,
                "item_id": item["id"], "output_index": self.items.len(), "content_index": 0,
            })));
        }
        item["content"] = json!([{ "type": "output_text", "text": text, "annotations": [] }]);
        self.finish(item);
    }

    fn finish(&mut self, item: Value) {
        self.announce("response.output_item.done", &item);
        self.items.push(item);
    }

    fn announce(&mut self, kind: &str, item: &Value) {
        self.events.push(Event::Other(json!({ "type": kind, "output_index": self.items.len(), "item": item })));
    }
}

/// Codex offers older models a function. Newer ones must reach it from JavaScript.
fn shell_call(request: &Value, command: &str) -> Value {
    let input = json!({ "cmd": command, "yield_time_ms": COMMAND_WAIT_MS });
    if items(&request["tools"]).any(|tool| tool["name"] == "exec_command") {
        call("exec_command", input)
    } else {
        call("exec", format!("const result = await tools.exec_command({input}); text(result.output);").into())
    }
}

fn call(tool: &str, input: Value) -> Value {
    let mut item = match input {
        Value::String(text) => json!({ "type": "custom_tool_call", "id": fresh_id("ctc"), "input": text }),
        input => json!({ "type": "function_call", "id": fresh_id("fc"), "arguments": input.to_string() }),
    };
    item["call_id"] = fresh_id("call").into();
    item["name"] = tool.into();
    if let Some((namespace, name)) = tool.rsplit_once('.') {
        item["namespace"] = namespace.into();
        item["name"] = name.into();
    }
    item
}
