//! Reads the folder of skills and sub-agents that an agent's `extensions` names.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cairn_shared::limits::MIB;
use cairn_shared::proto::supervisor::v1::ExtensionFile;
use cairn_shared::{Failure, Reason};

const PARTS: [&str; 2] = ["skills", "agents"];
/// The files travel in one message, beside the prompt and its attachments.
const MAX_BYTES: u64 = MIB as u64;
const MAX_ENTRIES: usize = 1000;

/// The files by their paths in `folder`. Links are followed, and hidden names are left out. It blocks.
pub fn read_extensions(folder: &Path) -> Result<BTreeMap<String, ExtensionFile>, Failure> {
    read(folder).map_err(|error| Reason::ConfigInvalid.because(format!("{}: {error}", folder.display())))
}

fn read(folder: &Path) -> io::Result<BTreeMap<String, ExtensionFile>> {
    let mut unread: Vec<_> = PARTS.iter().map(PathBuf::from).filter(|part| folder.join(part).is_dir()).collect();
    if unread.is_empty() {
        return Err(io::Error::other("it must be a folder that has skills/, agents/ or both"));
    }
    let (mut files, mut entries, mut bytes) = (BTreeMap::new(), 0, 0);
    while let Some(inner) = unread.pop() {
        for entry in fs::read_dir(folder.join(&inner))? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            }
            let (path, found) = (inner.join(entry.file_name()), fs::metadata(entry.path())?);
            (entries, bytes) = (entries + 1, bytes + if found.is_file() { found.len() } else { 0 });
            if entries > MAX_ENTRIES || bytes > MAX_BYTES {
                return Err(io::Error::other("it has more than 1,000 files or 1 MiB; put large files in the image"));
            } else if found.is_dir() {
                unread.push(path);
            } else if found.is_file() {
                let executable = found.permissions().mode() & 0o100 != 0;
                files.insert(
                    path.to_string_lossy().into(),
                    ExtensionFile { content: fs::read(entry.path())?, executable },
                );
            }
        }
    }
    Ok(files)
}
