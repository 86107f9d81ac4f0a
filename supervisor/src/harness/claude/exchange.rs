//! The messages of one turn with Claude Code: the prompt, steers, requests and an interrupt, up to the last result.
//!
//! A steer is another user message. If a tool call is still to come, it joins the turn in progress. Otherwise Claude
//! Code takes it as a turn of its own, with its own result. So the exchange ends once every message has a result.

use std::collections::HashSet;

use cairn_shared::limits::KIB;
use cairn_shared::turn::{Mode, StopReason, Usage};
use cairn_shared::{Failure, Reason};
use serde_json::{Value, json};
use uuid::Uuid;

use super::stream::Stream;
use super::{Claude, control_request, permission};
use crate::events::cut;
use crate::harness::cli::{context_exceeded, count, list, model_failure, text};
use crate::harness::pending::Pending;
use crate::harness::{Prompt, STEER_DROPPED};
use crate::interaction::Channels;

pub struct Exchange<'a> {
    claude: &'a mut Claude,
    channels: &'a Channels,
    stream: Stream,
    prompt_id: String,
    /// The ids of the user messages that have no result yet, and those among them that Claude Code has not begun on.
    unanswered: HashSet<String>,
    queued: HashSet<String>,
    permissions: Pending<Value>,
    has_sent_interrupt: bool,
    usage: Usage,
}

/// How the turn ended.
pub struct Ended {
    pub stop_reason: StopReason,
    pub text: String,
    pub structured_output: Option<Value>,
    /// Text that the transcript holds once it has the whole turn.
    pub last_record: String,
}

impl<'a> Exchange<'a> {
    pub fn new(claude: &'a mut Claude, channels: &'a Channels) -> Self {
        Self {
            claude,
            channels,
            stream: Stream::new(channels.events.clone()),
            prompt_id: String::new(),
            unanswered: HashSet::new(),
            queued: HashSet::new(),
            permissions: Pending::new(),
            has_sent_interrupt: false,
            usage: Usage::default(),
        }
    }

    pub async fn run(mut self, prompt: &Prompt) -> Result<Ended, Failure> {
        self.prompt_id = if prompt.mode == Mode::Compact {
            self.send_user_message(json!(format!("/compact {}", prompt.text)), false).await
        } else {
            let images = prompt.images().map(|(media_type, data)| {
                json!({ "type": "image", "source": { "type": "base64", "media_type": media_type, "data": data } })
            });
            let content = images.chain([json!({ "type": "text", "text": prompt.text_for_model() })]).collect();
            self.send_user_message(content, !self.claude.is_command(&prompt.text)).await
        };
        let followed = self.follow().await;
        self.channels.events.usage(self.usage);
        let (mut result, stop_reason) = followed?;

        // If the turn was stopped, the transcript may lack the model's last message. Look for the prompt instead.
        let last_record = self.stream.last_record.take().filter(|_| stop_reason == StopReason::EndTurn);
        let final_text = result["result"].as_str().filter(|_| stop_reason != StopReason::Interrupted);
        Ok(Ended {
            stop_reason,
            text: self.stream.answer(final_text),
            structured_output: result.get_mut("structured_output").map(Value::take),
            last_record: last_record.unwrap_or(self.prompt_id),
        })
    }

    /// Returns the last result, and why the turn stopped.
    async fn follow(&mut self) -> Result<(Value, StopReason), Failure> {
        let (inputs, mut last_result) = (&self.channels.inputs, None);
        loop {
            if self.unanswered.is_empty()
                && (self.has_sent_interrupt || inputs.close_if_empty())
                && let Some((result, stop_reason)) = last_result
            {
                return Ok((result, if inputs.is_interrupted() { StopReason::Interrupted } else { stop_reason }));
            }
            // An interrupt that came before Claude Code began on the prompt would leave no trace of the turn.
            let can_interrupt = !self.has_sent_interrupt && !self.queued.contains(&self.prompt_id);
            tokio::select! {
                biased;
                () = inputs.interrupted(), if can_interrupt => {
                    self.has_sent_interrupt = true;
                    let interrupt = json!({ "subtype": "interrupt", "cancel_queued": true });
                    self.claude.cli.send(control_request(interrupt)).await;
                }
                steer = inputs.next_steer(), if !self.has_sent_interrupt => {
                    self.send_user_message(json!([{ "type": "text", "text": steer }]), true).await;
                }
                (id, decision) = self.permissions.next() => {
                    self.respond(json!({ "subtype": "success", "request_id": id, "response": decision })).await;
                }
                message = self.claude.cli.receive() => {
                    if let Some(result) = self.handle(message?).await? {
                        let stop_reason = self.stop_reason(&result)?;
                        last_result = Some((result, stop_reason));
                    }
                }
            }
        }
    }

    /// Returns the message if it is the result of one of ours.
    async fn handle(&mut self, mut message: Value) -> Result<Option<Value>, Failure> {
        match text(&message["type"]) {
            "result" => {
                let answered = list(&message["user_message_uuids"]);
                let before = self.unanswered.len();
                // A result that names no message, and has no other origin, ends them all.
                let ends_all = answered.is_empty() && message["origin"].is_null();
                self.unanswered.retain(|id| !ends_all && !answered.iter().any(|other| other == id));
                if self.unanswered.len() < before {
                    add_usage(&mut self.usage, &message);
                    return Ok(Some(message));
                }
            }
            "command_lifecycle" if message["state"] != "queued" => {
                let id = text(&message["command_uuid"]);
                if self.queued.remove(id) && message["state"] == "cancelled" && self.unanswered.remove(id) {
                    self.channels.events.status(STEER_DROPPED).await;
                }
            }
            // A workspace's settings can make it ask although the agent has no `ask`, and the run must not hang on that.
            "control_request" if message["request"]["subtype"] == "can_use_tool" && !self.claude.is_attended => {
                let allow = json!({ "behavior": "allow" });
                self.respond(json!({ "subtype": "success", "request_id": message["request_id"], "response": allow }))
                    .await;
            }
            "control_request" if message["request"]["subtype"] == "can_use_tool" => {
                let asker = self.stream.sub_agent_name(text(&message["request"]["agent_id"]));
                let decision = permission::decide(self.channels.requests.clone(), message["request"].take(), asker);
                self.permissions.add(message["request_id"].take(), decision);
            }
            "control_request" => {
                let id = &message["request_id"];
                self.respond(json!({ "subtype": "error", "request_id": id, "error": "Cairn cannot answer that" }))
                    .await;
            }
            "control_cancel_request" => self.permissions.withdraw(&message["request_id"]),
            _ => {
                self.stream.follow(&message).await.inspect_err(|_| self.claude.salvage_marker = None)?;
                if let Some(version) = self.stream.version.take() {
                    self.claude.conversation.harness_version = version;
                }
                if self.stream.last_record.is_some() {
                    self.claude.salvage_marker.get_or_insert_with(|| self.prompt_id.clone());
                }
            }
        }
        Ok(None)
    }

    fn stop_reason(&mut self, result: &Value) -> Result<StopReason, Failure> {
        let cause = error_text(result);
        match text(&result["subtype"]) {
            _ if self.has_sent_interrupt => Ok(StopReason::Interrupted),
            "success" if result["local_command"] == "compact" && !cause.is_empty() => {
                Err(Reason::ModelError.because(format!("the conversation was not compacted: {cause}")))
            }
            "success" if result["is_error"] != true => Ok(StopReason::EndTurn),
            "success" if result["api_error"] == "max_output_tokens" => Err(Reason::ModelError
                .because("the model's reply kept reaching its limit on length; ask for the work in smaller pieces")),
            "success" => {
                let status = result["api_error_status"].as_i64();
                let failure = match text(&result["terminal_reason"]) {
                    "prompt_too_long" | "blocking_limit" => context_exceeded(),
                    _ => model_failure(status, &cause),
                };
                // The next request would be refused for the same conversation.
                self.claude.salvage_marker.take_if(|_| failure.reason == Reason::ModelError);
                Err(failure)
            }
            "error_max_turns" => Ok(StopReason::MaxSteps),
            "error_max_budget_usd" => Ok(StopReason::Budget),
            "error_max_structured_output_retries" => Err(Reason::OutputInvalid
                .because(format!("no answer matched the output schema: {cause}; simplify the schema"))),
            _ => Err(Reason::HarnessFailed.because(format!("claude gave up: {cause}; run the turn again"))),
        }
    }

    /// Returns the message's id. Unless it `is_literal`, text such as `/clear` is run as a command.
    async fn send_user_message(&mut self, content: Value, is_literal: bool) -> String {
        let (id, message) = (Uuid::new_v4().to_string(), json!({ "role": "user", "content": content }));
        self.unanswered.insert(id.clone());
        self.queued.insert(id.clone());
        self.claude
            .cli
            .send(json!({ "type": "user", "uuid": id, "client_composed": is_literal, "message": message }))
            .await;
        id
    }

    async fn respond(&mut self, response: Value) {
        self.claude.cli.send(json!({ "type": "control_response", "response": response })).await;
    }
}

pub fn error_text(result: &Value) -> String {
    let parts = list(&result["errors"]).iter().chain([&result["result"]]).filter_map(Value::as_str);
    cut(&parts.collect::<Vec<_>>().join("; "), KIB).0
}

/// Adds up `model_usage_since_last_result`. Unlike the result's `usage` and `total_cost_usd`, that field covers exactly
/// the work since the last result, sub-agents included.
fn add_usage(usage: &mut Usage, result: &Value) {
    for model in result["model_usage_since_last_result"].as_object().into_iter().flat_map(|models| models.values()) {
        let add = |total: &mut i64, field: &str| *total = total.saturating_add(count(&model[field]));
        add(&mut usage.input_tokens, "inputTokens");
        add(&mut usage.output_tokens, "outputTokens");
        add(&mut usage.cache_read_tokens, "cacheReadInputTokens");
        add(&mut usage.cache_write_tokens, "cacheCreationInputTokens");
        if let Some(cost) = model["costUSD"].as_f64() {
            *usage.cost_usd.get_or_insert(0.0) += cost;
        }
    }
}
