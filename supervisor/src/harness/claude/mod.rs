//! Claude Code, in print mode with JSON streams both ways.

mod launch;
mod schema;
mod stream;

use async_trait::async_trait;
use cairn_shared::format::Conversation;
use cairn_shared::harness::HarnessKind;
use cairn_shared::turn::{StopReason, Usage};
use cairn_shared::{Failure, Reason};
use rustix::process::Pid;
use serde_json::{Value, json};
use uuid::Uuid;

use self::schema::Schema;
use self::stream::Stream;
use super::cli::{Cli, cannot_start, count, list, model_failure, text};
use super::{Answer, Harness, Launch, Prompt, transcript};
use crate::events::Events;

const KIND: HarnessKind = HarnessKind::Claude;
/// The folder in which Claude Code keeps the transcripts for `/workspace`.
const PROJECT: &str = "-workspace";

pub struct Claude {
    cli: Cli,
    conversation: Conversation,
    schema: Option<Schema>,
    has_budget: bool,
}

impl Claude {
    pub async fn start(launch: Launch<'_>) -> Result<Self, Failure> {
        let conversation = launch.conversation.clone().unwrap_or_else(|| {
            let native_id = Uuid::new_v4().to_string();
            let transcript = format!("{PROJECT}/{native_id}.jsonl");
            Conversation { harness: KIND.name().to_owned(), native_id, transcript, ..Conversation::default() }
        });
        let schema = Some(launch.output_schema).filter(|source| !source.is_empty()).map(Schema::adapt).transpose()?;
        let described = schema.as_ref().map(Schema::described);
        match Self::spawn(&launch, conversation.clone(), schema).await {
            // Claude Code rejected the schema. Start it again with the schema as a description only.
            Err(failure) if failure.message.contains("--json-schema") => {
                Self::spawn(&launch, conversation, described).await
            }
            started => started,
        }
    }

    async fn spawn(launch: &Launch<'_>, conversation: Conversation, schema: Option<Schema>) -> Result<Self, Failure> {
        let adapted = schema.as_ref().map(|schema| &schema.adapted);
        let arguments = launch::arguments(launch, &conversation.native_id, adapted).await;
        let arguments = arguments.map_err(|error| cannot_start(KIND, error))?;
        let cli = Cli::spawn(KIND, launch.reaper, arguments, &launch::environment(launch, &conversation))?;
        let mut claude = Self { cli, conversation, schema, has_budget: launch.settings.budget_usd > 0.0 };
        claude.initialize().await.map(|()| claude)
    }

    async fn initialize(&mut self) -> Result<(), Failure> {
        let request =
            json!({ "type": "control_request", "request_id": "start", "request": { "subtype": "initialize" } });
        self.cli.send(request).await;
        loop {
            let message = self.cli.receive().await?;
            match text(&message["type"]) {
                "control_response" => return Ok(()),
                "result" if message["startup_failure_reason"] == "resume_target_not_found" => {
                    return Err(transcript::missing(&self.conversation, "holds nothing that claude can resume"));
                }
                "result" => return Err(cannot_start(KIND, error_text(&message))),
                _ => {}
            }
        }
    }

    /// Turns Claude Code's messages into events until the result of this prompt arrives. Sub-agents' messages, and
    /// results that answer anything else, are skipped.
    async fn await_result(&mut self, prompt_id: &str, stream: &mut Stream<'_>) -> Result<Value, Failure> {
        loop {
            let message = self.cli.receive().await?;
            if !message["parent_tool_use_id"].is_null() {
                continue;
            }
            let prompts = list(&message["user_message_uuids"]);
            let is_ours =
                prompts.iter().any(|id| id == prompt_id) || (prompts.is_empty() && message["origin"].is_null());
            match text(&message["type"]) {
                "result" if is_ours => return Ok(message),
                "control_request" => self.refuse(&message["request_id"]).await,
                _ => stream.follow(&message).await?,
            }
        }
    }

    /// Answers a request from Claude Code with an error, since no user is present to decide on it.
    async fn refuse(&self, request_id: &Value) {
        let response = json!({ "subtype": "error", "request_id": request_id, "error": "nobody is there to ask" });
        self.cli.send(json!({ "type": "control_response", "response": response })).await;
    }
}

#[async_trait]
impl Harness for Claude {
    async fn take_turn(&mut self, prompt: &Prompt, events: &Events) -> Result<Answer, Failure> {
        let prompt_id = Uuid::new_v4().to_string();
        let images = prompt.images().map(|(media_type, data)| {
            json!({ "type": "image", "source": { "type": "base64", "media_type": media_type, "data": data } })
        });
        let content: Vec<_> = images.chain([json!({ "type": "text", "text": prompt.text_for_model() })]).collect();
        // Without `client_composed`, a prompt such as `/clear` would be run as a command.
        let message = json!({ "role": "user", "content": content });
        self.cli.send(json!({ "type": "user", "uuid": prompt_id, "client_composed": true, "message": message })).await;

        let mut stream = Stream::new(events);
        let result = self.await_result(&prompt_id, &mut stream).await?;
        events.usage(usage(&result));
        let stop_reason = stop_reason(&result)?;
        self.conversation.harness_version = stream.version.unwrap_or_default();
        // If the turn stopped at a limit, the transcript may lack the model's last message. Look for the prompt
        // instead.
        let last_record = stream.last_record.filter(|_| stop_reason == StopReason::EndTurn).unwrap_or(prompt_id);
        transcript::await_record(KIND, &self.conversation, last_record).await?;

        match (&self.schema, result.get("structured_output")) {
            (Some(schema), Some(output)) => {
                let json = schema.answer_in(output);
                Answer::new(stop_reason, &json).with_structured_output(&json)
            }
            _ => Ok(Answer::new(stop_reason, result["result"].as_str().unwrap_or(&stream.last_text))),
        }
    }

    /// The process cannot be reused with another schema, which is a launch flag. Nor can it with a budget, which Claude
    /// Code applies to the life of the process and not to one turn.
    fn can_take(&self, prompt: &Prompt) -> bool {
        let schema = self.schema.as_ref().map_or("", |schema| &schema.source);
        self.cli.is_alive() && !self.has_budget && schema == prompt.output_schema
    }

    fn conversation(&self) -> Conversation {
        self.conversation.clone()
    }

    fn unix_session(&self) -> Option<Pid> {
        Some(self.cli.unix_session())
    }
}

fn stop_reason(result: &Value) -> Result<StopReason, Failure> {
    match text(&result["subtype"]) {
        "success" if result["is_error"] != true => Ok(StopReason::EndTurn),
        "success" => Err(model_failure(result["api_error_status"].as_i64(), &error_text(result))),
        "error_max_turns" => Ok(StopReason::MaxSteps),
        "error_max_budget_usd" => Ok(StopReason::Budget),
        "error_max_structured_output_retries" => Err(Reason::OutputInvalid
            .because(format!("no answer matched the output schema: {}; simplify the schema", error_text(result)))),
        _ => Err(Reason::HarnessFailed.because(format!("claude gave up: {}; run the turn again", error_text(result)))),
    }
}

fn error_text(result: &Value) -> String {
    let parts = list(&result["errors"]).iter().chain([&result["result"]]).filter_map(Value::as_str);
    crate::events::cut(&parts.collect::<Vec<_>>().join("; "), cairn_shared::limits::KIB).0
}

/// Adds up `model_usage_since_last_result`. Unlike the result's `usage` and `total_cost_usd`, that field covers exactly
/// one turn, sub-agents included.
fn usage(result: &Value) -> Usage {
    let models = || result["model_usage_since_last_result"].as_object().into_iter().flat_map(|models| models.values());
    let total = |field: &str| models().map(|model| count(&model[field])).fold(0, i64::saturating_add);
    Usage {
        input_tokens: total("inputTokens"),
        output_tokens: total("outputTokens"),
        cache_read_tokens: total("cacheReadInputTokens"),
        cache_write_tokens: total("cacheCreationInputTokens"),
        cost_usd: models().filter_map(|model| model["costUSD"].as_f64()).reduce(|sum, cost| sum + cost),
    }
}
