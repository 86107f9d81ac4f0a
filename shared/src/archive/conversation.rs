//! The layout of a conversation inside an exported or imported archive.
//!
//! `.cairn/conversation/HARNESS` is a state folder from which an unmodified Claude Code or Codex can resume. Once
//! somebody has done that, the folder also holds their login, so an import reads only the transcripts from it.

use serde::{Deserialize, Serialize};

use super::{below, normalize};
use crate::format::{Conversation, RepositoryPin};
use crate::harness::HarnessKind;

pub const CAIRN_FOLDER: &str = ".cairn";
pub const FOLDER: &str = ".cairn/conversation";
pub const DESCRIPTION: &str = ".cairn/conversation/conversation.json";
pub const GIT_IGNORE: &str = ".cairn/conversation/.gitignore";

/// Codex's configuration in an export. Codex resumes a thread only with the model provider that began it, which in a
/// sandbox is named `cairn`. So this defines that name as OpenAI itself.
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
    /// Claude Code's session id, or Codex's thread id.
    pub native_id: String,
    /// The transcript's path, relative to the harness's transcript folder.
    pub transcript: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<DescribedRepository>,
}

/// The session's revision.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DescribedRepository {
    pub url: String,
    pub branch: String,
    pub commit: String,
}

impl From<RepositoryPin> for DescribedRepository {
    fn from(RepositoryPin { url, branch, commit }: RepositoryPin) -> Self {
        Self { url, branch, commit }
    }
}

/// What a path in an archive belongs to.
#[derive(PartialEq, Eq)]
pub enum Role<'a> {
    Workspace,
    Description,
    /// A transcript or a folder of them, with its path relative to the harness's transcript folder.
    Transcript(HarnessKind, &'a [u8]),
    /// [`FOLDER`] itself or a harness's state folder. An import skips it, and keeps the transcripts inside.
    ParentFolder,
    /// The harness's settings, caches and credentials, which are never imported.
    Private,
}

pub fn role(path: &[u8]) -> Role<'_> {
    let Some(inside) = below(path, FOLDER.as_bytes()) else { return Role::Workspace };
    let transcript = |harness| Some(Role::Transcript(harness, below(path, transcripts(harness).as_bytes())?));
    if path == DESCRIPTION.as_bytes() {
        Role::Description
    } else if inside.is_empty() || HarnessKind::ALL.iter().any(|harness| harness.name().as_bytes() == inside) {
        Role::ParentFolder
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
    /// Whether the id and the path are short and free of special characters. They must be, because they become a
    /// harness's arguments, and part of a command that a person pastes into a shell.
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

    /// The shell command that resumes the conversation from the unpacked folder. Empty for the shell harness, which
    /// only runs scripts.
    pub fn resume_command(&self) -> String {
        let (state, id) = (state_folder(self.harness), &self.native_id);
        match self.harness {
            HarnessKind::Claude => {
                // Claude Code files transcripts under the working folder's name, which differs after an export.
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
    fn from(Description { harness, harness_version, native_id, transcript, .. }: Description) -> Self {
        Self { harness: harness.to_string(), harness_version, native_id, transcript }
    }
}
