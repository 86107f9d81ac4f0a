//! Turns the notifications of one Codex turn into events.

use std::borrow::Cow;
use std::collections::BTreeSet;

use cairn_shared::Failure;
use serde_json::{Value, json};

use crate::events::Events;
use crate::harness::cli::{flatten, is_transient, list, model_failure, text};

pub struct Stream<'a> {
    events: &'a Events,
    /// The ids of unfinished messages for which text has been reported.
    open: BTreeSet<String>,
    pub last_text: String,
}

impl<'a> Stream<'a> {
    pub fn new(events: &'a Events) -> Self {
        Self { events, open: BTreeSet::new(), last_text: String::new() }
    }

    pub async fn follow(&mut self, method: &str, mut parameters: Value) -> Result<(), Failure> {
        let (id, delta) = (text(&parameters["itemId"]), text(&parameters["delta"]));
        match method {
            "item/agentMessage/delta" => {
                self.open.insert(id.to_owned());
                self.events.text(id, delta).await;
            }
            "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta" => {
                self.open.insert(id.to_owned());
                self.events.reasoning(id, delta).await;
            }
            "item/reasoning/summaryPartAdded" if self.open.contains(id) => self.events.reasoning(id, "\n\n").await,
            "item/started" => {
                let item = &parameters["item"];
                if let Some((tool, input)) = tool_call(item) {
                    self.events.tool_call(text(&item["id"]), &tool, &input.to_string()).await;
                }
            }
            "item/completed" => self.complete(parameters["item"].take()).await,
            "error" if parameters["willRetry"] == true => self.retry(&parameters["error"]).await?,
            _ => {}
        }
        Ok(())
    }

    async fn complete(&mut self, item: Value) {
        let id = text(&item["id"]);
        let was_streamed = self.open.remove(id);
        match text(&item["type"]) {
            "agentMessage" => {
                text(&item["text"]).clone_into(&mut self.last_text);
                if !was_streamed {
                    self.events.text(id, &self.last_text).await;
                }
            }
            "reasoning" if !was_streamed => {
                let parts: Vec<_> = list(&item["summary"]).iter().chain(list(&item["content"])).map(text).collect();
                self.events.reasoning(id, &parts.join("\n\n")).await;
            }
            "contextCompaction" => self.events.status("the conversation was compacted").await,
            _ if tool_call(&item).is_some() => {
                let is_error = matches!(text(&item["status"]), "failed" | "declined")
                    || item["exitCode"].as_i64().is_some_and(|code| code != 0);
                self.events.tool_result(id, &tool_output(&item), is_error).await;
            }
            _ => {}
        }
    }

    /// Handles Codex's notice that it will retry a model request. A permanent error such as 404 fails the turn at once,
    /// because Codex would keep retrying it for minutes.
    async fn retry(&mut self, error: &Value) -> Result<(), Failure> {
        if !is_transient(http_status(error)) {
            return Err(failure(error));
        }
        for id in std::mem::take(&mut self.open) {
            self.events.discarded(&id).await;
        }
        self.events.status("the model's response broke off; asking again").await;
        Ok(())
    }
}

/// The tool and its input, if the item is a call.
fn tool_call(item: &Value) -> Option<(String, Value)> {
    let (tool, input) = match text(&item["type"]) {
        "commandExecution" => ("exec_command", json!({ "command": item["command"], "cwd": item["cwd"] })),
        "fileChange" => ("apply_patch", json!({ "changes": item["changes"] })),
        "imageView" => ("view_image", json!({ "path": item["path"] })),
        "collabAgentToolCall" => (text(&item["tool"]), json!({ "prompt": item["prompt"] })),
        "mcpToolCall" => {
            (&*format!("mcp__{}__{}", text(&item["server"]), text(&item["tool"])), item["arguments"].clone())
        }
        _ => return None,
    };
    Some((tool.to_owned(), input))
}

fn tool_output(item: &Value) -> Cow<'_, str> {
    match text(&item["type"]) {
        "commandExecution" => text(&item["aggregatedOutput"]).into(),
        "mcpToolCall" if item["error"].is_null() => flatten(&item["result"]["content"]),
        "mcpToolCall" => text(&item["error"]["message"]).into(),
        _ => text(&item["status"]).into(),
    }
}

pub fn failure(error: &Value) -> Failure {
    model_failure(http_status(error), error["additionalDetails"].as_str().unwrap_or(text(&error["message"])))
}

fn http_status(error: &Value) -> Option<i64> {
    error["codexErrorInfo"].as_object()?.values().find_map(|details| details["httpStatusCode"].as_i64())
}
