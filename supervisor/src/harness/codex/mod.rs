//! Codex, as an app server that speaks JSON-RPC.

mod launch;
mod stream;

use std::collections::HashMap;
use std::path::Path;

use async_trait::async_trait;
use cairn_shared::format::Conversation;
use cairn_shared::harness::HarnessKind;
use cairn_shared::turn::{StopReason, Usage};
use cairn_shared::{Failure, Reason};
use rustix::process::Pid;
use serde_json::{Value, json};

use self::stream::Stream;
use super::cli::{Cli, cannot_start, count, text};
use super::{Answer, Harness, Launch, Prompt, transcript};
use crate::events::Events;
use crate::layout;

const KIND: HarnessKind = HarnessKind::Codex;
const METHOD_NOT_FOUND: i32 = -32601;
/// Fragments of the errors with which Codex reports that it cannot resume from a transcript.
const UNRESUMABLE: [&str; 3] = ["no rollout found", "is empty", "session metadata"];

pub struct Codex {
    cli: Cli,
    /// The number of requests sent, which is also the id of the latest.
    requests: u64,
    conversation: Conversation,
    effort: Option<String>,
    /// The total tokens that each thread last reported.
    reported: HashMap<String, i64>,
}

impl Codex {
    pub async fn start(launch: Launch<'_>) -> Result<Self, Failure> {
        let written = launch::write_state_folder(launch.settings.instructions.clone()).await;
        written.map_err(|error| cannot_start(KIND, error))?;
        let mut codex = Self {
            cli: Cli::spawn(KIND, launch.reaper, launch::arguments(&launch), &launch::environment(&launch))?,
            requests: 0,
            conversation: Conversation::default(),
            effort: launch::unless_empty(&launch.settings.reasoning_effort),
            reported: HashMap::new(),
        };
        let client = json!({ "name": "cairn", "version": env!("CARGO_PKG_VERSION") });
        let hello = json!({ "clientInfo": client, "capabilities": { "experimentalApi": true } });
        let server = codex.call("initialize", hello).await?.map_err(|error| cannot_start(KIND, error))?;
        codex.cli.send(json!({ "method": "initialized" })).await;

        codex.conversation = codex.open_thread(&launch).await?;
        // The user agent begins `cairn/0.169.0 (`.
        text(&server["userAgent"])
            .split(['/', ' '])
            .nth(1)
            .unwrap_or_default()
            .clone_into(&mut codex.conversation.harness_version);
        Ok(codex)
    }

    async fn open_thread(&mut self, launch: &Launch<'_>) -> Result<Conversation, Failure> {
        let mut parameters = launch::thread_parameters(launch);
        if let Some(conversation) = &launch.conversation {
            parameters["threadId"] = conversation.native_id.as_str().into();
            parameters["excludeTurns"] = true.into();
            return match self.call("thread/resume", parameters).await? {
                Ok(_) => Ok(conversation.clone()),
                Err(error) if UNRESUMABLE.iter().any(|sign| error.contains(sign)) => {
                    Err(transcript::missing(conversation, "holds nothing that codex can resume"))
                }
                Err(error) => Err(cannot_start(KIND, error)),
            };
        }
        let started = self.call("thread/start", parameters).await?.map_err(|error| cannot_start(KIND, error))?;
        let path = Path::new(text(&started["thread"]["path"])).strip_prefix(layout::native_root(KIND));
        Ok(Conversation {
            harness: KIND.name().to_owned(),
            harness_version: String::new(),
            native_id: text(&started["thread"]["id"]).to_owned(),
            transcript: path.map_err(|_| cannot_start(KIND, "its thread has no transcript"))?.display().to_string(),
        })
    }

    async fn request(&mut self, method: &str, parameters: Value) {
        self.requests += 1;
        self.cli.send(json!({ "id": self.requests, "method": method, "params": parameters })).await;
    }

    /// Sends a request, and returns its result or Codex's error message. Notifications that arrive before it are
    /// dropped.
    async fn call(&mut self, method: &str, parameters: Value) -> Result<Result<Value, String>, Failure> {
        self.request(method, parameters).await;
        loop {
            if let Message::Reply(reply) = self.receive().await? {
                return Ok(reply);
            }
        }
    }

    async fn receive(&mut self) -> Result<Message, Failure> {
        loop {
            let Value::Object(mut message) = self.cli.receive().await? else { continue };
            let mut take = |field: &str| message.remove(field).unwrap_or_default();
            match (take("id"), take("method"), take("params")) {
                (Value::Null, Value::String(method), parameters @ Value::Object(_)) => {
                    return Ok(Message::Notification(method, parameters));
                }
                (id, Value::Null, _) if id == self.requests => {
                    let error_text = take("error")["message"].as_str().map(str::to_owned);
                    return Ok(Message::Reply(error_text.map_or_else(|| Ok(take("result")), Err)));
                }
                (id, Value::String(_), _) if !id.is_null() => {
                    let error = json!({ "code": METHOD_NOT_FOUND, "message": "nobody is there to ask" });
                    self.cli.send(json!({ "id": id, "error": error })).await;
                }
                _ => {}
            }
        }
    }

    /// Turns the notifications of the turn that was just requested into events, and returns Codex's final `turn`
    /// object. Sub-agents' threads send notifications too, of which only the token usage is kept.
    async fn await_turn(&mut self, stream: &mut Stream<'_>, usage: &mut Usage) -> Result<Value, Failure> {
        let mut turn_id = None;
        loop {
            let (method, mut parameters) = match self.receive().await? {
                Message::Notification(method, parameters) => (method, parameters),
                Message::Reply(reply) => {
                    let refused = |error| Reason::HarnessFailed.because(format!("codex refused the prompt: {error}"));
                    turn_id = reply.map_err(refused)?["turn"]["id"].as_str().map(str::to_owned);
                    continue;
                }
            };
            let is_own_thread = parameters["threadId"] == self.conversation.native_id.as_str();
            let about = parameters["turnId"].as_str().or(parameters["turn"]["id"].as_str());
            if method == "turn/started" && is_own_thread && turn_id.is_none() {
                turn_id = about.map(str::to_owned);
            }
            let is_own_turn = is_own_thread && about.is_some() && about == turn_id.as_deref();
            match method.as_str() {
                "thread/tokenUsage/updated" => {
                    let is_new_report = self.is_new_report(&parameters);
                    if is_new_report && (is_own_turn || !is_own_thread) {
                        add_request(usage, &parameters["tokenUsage"]["last"]);
                    }
                }
                "turn/completed" if is_own_turn => return Ok(parameters["turn"].take()),
                _ if is_own_turn => stream.follow(&method, parameters).await?,
                _ => {}
            }
        }
    }

    /// Whether a usage report differs from its thread's previous one. Codex repeats the last report when it resumes and
    /// when it retries, and a repeat must not be counted.
    fn is_new_report(&mut self, report: &Value) -> bool {
        let total = count(&report["tokenUsage"]["total"]["totalTokens"]);
        self.reported.insert(text(&report["threadId"]).to_owned(), total) != Some(total)
    }
}

enum Message {
    /// The reply to the latest request.
    Reply(Result<Value, String>),
    Notification(String, Value),
}

#[async_trait]
impl Harness for Codex {
    async fn take_turn(&mut self, prompt: &Prompt, events: &Events) -> Result<Answer, Failure> {
        let image = |(media_type, data)| json!({ "type": "image", "url": format!("data:{media_type};base64,{data}") });
        let words = json!({ "type": "text", "text": prompt.text_for_model() });
        let parameters = json!({
            "threadId": self.conversation.native_id,
            "input": prompt.images().map(image).chain([words]).collect::<Vec<_>>(),
            "sandboxPolicy": { "type": "dangerFullAccess" },
            "effort": self.effort,
            "outputSchema": serde_json::from_str::<Value>(&prompt.output_schema).ok(),
        });
        self.request("turn/start", parameters).await;

        let (mut stream, mut usage) = (Stream::new(events), Usage::default());
        let turn = self.await_turn(&mut stream, &mut usage).await;
        events.usage(usage);
        let turn = turn?;
        match text(&turn["status"]) {
            "completed" => {}
            "failed" => return Err(stream::failure(&turn["error"])),
            other => {
                return Err(Reason::HarnessFailed
                    .because(format!("codex ended the turn with the status {other:?}; run it again")));
            }
        }
        let last_record = format!("\"turn_id\":{},\"last_agent_message\"", turn["id"]);
        transcript::await_record(KIND, &self.conversation, last_record).await?;

        let answer = Answer::new(StopReason::EndTurn, &stream.last_text);
        if prompt.output_schema.is_empty() { Ok(answer) } else { answer.with_structured_output(&stream.last_text) }
    }

    fn can_take(&self, _: &Prompt) -> bool {
        self.cli.is_alive()
    }

    fn conversation(&self) -> Conversation {
        self.conversation.clone()
    }

    fn unix_session(&self) -> Option<Pid> {
        Some(self.cli.unix_session())
    }
}

/// Adds one model request's tokens to `usage`. OpenAI's input count includes cached tokens, and Cairn's does not.
fn add_request(usage: &mut Usage, request: &Value) {
    let (read, written) = (count(&request["cachedInputTokens"]), count(&request["cacheWriteInputTokens"]));
    let fresh = count(&request["inputTokens"]).saturating_sub(read).saturating_sub(written).max(0);
    usage.input_tokens = usage.input_tokens.saturating_add(fresh);
    usage.output_tokens = usage.output_tokens.saturating_add(count(&request["outputTokens"]));
    usage.cache_read_tokens = usage.cache_read_tokens.saturating_add(read);
    usage.cache_write_tokens = usage.cache_write_tokens.saturating_add(written);
}
