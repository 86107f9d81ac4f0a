//! Where things are in a sandbox.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cairn_shared::harness::HarnessKind;

pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/agent";
pub const STATE: &str = "/state";
pub const TMP: &str = "/tmp";
/// Files that the supervisor writes for the agent's programs. No checkpoint holds them.
const GENERATED: &str = "/state/cairn";

pub fn state_folder(harness: HarnessKind) -> PathBuf {
    Path::new(STATE).join(harness.name())
}

/// The folder with the harness's transcripts. It is the only part of the state folder that checkpoints hold.
pub fn native_root(harness: HarnessKind) -> PathBuf {
    state_folder(harness).join(harness.transcript_folder())
}

pub fn generated(name: &str) -> PathBuf {
    Path::new(GENERATED).join(name)
}

/// Writes a file for the agent's programs. Whatever has that name is removed first, because the agent may have left a
/// symlink or a FIFO there.
pub async fn generate(name: &str, content: impl Into<Vec<u8>>) -> io::Result<PathBuf> {
    let (path, content) = (generated(name), content.into());
    tokio::task::spawn_blocking(move || {
        fs::create_dir_all(GENERATED)?;
        fs::remove_file(&path).ok();
        File::create_new(&path)?.write_all(&content)?;
        Ok(path)
    })
    .await?
}
