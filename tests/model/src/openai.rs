//! The Responses API, as far as Codex uses it.

use serde_json::{Value, json};

use crate::script::{Action, Call, Conversation, Ending, Event, Reply, checklist, fresh_id, items, pieces, question};
use crate::{INPUT_TOKENS, OUTPUT_TOKENS};

/// How long Codex waits for a command before it leaves it running and reports back.
const COMMAND_WAIT_MS: u32 = 30_000;

/// Stands for a proposed plan, which is text and no call.
const PLAN: &str = "<plan>";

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
        } else if item["role"] == "assistant" {
            conversation.add_assistant_message(&item["content"]);
        } else if item["type"] == "agent_message" {
            // A sub-agent's task, which the real API would decrypt.
            items(&item["content"])
                .filter_map(|part| part["encrypted_content"].as_str())
                .for_each(|task| conversation.add_prompt(task, 0));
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
    let mut odd_ending = None;
    match action {
        Action::Calls(calls) => calls.into_iter().for_each(|Call { name, input }| match input.as_str() {
            Some(plan) if name == PLAN => output.say(&format!("<proposed_plan>\n{plan}\n</proposed_plan>")),
            _ => output.finish(call(&name, input)),
        }),
        Action::Answer { reasoning, text, ending } => {
            // The real API shows its reasoning only to those who ask for a summary.
            reasoning
                .filter(|_| request["reasoning"]["summary"].is_string())
                .inspect(|reasoning| output.reason(reasoning));
            if !text.is_empty() {
                output.say(&text);
            }
            odd_ending = ending;
        }
    }
    let Output { items, mut events } = output;
    let whole = json!({
        "object": "response", "id": id, "status": "completed", "output": items, "model": request["model"], "created_at": 0,
        "usage": {
            "input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    });
    let incomplete = |reason| json!({ "type": "response.incomplete", "response": { "id": id, "incomplete_details": { "reason": reason } } });
    if let Some(Ending::Overloaded | Ending::Cut | Ending::Filter) = odd_ending {
        // The message is never finished.
        events.pop();
    }
    let last = match odd_ending {
        None | Some(Ending::Empty) => Some(json!({ "type": "response.completed", "response": whole })),
        Some(Ending::MaxTokens) => Some(incomplete("max_output_tokens")),
        Some(Ending::Filter) => Some(incomplete("content_filter")),
        Some(Ending::Unknown) => Some(incomplete("novel_reason")),
        Some(Ending::Overloaded) => {
            let error = json!({ "code": "server_is_overloaded", "message": "Overloaded" });
            Some(json!({ "type": "response.failed", "response": { "id": id, "error": error } }))
        }
        Some(Ending::Cut) => None,
    };
    events.extend(last.map(Event::Other));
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

pub fn translate(request: &Value, directive: &str, argument: &str) -> Vec<Call> {
    // Codex offers older models functions. Newer ones must reach most of them from JavaScript.
    let is_direct = items(&request["tools"]).any(|tool| tool["name"] == "exec_command");
    let scripted = |name, input: Value, result| match is_direct {
        true => (name, input),
        false => ("exec", format!("const result = await tools.{name}({input}); text({result});").into()),
    };
    let (name, input) = match directive {
        "WRITE" => {
            let (path, text) = argument.split_once(' ').unwrap_or((argument, ""));
            scripted(
                "apply_patch",
                format!("*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch").into(),
                "result",
            )
        }
        "ASK" => {
            let mut question = question(argument);
            question["id"] = "q".into();
            ("request_user_input", json!({ "questions": [question] }))
        }
        "PLAN" => (PLAN, argument.into()),
        "TODO" => {
            let plan = checklist(argument).map(|(step, status)| json!({ "step": step, "status": status }));
            scripted("update_plan", json!({ "plan": plan.collect::<Value>() }), "result")
        }
        "SPAWN" => {
            let message = argument.replace("\\n", "\n");
            ("collaboration.spawn_agent", json!({ "task_name": "helper", "message": message, "fork_turns": "none" }))
        }
        _ => scripted("exec_command", json!({ "cmd": argument, "yield_time_ms": COMMAND_WAIT_MS }), "result.output"),
    };
    vec![Call { name: name.to_owned(), input }]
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
