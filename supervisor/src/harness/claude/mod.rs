//! Claude Code, in print mode with JSON streams both ways.

mod exchange;
mod launch;
mod permission;
mod schema;
mod stream;

use async_trait::async_trait;
use cairn_shared::Failure;
use cairn_shared::format::Conversation;
use cairn_shared::harness::HarnessKind;
use cairn_shared::turn::{Mode, StopReason};
use rustix::process::Pid;
use serde_json::{Value, json};
use uuid::Uuid;

use self::exchange::{Exchange, error_text};
use self::schema::Schema;
use super::cli::{Cli, cannot_start, list, text};
use super::{Answer, Harness, Launch, Prompt, transcript};
use crate::interaction::Channels;

const KIND: HarnessKind = HarnessKind::Claude;
/// The folder in which Claude Code keeps the transcripts for `/workspace`.
const PROJECT: &str = "-workspace";

pub struct Claude {
    cli: Cli,
    conversation: Conversation,
    schema: Option<Schema>,
    has_budget: bool,
    /// Whether it can enter plan mode, which would outlast the turn.
    can_plan: bool,
    /// Whether the agent has `ask`, or may ask questions. If not, nobody is there to give an approval.
    is_attended: bool,
    /// The commands and skills of the workspace and the extensions. Claude Code's own, such as `/clear`, are not among them.
    commands: Vec<String>,
    salvage_marker: Option<String>,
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
        let environment =
            launch::environment(launch, &conversation).await.map_err(|error| cannot_start(KIND, error))?;
        let arguments = launch::arguments(launch, &environment, &conversation.native_id, adapted).await;
        let arguments = arguments.map_err(|error| cannot_start(KIND, error))?;
        let cli = Cli::spawn(KIND, launch.reaper, arguments, &environment)?;
        let (has_budget, can_plan) = (launch.settings.budget_usd > 0.0, launch.settings.questions);
        let (is_attended, commands) = (can_plan || !launch.settings.ask.is_empty(), Vec::new());
        let mut claude =
            Self { cli, conversation, schema, has_budget, can_plan, is_attended, commands, salvage_marker: None };
        let commands = claude.initialize().await?;
        if launch.settings.project_settings || !launch.settings.extensions.is_empty() {
            let own = list(&commands).iter().filter(|command| command["builtin"] != true);
            claude.commands = own.map(|command| text(&command["name"]).to_owned()).collect();
        }
        Ok(claude)
    }

    /// Whether the prompt begins with one of `commands`, which Claude Code then expands.
    fn is_command(&self, prompt: &str) -> bool {
        let name = prompt.strip_prefix('/').and_then(|rest| rest.split(char::is_whitespace).next());
        self.commands.iter().any(|command| Some(command.as_str()) == name)
    }

    /// Returns the commands that it knows.
    async fn initialize(&mut self) -> Result<Value, Failure> {
        self.cli.send(control_request(json!({ "subtype": "initialize" }))).await;
        loop {
            let message = self.cli.receive().await?;
            match text(&message["type"]) {
                "control_response" => return Ok(message["response"]["response"]["commands"].clone()),
                "result" if message["startup_failure_reason"] == "resume_target_not_found" => {
                    return Err(transcript::missing(&self.conversation, "holds nothing that claude can resume"));
                }
                "result" => return Err(cannot_start(KIND, error_text(&message))),
                _ => {}
            }
        }
    }
}

#[async_trait]
impl Harness for Claude {
    async fn take_turn(&mut self, prompt: &Prompt, channels: &Channels) -> Result<Answer, Failure> {
        if self.can_plan {
            let mode = if prompt.mode == Mode::Plan { "plan" } else { "bypassPermissions" };
            self.cli.send(control_request(json!({ "subtype": "set_permission_mode", "mode": mode }))).await;
        }
        self.salvage_marker = None;
        let ended = Exchange::new(self, channels).run(prompt).await?;
        transcript::await_record(KIND, &self.conversation, ended.last_record).await?;

        match (&self.schema, ended.structured_output) {
            (Some(schema), Some(output)) => {
                let json = schema.answer_in(&output);
                Answer::new(ended.stop_reason, &json).with_structured_output(&json)
            }
            _ => {
                if ended.text.is_empty() && ended.stop_reason == StopReason::EndTurn && prompt.mode != Mode::Compact {
                    channels.events.status(super::EMPTY_REPLY).await;
                }
                Ok(Answer::new(ended.stop_reason, &ended.text))
            }
        }
    }

    fn salvage_marker(&self) -> Option<String> {
        self.salvage_marker.clone()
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

fn control_request(request: Value) -> Value {
    json!({ "type": "control_request", "request_id": Uuid::new_v4().to_string(), "request": request })
}
