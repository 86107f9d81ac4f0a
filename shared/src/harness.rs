//! The harnesses, by name.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Failure, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HarnessKind {
    Claude,
    Codex,
    Shell,
}

impl HarnessKind {
    pub const ALL: [Self; 3] = [Self::Claude, Self::Codex, Self::Shell];

    pub fn name(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
            Self::Shell => "shell",
        }
    }

    /// The values that its `reasoning_effort` may have.
    pub fn reasoning_efforts(self) -> &'static [&'static str] {
        match self {
            Self::Claude => &["low", "medium", "high", "xhigh", "max"],
            Self::Codex => &["none", "minimal", "low", "medium", "high", "xhigh", "max"],
            Self::Shell => &[],
        }
    }

    /// The folder, within the harness's own state folder, that holds its transcripts: a checkpoint's native root.
    pub fn transcript_folder(self) -> &'static str {
        match self {
            Self::Claude => "projects",
            Self::Codex => "sessions",
            Self::Shell => "transcripts",
        }
    }
}

impl fmt::Display for HarnessKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for HarnessKind {
    type Err = Failure;

    fn from_str(name: &str) -> Result<Self, Failure> {
        Self::ALL.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
            Reason::InvalidArgument.because(format!("there is no harness {name:?}; use claude, codex or shell"))
        })
    }
}
