//! Where things are in a sandbox.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cairn_shared::harness::HarnessKind;

pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/agent";
pub const STATE: &str = "/state";
pub const TMP: &str = "/tmp";
/// Where the supervisor and the CLIs are installed. `PATH` is not searched, because the agent may be able to write to
/// folders on it.
pub const PROGRAMS: &str = "/usr/local/bin";
/// Files that the supervisor writes for the agent's programs. No checkpoint holds them.
const GENERATED: &str = "/state/cairn";

pub fn state_folder(harness: HarnessKind) -> PathBuf {
    Path::new(STATE).join(harness.name())
}

/// The folder with the harness's transcripts. It is the only part of the state folder that checkpoints hold.
pub fn native_root(harness: HarnessKind) -> PathBuf {
    state_folder(harness).join(harness.transcript_folder())
}

/// Creates the native root, and makes sure that the workspace can be entered. Every child starts there, so otherwise
/// none could start once the agent had run `chmod 0 .`. It blocks.
pub fn make_ready(harness: HarnessKind) -> io::Result<()> {
    fs::create_dir_all(native_root(harness))?;
    match fs::metadata(WORKSPACE)?.permissions().mode() {
        mode if mode & 0o100 == 0 => fs::set_permissions(WORKSPACE, Permissions::from_mode(mode | 0o700)),
        _ => Ok(()),
    }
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
