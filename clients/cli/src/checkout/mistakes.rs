//! Notices when `apply` or `send` is about to do what the user is unlikely to mean.

use std::collections::{BTreeSet, HashSet};
use std::fs;

use cairn_shared::Reason;

use super::Exchange;
use super::git::records;
use super::record::keep_tree;
use super::server::Download;
use super::writer::Edit;
use crate::error::{Error, Result};
use crate::files::{listed, shown};
use crate::text;

/// How the conflicts begin that `apply` leaves in the checkout, and that `send` leaves in the session.
const MARKER_IN_CHECKOUT: &str = "<<<<<<< cairn/yours";
const MARKER_IN_SESSION: &str = "<<<<<<< cairn/session";

impl Exchange {
    /// A repository that lacks the session's start may only be behind, so it is judged by its remotes or its files.
    pub(super) fn require_same_project(&self, download: &Download) -> Result {
        let Some(start) = &download.header.start else { return Ok(()) };
        if self.start_of(download).is_some() {
            return Ok(());
        }
        let url = start.repository.as_ref().map_or("", |revision| &revision.url);
        let name = url.trim_end_matches('/').trim_end_matches(".git").rsplit('/').next().unwrap_or_default();
        let mut earlier_files = download.files.iter().filter(|file| file.before.is_some()).peekable();
        let is_alike = match earlier_files.peek() {
            Some(_) => earlier_files.any(|file| self.git.path(&file.path).symlink_metadata().is_ok()),
            None => name.is_empty(),
        };
        if is_alike || (!name.is_empty() && self.git.text(&["remote", "--verbose"])?.contains(name)) {
            return Ok(());
        }
        let (session, here) = (text::session_of(&start.name), self.git.root.display());
        let message =
            format!("{session} seems to be of another project than {here}; run this in its checkout, or add --force");
        Err(Reason::GitFailed.because(message).into())
    }

    /// On another branch, all that was committed on the first would look deleted.
    pub(super) fn require_same_branch(&self, download: &Download) -> Result {
        let earlier = self.record.known.sessions.get(download.start_digest()).and_then(|known| known.branch.as_ref());
        let Some((branch, tip)) =
            earlier.and_then(|branch| Some((branch, self.git.resolve(&format!("refs/heads/{branch}"))?)))
        else {
            return Ok(());
        };
        if self.git.attempt(&["merge-base", "--is-ancestor", &tip, "HEAD"], b"")?.code == Some(0) {
            return Ok(());
        }
        let branch = text::one_line(branch);
        let message = format!(
            "the session goes with branch {branch}, and sending from here would undo its commits there; \
             switch to {branch}, or add --force"
        );
        Err(Reason::GitFailed.because(message).into())
    }

    pub(super) fn require_no_conflicts(&self) -> Result {
        let unmerged = self.git.run(&["diff-files", "-z", "--name-only", "--diff-filter=U"])?;
        unresolved("the checkout", records(&unmerged), "resolve them and `git add` them first")
    }

    /// The index does not know of every conflict that `apply` leaves.
    pub(super) fn require_no_new_markers(&self, base: &str, yours: &str) -> Result {
        let search = format!("-G^{MARKER_IN_CHECKOUT}");
        let marked = self.git.run(&["diff-tree", "-r", "-z", "--name-only", &search, base, yours])?;
        let still_marked = records(&marked).filter(|path| has_line(&self.git.path(path), MARKER_IN_CHECKOUT));
        unresolved("the checkout", still_marked, "resolve them first")
    }

    /// If the agent has thrown away uncommitted edits of the user's, as `git stash` does, applying that would take their
    /// only copy. This keeps one, and returns a warning that says how to get it.
    pub(super) fn keep_discarded_edits(&self, download: &Download, edits: &[Edit]) -> Result<Option<String>> {
        let Some(known) = self.record.known.sessions.get(download.start_digest()) else { return Ok(None) };
        let written: HashSet<_> = edits.iter().map(|edit| &edit.path).collect();
        let yours = download
            .files
            .iter()
            .filter(|file| written.contains(&file.path) && known.edited.contains(&shown(&file.path)));
        let versions: Vec<_> = yours.map(|file| (&file.path[..], file.after.as_ref())).collect();
        if versions.is_empty() {
            return Ok(None);
        }
        let git = &self.git;
        let committed = git.committed_tree(self.start_of(download).and_then(|start| start.commit).as_deref())?;
        let kept = git.differences(&committed, &git.tree_with(&committed, git.store(&versions)?)?)?;
        let kept: HashSet<_> = kept.iter().map(|difference| &difference.path[..]).collect();
        let discarded: Vec<_> = versions.iter().map(|(path, _)| *path).filter(|path| !kept.contains(path)).collect();
        if discarded.is_empty() {
            return Ok(None);
        }
        let tree = git.snapshot(&discarded.iter().copied().collect())?;
        keep_tree(git, &tree)?;
        Ok(Some(format!(
            "the agent has undone your own edits to {}; `git restore --source={tree:.12} PATH` brings one back",
            listed(discarded)
        )))
    }
}

pub fn require_resolved_in_session(edits: &[Edit]) -> Result {
    let is_marked = |edit: &&Edit| edit.new.as_ref().is_some_and(|(_, file)| has_line(file, MARKER_IN_SESSION));
    let marked = edits.iter().filter(is_marked).map(|edit| &edit.path[..]);
    unresolved("the session", marked, "nothing was changed, so have the agent resolve them and apply again")
}

fn has_line(file: &std::path::Path, wanted: &str) -> bool {
    let content = fs::read(file).unwrap_or_default();
    content.split(|byte| *byte == b'\n').any(|line| line.trim_ascii_end() == wanted.as_bytes())
}

fn unresolved<'a>(place: &str, paths: impl Iterator<Item = &'a [u8]>, remedy: &str) -> Result {
    let paths: BTreeSet<_> = paths.collect();
    if paths.is_empty() {
        return Ok(());
    }
    Err(Error::from(
        Reason::MergeConflict.because(format!("{place} still has conflicts in {}; {remedy}", listed(paths))),
    ))
}
