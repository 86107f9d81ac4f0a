//! Codex, as an app server that speaks JSON-RPC.
//!
//! One turn of Cairn's can take several of Codex's, which `turn` chooses. `exchange` follows each of those, with the
//! sub-agents that it starts.

mod approval;
mod exchange;
mod launch;
mod rpc;
mod schema;
mod stream;
mod turn;
mod workspace;

use std::collections::HashMap;
use std::path::Path;

use async_trait::async_trait;
use cairn_shared::Failure;
use cairn_shared::format::Conversation;
use cairn_shared::harness::HarnessKind;
use cairn_shared::proto::supervisor::v1::Settings;
use rustix::process::Pid;
use serde_json::{Value, json};

use self::rpc::Rpc;
use super::cli::{Cli, cannot_start, list, text};
use super::{Answer, Harness, Launch, Prompt, transcript};
use crate::interaction::Channels;
use crate::job::blocking;
use crate::layout;
use crate::process::{Environment, Reaper, tree};

const KIND: HarnessKind = HarnessKind::Codex;
/// Fragments of the errors with which Codex reports that it cannot resume from a transcript.
const UNRESUMABLE: [&str; 3] = ["no rollout found", "is empty", "session metadata"];

pub struct Codex {
    rpc: Rpc,
    recipe: Recipe,
    conversation: Conversation,
    /// The thread's model.
    model: String,
    /// Whether the thread is in plan mode, which outlasts a turn and even a restart.
    is_planning: bool,
    /// The total tokens that each thread last reported.
    reported: HashMap<String, i64>,
    salvage_marker: Option<String>,
}

/// All that it takes to start Codex again.
#[derive(Clone)]
struct Recipe {
    reaper: Reaper,
    settings: Settings,
    arguments: Vec<String>,
    environment: Environment,
    thread_parameters: Value,
}

impl Codex {
    pub async fn start(launch: Launch<'_>) -> Result<Self, Failure> {
        let written = launch::write_state_folder(launch.settings.clone()).await;
        let workspace_servers = written.map_err(|error| cannot_start(KIND, error))?;
        let recipe = Recipe {
            reaper: launch.reaper.clone(),
            settings: launch.settings.clone(),
            arguments: launch::arguments(&launch),
            environment: launch::environment(&launch),
            thread_parameters: launch::thread_parameters(&launch, workspace_servers),
        };
        Self::spawn(recipe, &[], launch.conversation).await
    }

    async fn spawn(recipe: Recipe, extra: &[&str], resumed: Option<Conversation>) -> Result<Self, Failure> {
        let arguments = extra.iter().map(|argument| (*argument).to_owned()).chain(recipe.arguments.clone()).collect();
        let mut rpc = Rpc::new(Cli::spawn(KIND, &recipe.reaper, arguments, &recipe.environment)?);
        let client = json!({ "name": "cairn", "version": env!("CARGO_PKG_VERSION") });
        let hello = json!({ "clientInfo": client, "capabilities": { "experimentalApi": true } });
        let server = rpc.call("initialize", hello).await?.map_err(|error| cannot_start(KIND, error))?;
        rpc.cli.send(json!({ "method": "initialized" })).await;

        let mut parameters = recipe.thread_parameters.clone();
        // Unless it is given a model, a resumed thread keeps that of its last turn, and a new one takes the workspace's.
        if parameters["model"].is_null() && (resumed.is_some() || launch::trusts_workspace(&recipe.settings)) {
            let models = rpc.call("model/list", json!({})).await?.unwrap_or_default();
            let default = list(&models["data"]).iter().find(|model| model["isDefault"] == true);
            parameters["model"] = default.map(|model| model["model"].clone()).unwrap_or_default();
        }
        let (mut conversation, thread) = match resumed {
            Some(conversation) => resume_thread(&mut rpc, parameters, conversation).await?,
            None => start_thread(&mut rpc, parameters).await?,
        };
        // The user agent begins `cairn/0.169.0 (`.
        let version = text(&server["userAgent"]).split(['/', ' ']).nth(1);
        version.unwrap_or_default().clone_into(&mut conversation.harness_version);
        let (model, is_planning) = (text(&thread["model"]).to_owned(), thread["collaborationMode"]["mode"] == "plan");
        Ok(Self { rpc, recipe, conversation, model, is_planning, reported: HashMap::new(), salvage_marker: None })
    }

    /// Replaces the process with one that has `extra` arguments, on the same thread.
    async fn restart(&mut self, extra: &[&str]) -> Result<(), Failure> {
        let session = self.rpc.cli.unix_session();
        blocking(move || tree::kill_session(session).map_err(Failure::internal)).await?;
        let restarted = Self::spawn(self.recipe.clone(), extra, Some(self.conversation.clone())).await?;
        *self = Self { reported: std::mem::take(&mut self.reported), ..restarted };
        Ok(())
    }
}

async fn start_thread(rpc: &mut Rpc, parameters: Value) -> Result<(Conversation, Value), Failure> {
    let started = rpc.call("thread/start", parameters).await?.map_err(|error| cannot_start(KIND, error))?;
    let path = Path::new(text(&started["thread"]["path"])).strip_prefix(layout::native_root(KIND));
    let conversation = Conversation {
        harness: KIND.name().to_owned(),
        harness_version: String::new(),
        native_id: text(&started["thread"]["id"]).to_owned(),
        transcript: path.map_err(|_| cannot_start(KIND, "its thread has no transcript"))?.display().to_string(),
    };
    Ok((conversation, started))
}

async fn resume_thread(
    rpc: &mut Rpc,
    mut parameters: Value,
    conversation: Conversation,
) -> Result<(Conversation, Value), Failure> {
    parameters["threadId"] = conversation.native_id.as_str().into();
    parameters["excludeTurns"] = true.into();
    match rpc.call("thread/resume", parameters).await? {
        Ok(thread) => Ok((conversation, thread)),
        Err(error) if UNRESUMABLE.iter().any(|sign| error.contains(sign)) => {
            Err(transcript::missing(&conversation, "holds nothing that codex can resume"))
        }
        Err(error) => Err(cannot_start(KIND, error)),
    }
}

#[async_trait]
impl Harness for Codex {
    async fn take_turn(&mut self, prompt: &Prompt, channels: &Channels) -> Result<Answer, Failure> {
        self.salvage_marker = None;
        turn::take(self, prompt, channels).await
    }

    fn salvage_marker(&self) -> Option<String> {
        self.salvage_marker.clone()
    }

    fn can_take(&self, _: &Prompt) -> bool {
        self.rpc.cli.is_alive()
    }

    fn conversation(&self) -> Conversation {
        self.conversation.clone()
    }

    fn unix_session(&self) -> Option<Pid> {
        Some(self.rpc.cli.unix_session())
    }
}
