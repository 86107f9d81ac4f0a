//! Writes a run's attachments to `.cairn/attachments/<run>` in the workspace. The agent controls the workspace, so any
//! part of that path may already be a file, a symlink or a read-only folder. These functions block.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cairn_shared::attachment::{Attachment, distinct_names};
use cairn_shared::format::is_valid_name;
use cairn_shared::{Failure, Reason};

use crate::harness::StagedFile;

const FOLDER_ATTEMPTS: u32 = 1000;

/// Writes the attachments without following a symlink or overwriting a file. The agent's processes must be frozen, or
/// they could swap a folder for a symlink after it has been checked.
pub fn stage(workspace: &Path, run: &str, attachments: Vec<Attachment>) -> Result<Vec<StagedFile>, Failure> {
    if attachments.is_empty() {
        return Ok(Vec::new());
    }
    if !is_valid_name(run.as_bytes()) {
        return Err(Failure::internal(format!("the run id {run:?} is not a valid folder name")));
    }
    write_all(workspace, run, attachments).map_err(|error| {
        Reason::AttachmentInvalid
            .because(format!("cannot stage the attachments: {error}; fix that in a turn without attachments"))
    })
}

fn write_all(workspace: &Path, run: &str, attachments: Vec<Attachment>) -> io::Result<Vec<StagedFile>> {
    let (own, parent) = (workspace.join(".cairn"), workspace.join(".cairn/attachments"));
    [workspace, &own, &parent].into_iter().try_for_each(make_writable_folder)?;
    match write_new(&own.join(".gitignore"), b"*\n") {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    let folder = new_folder(&parent, run)?;
    let names = distinct_names(&attachments);
    let stage = |(name, Attachment { content, .. })| {
        let path = folder.join::<String>(name);
        write_new(&path, &content).map(|()| StagedFile { path, content })
    };
    names.into_iter().zip(attachments).map(stage).collect()
}

fn make_writable_folder(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => fs::create_dir(path),
        Err(error) => Err(error),
        Ok(found) if !found.is_dir() => Err(io::Error::other(format!("{} is not a folder", path.display()))),
        Ok(found) if found.permissions().mode() & 0o700 == 0o700 => Ok(()),
        Ok(found) => fs::set_permissions(path, Permissions::from_mode(found.permissions().mode() | 0o700)),
    }
}

/// Creates a folder named after the run. It adds a number if the name is taken, as it can be in a workspace that was
/// imported from another deployment.
fn new_folder(parent: &Path, run: &str) -> io::Result<PathBuf> {
    for number in 1..=FOLDER_ATTEMPTS {
        let folder = parent.join(if number == 1 { run.to_owned() } else { format!("{run}-{number}") });
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => return made.map(|()| folder),
        }
    }
    Err(io::Error::other(format!("{} has no free name for {run}", parent.display())))
}

fn write_new(path: &Path, content: &[u8]) -> io::Result<()> {
    File::create_new(path)?.write_all(content)
}
