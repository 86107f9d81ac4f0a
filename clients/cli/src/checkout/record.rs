//! Remembers where this checkout and its sessions have met, in `cairn.json` in its git folder.
//!
//! Checkpoints are known by their digests, so a fork shares what is known of its source, and a session that reuses a
//! name shares nothing. Each tree that is named here has a ref below `refs/cairn/trees`, which keeps it from `git gc`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use cairn_shared::Reason;
use serde::{Deserialize, Serialize};

use super::git::Git;
use crate::error::{Error, Result};
use crate::files::shown;

pub struct Record {
    pub known: Known,
    path: PathBuf,
    /// Lets one command at a time work on the repository.
    _lock: File,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Known {
    /// For each session that began here, by its first checkpoint.
    pub starts: BTreeMap<String, Start>,
    /// For each session that this checkout has met, by its first checkpoint.
    pub sessions: BTreeMap<String, KnownSession>,
    /// The checkpoints whose changes this checkout has been given.
    pub applied: BTreeSet<String>,
    /// The checkpoints that `send` made.
    pub sent: BTreeMap<String, Sent>,
    /// The commit at which `apply --branch` left each branch.
    pub branches: BTreeMap<String, String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct KnownSession {
    /// The branch that the checkout was last on when they met.
    pub branch: Option<String>,
    /// The files whose uncommitted edits it was given, as their paths are shown.
    pub edited: BTreeSet<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Start {
    /// The files, with what was uncommitted.
    pub tree: String,
    pub commit: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sent {
    /// What was sent, and what the session held once that was merged in.
    pub checkout_tree: String,
    pub session_tree: String,
}

impl Record {
    pub fn open(git: &Git) -> Result<Self> {
        let (path, lock_path) = (git.folder.join("cairn.json"), git.common_folder.join("cairn.lock"));
        let lock = File::create(&lock_path).map_err(Error::file("write", &lock_path))?;
        let busy = |_| Reason::GitFailed.because("another cairn command is working on this repository; wait for it");
        lock.try_lock().map_err(busy)?;
        let known = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Known::default(),
            read => read.and_then(|json| Ok(serde_json::from_slice(&json)?)).map_err(|error| {
                Error::file("read", &path)(error).with_remedy("remove it, which only forgets what was applied")
            })?,
        };
        Ok(Self { known, path, _lock: lock })
    }

    /// Notes a meeting with the session that began at `start`, in which it was given the user's edits to these files.
    pub fn meet<'a>(&mut self, git: &Git, start: &str, edited: impl IntoIterator<Item = &'a Vec<u8>>) {
        let known = self.known.sessions.entry(start.to_owned()).or_default();
        known.branch = git.branch();
        known.edited.extend(edited.into_iter().map(|path| shown(path)));
    }

    pub fn save(&self) -> Result {
        let unfinished = self.path.with_extension("new");
        let written =
            serde_json::to_vec(&self.known).map_err(io::Error::from).and_then(|json| fs::write(&unfinished, json));
        written.and_then(|()| fs::rename(&unfinished, &self.path)).map_err(Error::file("write", &self.path))
    }
}

pub fn keep_tree(git: &Git, tree: &str) -> Result {
    git.run(&["update-ref", &format!("refs/cairn/trees/{tree}"), tree])?;
    Ok(())
}
