//! The files with which a repository sets up a harness: instructions, skills, sub-agents, commands, hooks and MCP servers.
//! These functions block.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::MIB;

use crate::layout;

const INSTRUCTIONS: [&str; 4] = ["AGENTS.md", "AGENTS.override.md", "CLAUDE.md", ".claude/CLAUDE.md"];
/// With more files than this, changes to the rest go unnoticed until the harness next starts.
const MAX_WATCHED_FILES: usize = 2000;

/// What a harness loads only with `project_settings`.
fn settings_of(kind: HarnessKind) -> &'static [&'static str] {
    match kind {
        HarnessKind::Claude => &[
            ".claude/agents",
            ".claude/commands",
            ".claude/settings.json",
            ".claude/settings.local.json",
            ".claude/skills",
            ".mcp.json",
        ],
        HarnessKind::Codex => &[".codex/agents", ".codex/config.toml", ".codex/hooks.json", ".codex/rules"],
        HarnessKind::Shell => &[],
    }
}

/// What a conversation's first turn should say about the workspace's settings, if any of them are not in force.
pub fn remark(kind: HarnessKind, loads_them: bool, asks: bool) -> Option<String> {
    let found: Vec<_> = settings_of(kind).iter().copied().filter(|name| in_workspace(name).exists()).collect();
    let has_hooks = || found.iter().any(|name| name.ends_with("/rules") || read(&in_workspace(name)).contains("hooks"));
    if !loads_them && !found.is_empty() {
        Some(format!("the workspace has {}, which the agent loads only with project_settings = true", found.join(", ")))
    } else if loads_them && asks && has_hooks() {
        Some("the workspace's hooks and command rules are off, since they could get round the agent's `ask`".to_owned())
    } else {
        None
    }
}

pub fn in_workspace(name: &str) -> PathBuf {
    Path::new(layout::WORKSPACE).join(name)
}

/// The first mebibyte of a regular file, or nothing.
pub fn read(path: &Path) -> String {
    let mut content = Vec::new();
    if path.is_file() {
        File::open(path).and_then(|file| file.take(MIB as u64).read_to_end(&mut content)).ok();
    }
    String::from_utf8_lossy(&content).into_owned()
}

/// The inode, size and change time of each file that a harness reads only when it starts. It is restarted when they
/// change. Otherwise a warm sandbox would follow old instructions where a new sandbox follows the current ones.
#[derive(PartialEq, Eq)]
pub struct InstructionFiles(Vec<(u64, u64, i64, i64)>);

impl InstructionFiles {
    pub fn inspect(kind: HarnessKind, with_settings: bool) -> Self {
        let settings = if with_settings { settings_of(kind) } else { &[] };
        let (mut unseen, mut versions): (Vec<_>, _) =
            (INSTRUCTIONS.iter().chain(settings).map(|name| in_workspace(name)).collect(), Vec::new());
        while versions.len() < MAX_WATCHED_FILES
            && let Some(path) = unseen.pop()
        {
            let Ok(file) = fs::metadata(&path) else { continue };
            versions.push((file.ino(), file.size(), file.ctime(), file.ctime_nsec()));
            if file.is_dir() {
                let room = MAX_WATCHED_FILES.saturating_sub(unseen.len());
                unseen.extend(fs::read_dir(path).into_iter().flatten().flatten().take(room).map(|entry| entry.path()));
            }
        }
        Self(versions)
    }
}
