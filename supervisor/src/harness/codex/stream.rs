//! Turns the notifications of one Codex thread into events.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use cairn_shared::request::Approval;
use cairn_shared::{Failure, Reason};
use serde_json::{Value, json};

use crate::events::Events;
use crate::harness::cli::{context_exceeded, flatten, is_transient, list, model_failure, text};
use crate::harness::patch;

pub struct Stream {
    pub events: Events,
    /// The ids of unfinished messages for which text has been reported.
    open: BTreeSet<String>,
    /// The tool calls that have no result yet, as a request for their approval would show them.
    pub open_calls: HashMap<String, Approval>,
    pub last_text: String,
    /// Whether `last_text` is the last thing in the thread, apart from reasoning.
    pub ends_with_text: bool,
    /// How many messages and tool calls the model has produced.
    pub replies: u64,
    /// Whether a steer is the last thing in the thread.
    pub has_unread_steer: bool,
    /// The plan that the model has proposed, in plan mode.
    pub plan: Option<String>,
    was_filtered: bool,
}

/// Why a turn of Codex's failed.
pub enum Fault {
    Transient(String),
    ReplyCut,
    ContextFull,
    /// The model's API refused the request.
    Refused(Failure),
    Other(Failure),
}

impl Stream {
    pub fn new(events: Events) -> Self {
        Self {
            events,
            open: BTreeSet::new(),
            open_calls: HashMap::new(),
            last_text: String::new(),
            ends_with_text: false,
            replies: 0,
            has_unread_steer: false,
            plan: None,
            was_filtered: false,
        }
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
            "item/started" => self.start(&parameters["item"]).await,
            "item/completed" => self.complete(parameters["item"].take()).await,
            "turn/plan/updated" => {
                let steps = list(&parameters["plan"]).iter().map(|step| (text(&step["step"]), text(&step["status"])));
                self.events.checklist(steps.collect()).await;
            }
            "model/rerouted" => {
                let (from, to) = (text(&parameters["fromModel"]), text(&parameters["toModel"]));
                self.events.status(&format!("the model's server answered with {to} instead of {from}")).await;
            }
            "error" if parameters["willRetry"] == true => self.retry(&parameters["error"]).await?,
            _ => {}
        }
        Ok(())
    }

    /// Withdraws the text of the messages that were still streaming.
    pub async fn discard_unfinished(&mut self) {
        for id in std::mem::take(&mut self.open) {
            self.events.discarded(&id).await;
        }
    }

    async fn start(&mut self, item: &Value) {
        self.has_unread_steer = item["clientId"] == "steer";
        if item["type"] == "userMessage" {
            self.ends_with_text = false;
        }
        let Some((tool, input)) = tool_call(item) else { return };
        (self.replies, self.ends_with_text) = (self.replies + 1, false);
        let (call_id, input, patch) = (text(&item["id"]).to_owned(), input.to_string(), patch_of(item));
        self.events.tool_call(&call_id, &tool, &input, &patch).await;
        self.open_calls.insert(call_id.clone(), Approval { call_id, tool, input, patch, ..Approval::default() });
    }

    async fn complete(&mut self, item: Value) {
        let id = text(&item["id"]);
        let was_streamed = self.open.remove(id);
        match text(&item["type"]) {
            "agentMessage" => {
                (self.replies, self.ends_with_text) = (self.replies + 1, true);
                text(&item["text"]).clone_into(&mut self.last_text);
                if !was_streamed {
                    self.events.text(id, &self.last_text).await;
                }
            }
            "reasoning" if !was_streamed => {
                let parts: Vec<_> = list(&item["summary"]).iter().chain(list(&item["content"])).map(text).collect();
                self.events.reasoning(id, &parts.join("\n\n")).await;
            }
            "plan" => self.plan = Some(text(&item["text"]).to_owned()),
            "contextCompaction" => self.events.status("the conversation was compacted").await,
            _ if tool_call(&item).is_some() => {
                self.open_calls.remove(id);
                let is_error = matches!(text(&item["status"]), "failed" | "declined")
                    || item["exitCode"].as_i64().is_some_and(|code| code != 0);
                self.events.tool_result(id, &tool_output(&item), is_error).await;
            }
            _ => {}
        }
    }

    /// Handles Codex's notice that it will retry a model request. A permanent error such as 404 fails the turn at once,
    /// because Codex would keep retrying it for minutes. So does a second reply that a content filter stopped.
    async fn retry(&mut self, error: &Value) -> Result<(), Failure> {
        let is_filtered = cause_of(error).ends_with("content_filter");
        if !is_transient(http_status(error)) {
            return Err(model_failure(http_status(error), cause_of(error)));
        }
        if is_filtered && std::mem::replace(&mut self.was_filtered, true) {
            return Err(
                Reason::ModelError.because("a content filter stopped the model's reply twice; reword the prompt")
            );
        }
        self.discard_unfinished().await;
        let what = if is_filtered { "was stopped by a content filter" } else { "broke off" };
        self.events.status(&format!("the model's response {what}; asking again")).await;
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
        "commandExecution" if item["status"] != "declined" => text(&item["aggregatedOutput"]).into(),
        "mcpToolCall" if item["error"].is_null() => flatten(&item["result"]["content"]),
        "mcpToolCall" => text(&item["error"]["message"]).into(),
        _ => text(&item["status"]).into(),
    }
}

/// The change that an item makes, or nothing if it is no patch.
fn patch_of(item: &Value) -> String {
    let of_file = |change: &Value| {
        // For a file that is added or deleted, `diff` is its content.
        let (path, diff) = (text(&change["path"]), text(&change["diff"]));
        match text(&change["kind"]["type"]) {
            "add" => patch::of_replacement(path, "", diff),
            "delete" => patch::of_replacement(path, diff, ""),
            _ => patch::with_heading(path, change["kind"]["move_path"].as_str().unwrap_or(path), diff),
        }
    };
    list(&item["changes"]).iter().map(of_file).collect()
}

pub fn fault_of(error: &Value) -> Fault {
    let (info, status, cause) = (&error["codexErrorInfo"], http_status(error), cause_of(error));
    let is_cut_off = cause.starts_with("stream disconnected") || info.is_object() && is_transient(status);
    match text(info) {
        "contextWindowExceeded" => Fault::ContextFull,
        "serverOverloaded" | "internalServerError" | "rateLimitExceeded" => Fault::Transient(cause.to_owned()),
        "usageLimitExceeded" => Fault::Other(
            Reason::ModelUnavailable.because(format!("the model's account is out of credit: {cause:.300}")),
        ),
        _ if cause.ends_with("max_output_tokens") => Fault::ReplyCut,
        _ if is_cut_off => Fault::Transient(cause.to_owned()),
        _ => Fault::Refused(model_failure(status, cause)),
    }
}

impl Fault {
    pub fn into_failure(self) -> Failure {
        match self {
            Self::Transient(cause) => Reason::ModelUnavailable.because(format!(
                "the model's replies kept failing ({cause:.300}) for all of models.openai.retry_for; try again later"
            )),
            Self::ReplyCut => Reason::ModelError
                .because("the model's reply kept reaching its limit on length; ask for the work in smaller pieces"),
            Self::ContextFull => context_exceeded(),
            Self::Refused(failure) | Self::Other(failure) => failure,
        }
    }
}

fn cause_of(error: &Value) -> &str {
    error["additionalDetails"].as_str().unwrap_or(text(&error["message"]))
}

fn http_status(error: &Value) -> Option<i64> {
    error["codexErrorInfo"].as_object()?.values().find_map(|details| details["httpStatusCode"].as_i64())
}
