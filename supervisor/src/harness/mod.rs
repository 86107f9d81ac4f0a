//! The programs that take turns, behind one trait. docs/harnesses.md says how each is driven.

mod claude;
mod cli;
mod codex;
mod extensions;
mod json_line;
mod patch;
mod pending;
pub mod project;
pub mod setup;
mod shell;
pub mod transcript;

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cairn_shared::attachment::image_type;
use cairn_shared::format::Conversation;
use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::ANSWER_BYTES;
use cairn_shared::proto::supervisor::v1::{McpServer, Settings};
use cairn_shared::request::CLIENT_SERVER;
use cairn_shared::turn::{Mode, StopReason};
use cairn_shared::{Failure, Reason, gateway};
use rustix::process::Pid;

pub use self::project::InstructionFiles;
use crate::events::cut;
use crate::interaction::{Channels, client_tools};
use crate::layout;
use crate::process::{Environment, Reaper};

/// How many times a CLI may retry a model request. The gateway retries failed requests itself, so these are for
/// responses that break off midway.
const RETRIES: u32 = 10;
/// The name of the MCP server through which the gateway offers its own tools.
const GATEWAY_MCP_SERVER: &str = "cairn";
/// How long a CLI lets a call of a client's tool take. In effect there is no limit but the agent's `answer_within`.
const CLIENT_TOOL_TIMEOUT: Duration = Duration::from_secs(20 * 24 * 3600);

pub const STEER_DROPPED: &str = "the turn was interrupted before the model read a steer";
const EMPTY_REPLY: &str = "the model's last reply has no text; it may have declined to answer";
const REPLY_CUT: &str = "the model's reply reached its limit on length; asking it to go on";

/// A harness that holds one conversation. After a failure it is not used again.
#[async_trait]
pub trait Harness: Send {
    /// Runs one prompt, reporting its progress and obeying its inputs. It returns once the transcript holds the whole
    /// turn, and no steer can arrive any more.
    async fn take_turn(&mut self, prompt: &Prompt, channels: &Channels) -> Result<Answer, Failure>;

    /// After a turn that failed: text that the transcript holds if it has that turn. `None` if the turn's conversation
    /// is not worth going on from, because the model never replied or its API refused the conversation.
    fn salvage_marker(&self) -> Option<String>;

    /// Whether this running harness can take `prompt` as its next turn. If not, it is replaced by a new one.
    fn can_take(&self, prompt: &Prompt) -> bool;

    fn conversation(&self) -> Conversation;

    /// The Unix session of the harness's own long-lived processes, if it has any. Its tools run in other sessions,
    /// which is how a turn tells the harness from the background processes that the agent left.
    fn unix_session(&self) -> Option<Pid>;
}

/// What a harness needs in order to start.
pub struct Launch<'a> {
    pub reaper: &'a Reaper,
    pub gateway_url: &'a str,
    pub settings: &'a Settings,
    pub environment: Environment,
    /// The conversation to resume, whose transcript is known to be there.
    pub conversation: Option<Conversation>,
    pub output_schema: &'a str,
}

impl Launch<'_> {
    fn mcp_servers(&self) -> impl Iterator<Item = McpServer> {
        let own = self.settings.web_fetch.then(|| McpServer {
            name: GATEWAY_MCP_SERVER.to_owned(),
            url: format!("{}{}", self.gateway_url, gateway::MCP),
            ..McpServer::default()
        });
        let clients = (!self.settings.client_tools.is_empty()).then(|| McpServer {
            name: CLIENT_SERVER.to_owned(),
            command: format!("{}/cairn-supervisor", layout::PROGRAMS),
            args: vec![client_tools::RELAY_MODE.to_owned()],
            ..McpServer::default()
        });
        let with_url = |server: McpServer| match &*server.service {
            "" => server,
            service => McpServer { url: format!("{}{}{service}", self.gateway_url, gateway::SERVICES), ..server },
        };
        self.settings.mcp_servers.iter().cloned().map(with_url).chain(own).chain(clients)
    }
}

/// Starts a harness, and returns when it is ready for a prompt.
pub async fn start(kind: HarnessKind, launch: Launch<'_>) -> Result<Box<dyn Harness>, Failure> {
    Ok(match kind {
        HarnessKind::Claude => Box::new(claude::Claude::start(launch).await?),
        HarnessKind::Codex => Box::new(codex::Codex::start(launch).await?),
        HarnessKind::Shell => Box::new(shell::Shell::start(launch).await?),
    })
}

pub struct Prompt {
    pub text: String,
    pub attachments: Vec<StagedFile>,
    /// JSON text, or empty.
    pub output_schema: String,
    pub mode: Mode,
}

impl Prompt {
    /// The prompt, then the paths of its attachments.
    fn text_for_model(&self) -> String {
        if self.attachments.is_empty() {
            return self.text.clone();
        }
        let paths: Vec<_> = self.attachments.iter().map(|file| format!("- {}", file.path.display())).collect();
        format!("{}\n\nAttached files:\n{}", self.text, paths.join("\n"))
    }

    /// The media type and the base64 of each attachment that is an image.
    fn images(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.attachments
            .iter()
            .filter_map(|file| Some((image_type(&file.content)?, BASE64_STANDARD.encode(&file.content))))
    }
}

/// Whether this MCP server is the one with the client's tools.
fn serves_client_tools(server: &McpServer) -> bool {
    server.args == [client_tools::RELAY_MODE]
}

pub struct StagedFile {
    pub path: PathBuf,
    pub content: Vec<u8>,
}

pub struct Answer {
    pub stop_reason: StopReason,
    pub text: String,
    pub is_truncated: bool,
    pub structured_output: String,
}

impl Answer {
    fn new(stop_reason: StopReason, text: &str) -> Self {
        let (text, is_truncated) = cut(text, ANSWER_BYTES);
        Self { stop_reason, text, is_truncated, structured_output: String::new() }
    }

    fn with_structured_output(self, json: &str) -> Result<Self, Failure> {
        if json.len() > ANSWER_BYTES {
            let message = "the structured answer is longer than 256 KiB; have the agent write it to a file instead";
            return Err(Reason::OutputTooLarge.because(message));
        }
        Ok(Self { structured_output: json.trim().to_owned(), ..self })
    }
}
