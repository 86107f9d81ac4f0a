//! The Messages API, as far as Claude Code uses it.

use serde_json::{Value, json};

use crate::script::{Action, Call, Conversation, Ending, Event, Reply, checklist, fresh_id, items, pieces, question};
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
    for message in items(&request["messages"]) {
        match message["role"].as_str() {
            Some("user") => conversation.add_user_message(&message["content"]),
            Some("system") => conversation.add_system_message(&message["content"]),
            _ => conversation.add_assistant_message(&message["content"]),
        }
    }
    conversation
}

pub fn translate(request: &Value, directive: &str, argument: &str) -> Vec<Call> {
    let call = |name: &str, input| Call { name: name.to_owned(), input };
    let write = |path: &str, text: &str| call("Write", json!({ "file_path": path, "content": format!("{text}\n") }));
    vec![match directive {
        "WRITE" => {
            let (path, text) = argument.split_once(' ').unwrap_or((argument, ""));
            write(&format!("/workspace/{path}"), text)
        }
        "ASK" => call("AskUserQuestion", json!({ "questions": [question(argument)] })),
        // The plan goes in a file, which Claude Code has named to the model.
        "PLAN" => {
            let messages = request["messages"].to_string();
            let is_plan_file = |word: &&str| word.contains("/plans/") && word.ends_with(".md");
            let path = messages.split([' ', '\\', '"']).find(is_plan_file).unwrap_or("/tmp/plan.md");
            return vec![write(path, argument), call("ExitPlanMode", json!({}))];
        }
        "TODO" => {
            let todos = checklist(argument)
                .map(|(item, status)| json!({ "content": item, "activeForm": item, "status": status }));
            call("TodoWrite", json!({ "todos": todos.collect::<Value>() }))
        }
        "SPAWN" => {
            let prompt = argument.replace("\\n", "\n");
            call("Agent", json!({ "description": "helper", "prompt": prompt, "subagent_type": "general-purpose" }))
        }
        _ => call("Bash", json!({ "command": argument })),
    }]
}

pub fn reply(request: &Value, action: Action) -> Reply {
    let (stop_reason, blocks, ending): (_, Vec<_>, _) = match action {
        Action::Calls(calls) => {
            ("tool_use", calls.iter().map(|call| tool_use(&call.name, &call.input)).collect(), None)
        }
        Action::Answer { reasoning, text: answer, ending } => {
            let stop_reason = match ending {
                Some(Ending::MaxTokens) => "max_tokens",
                Some(Ending::Filter) => "refusal",
                Some(Ending::Unknown) => "novel_reason",
                _ => "end_turn",
            };
            let answer = (!answer.is_empty()).then(|| text(&answer));
            (stop_reason, reasoning.as_deref().map(thinking).into_iter().chain(answer).collect(), ending)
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
    if let Some(Ending::Overloaded | Ending::Cut) = ending {
        // Up to the last piece of text.
        events.truncate(events.len() - 3);
        let error = json!({ "type": "error", "error": { "type": "overloaded_error", "message": "Overloaded" } });
        events.extend((ending == Some(Ending::Overloaded)).then_some(Event::Other(error)));
    }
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
