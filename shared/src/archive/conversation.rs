//! Where a conversation lies in an archive.
//!
//! `.cairn/conversation/HARNESS` is a state folder for the stock CLI. Once somebody has continued there it also holds
//! their login, so nothing in it but the transcripts is ever read back.

use serde::{Deserialize, Serialize};

use super::{below, normalize};
use crate::format::Conversation;
use crate::harness::HarnessKind;

pub const CAIRN_FOLDER: &str = ".cairn";
pub const FOLDER: &str = ".cairn/conversation";
pub const DESCRIPTION: &str = ".cairn/conversation/conversation.json";
pub const GIT_IGNORE: &str = ".cairn/conversation/.gitignore";

/// Codex resumes a thread only with the provider that began it, so this gives that name to OpenAI itself.
pub const CODEX_SETTINGS: &str = r#"model_provider = "cairn"

[model_providers.cairn]
name = "OpenAI"
wire_api = "responses"
requires_openai_auth = true
"#;

/// The content of [`DESCRIPTION`].
#[derive(Serialize, Deserialize)]
pub struct Description {
    pub harness: HarnessKind,
    #[serde(default)]
    pub harness_version: String,
    pub native_id: String,
    pub transcript: String,
}

/// What a path in an archive belongs to.
#[derive(PartialEq, Eq)]
pub enum Role<'a> {
    Workspace,
    Description,
    /// With its path below the native root.
    Transcript(HarnessKind, &'a [u8]),
    /// A folder on the way to the transcripts.
    Passage,
    /// The stock CLI's settings, caches and credentials.
    Private,
}

pub fn role(path: &[u8]) -> Role<'_> {
    let Some(inside) = below(path, FOLDER.as_bytes()) else { return Role::Workspace };
    let transcript = |harness| Some(Role::Transcript(harness, below(path, transcripts(harness).as_bytes())?));
    if path == DESCRIPTION.as_bytes() {
        Role::Description
    } else if inside.is_empty() || HarnessKind::ALL.iter().any(|harness| harness.name().as_bytes() == inside) {
        Role::Passage
    } else {
        HarnessKind::ALL.into_iter().find_map(transcript).unwrap_or(Role::Private)
    }
}

pub fn state_folder(harness: HarnessKind) -> String {
    format!("{FOLDER}/{harness}")
}

pub fn transcripts(harness: HarnessKind) -> String {
    format!("{}/{}", state_folder(harness), harness.transcript_folder())
}

impl Description {
    /// The id and the path become arguments of a harness, and part of a command that a person pastes into a shell.
    pub fn is_plain(&self) -> bool {
        let is_word = |text: &str, extra: &[u8]| {
            text.len() <= 1024 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || extra.contains(&byte))
        };
        is_word(&self.native_id, b"-_")
            && self.native_id.starts_with(|first: char| first.is_ascii_alphanumeric())
            && is_word(&self.transcript, b"-_./")
            && normalize(self.transcript.as_bytes()).is_some_and(|path| path == self.transcript.as_bytes())
            && self.harness_version.len() <= 1024
    }

    /// To be run in the unpacked folder. Empty if the harness has no stock CLI.
    pub fn resume_command(&self) -> String {
        let (state, id) = (state_folder(self.harness), &self.native_id);
        match self.harness {
            HarnessKind::Claude => {
                let project = self.transcript.split('/').next().unwrap_or_default();
                format!(
                    r#"CLAUDE_CONFIG_DIR="$PWD/{state}" CLAUDE_CODE_PROJECT_DIR_NAME={project} claude --resume {id}"#
                )
            }
            HarnessKind::Codex => format!(r#"CODEX_HOME="$PWD/{state}" codex resume {id}"#),
            HarnessKind::Shell => String::new(),
        }
    }
}

impl From<Description> for Conversation {
    fn from(Description { harness, harness_version, native_id, transcript }: Description) -> Self {
        Self { harness: harness.to_string(), harness_version, native_id, transcript }
    }
}
