//! Describes a folder without any of Cairn's code, so that copies can be compared with it.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use sha2::{Digest, Sha256};

/// All that a checkpoint keeps, as one line for each path. Sockets are left out.
pub type Description = BTreeMap<PathBuf, String>;

/// Lifts modes as it goes and leaves them lifted, so that the folder can be removed afterwards.
pub fn describe(root: &Path) -> Result<Description> {
    let (mut description, mut inodes) = (Description::new(), HashMap::new());
    let mut pending = vec![PathBuf::new()];
    while let Some(path) = pending.pop() {
        let full = root.join(&path);
        let metadata = full.symlink_metadata()?;
        if let Some((first, line)) = inodes.get(&metadata.ino()) {
            description.insert(path, format!("{line}, linked to {first:?}"));
            continue;
        }
        let (mode, kind) = (metadata.mode() & 0o7777, metadata.file_type());
        if !kind.is_symlink() && mode & 0o700 != 0o700 && (kind.is_dir() || mode & 0o400 == 0) {
            fs::set_permissions(&full, Permissions::from_mode(mode | 0o700))?;
        }
        let body = if kind.is_dir() {
            let mut names = fs::read_dir(&full)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
            names.sort();
            pending.extend(names.iter().map(|name| path.join(name)));
            "folder".to_owned()
        } else if kind.is_symlink() {
            format!("link to {:?}", full.read_link()?)
        } else if kind.is_fifo() {
            "pipe".to_owned()
        } else if kind.is_file() {
            format!("{} bytes {}", metadata.len(), hex::encode(&Sha256::digest(fs::read(&full)?)[..8]))
        } else {
            continue;
        };
        let line = format!("{body}, mode {mode:o}, time {}.{:09}", metadata.mtime(), metadata.mtime_nsec());
        inodes.insert(metadata.ino(), (path.clone(), line.clone()));
        description.insert(path, line);
    }
    Ok(description)
}

/// The path of everything below a folder that is not itself one.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// Fails with just the paths that differ.
#[track_caller]
pub fn assert_same<V: PartialEq + std::fmt::Debug>(
    found: &BTreeMap<PathBuf, V>,
    expected: &BTreeMap<PathBuf, V>,
    context: &str,
) {
    let differing = found.keys().chain(expected.keys()).filter(|path| found.get(*path) != expected.get(*path));
    let lines: Vec<_> = differing
        .take(10)
        .map(|path| format!("{path:?}: {:?}, not {:?}", found.get(path), expected.get(path)))
        .collect();
    assert!(lines.is_empty(), "{context}\n{}", lines.join("\n"));
}

/// Bytes that neither compress nor repeat, the same for the same seed.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut bytes = Vec::with_capacity(length + 8);
    while bytes.len() < length {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}
