//! Writes the skills and sub-agents that the coordinator gives an agent.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use cairn_shared::proto::supervisor::v1::ExtensionFile;

/// Replaces `skills` and `agents` in `folder`. It blocks.
pub fn install(folder: &Path, files: &BTreeMap<String, ExtensionFile>) -> io::Result<()> {
    for part in ["skills", "agents"].map(|part| folder.join(part)) {
        fs::remove_dir_all(&part).or_else(|_| fs::remove_file(&part)).ok();
    }
    files.iter().try_for_each(|(path, file)| write(&folder.join(path), &file.content, file.executable))
}

/// Whatever has that name is removed first, because the agent may have left a link or a FIFO there.
pub fn write(path: &Path, content: &[u8], is_executable: bool) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::remove_file(path).ok();
    OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(if is_executable { 0o755 } else { 0o644 })
        .open(path)?
        .write_all(content)
}
