//! `cairn apply`: merges a session's changes into the working tree.
//!
//! If the user has touched none of the changed files, they are simply written. Otherwise git merges three trees. Either
//! way, git has finished before the first file changes, so nothing that the agent wrote can steer it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;

use cairn_client::v1::{Checkpoint, DiffFormat};
use cairn_shared::Reason;
use serde_json::json;
use tempfile::TempDir;

use super::Exchange;
use super::git::{records, scratch_error, terminated};
use super::guard::{Barred, folders_of};
use super::mistakes::require_resolved_in_session;
use super::record::{Sent, Start};
use super::server::{ChangedFile, Download, Mode, Version};
use super::trees::{Difference, Merge};
use super::writer::Edit;
use crate::error::{Error, Result};
use crate::files::{listed, shown};
use crate::text;

const SEARCHED_COMMITS: &str = "--max-count=200";

/// The last point at which a session and this checkout met.
pub enum Meeting {
    Start,
    Applied(Checkpoint),
    Sent(Checkpoint, Sent),
}

impl Exchange {
    pub fn apply(mut self, reference: &str, all: bool, force: bool) -> Result {
        let checkpoint = self.server.checkpoint(reference)?;
        let (meeting, history) = if all {
            (Meeting::Start, self.server.history(&checkpoint, |_| false)?)
        } else {
            self.last_meeting(&checkpoint)?
        };
        let since = match &meeting {
            Meeting::Start => None,
            Meeting::Applied(since) | Meeting::Sent(since, _) => Some(since),
        };
        let mut download =
            self.server.download(&checkpoint, since, DiffFormat::Contents).map_err(|error| match error {
                error if error.is(Reason::CheckpointExpired) && !checkpoint.expired => {
                    error.with_remedy("or bring everything with --all")
                }
                error => error,
            })?;
        if !force {
            self.require_same_project(&download)?;
        }
        let mut barred = self.git.barred(download.files.iter().map(|file| &file.path[..]))?;
        download.files.retain(|file| !barred.contains_key(&file.path));

        let staging = TempDir::new().map_err(scratch_error)?;
        let (edits, merge) = match self.plain_edits(&download).filter(|_| !matches!(meeting, Meeting::Sent(..))) {
            Some(edits) => (edits, None),
            None => self
                .merged_edits(&download, &meeting, &mut barred, &staging)
                .map(|(edits, merge)| (edits, Some(merge)))?,
        };
        if let Some(obstacle) = self.git.obstacle(&edits) {
            let message = format!(
                "{} is in the way, and git does not track it; nothing was changed, so move it and apply again",
                shown(&obstacle)
            );
            return Err(Reason::FileError.because(message).into());
        }
        require_resolved_in_session(&edits)?;
        let warning = self.keep_discarded_edits(&download, &edits)?;
        merge.as_ref().map_or(Ok(()), |merge| self.mark_conflicts(merge))?;
        self.git.write(&edits)?;
        warning.inspect(|warning| self.output.warn(warning));

        let start = download.start_digest();
        self.record.meet(&self.git, start, []);
        let reached =
            history.into_iter().map(|checkpoint| checkpoint.manifest_digest).take_while(|digest| digest != start);
        let is_news =
            reached.map(|digest| self.record.known.applied.insert(digest)).fold(false, |any, is_new| any | is_new);
        self.record.save()?;
        let conflicts = merge.map(|merge| merge.conflicts()).unwrap_or_default();
        self.report_applied(&checkpoint, &download, &edits, &conflicts, &barred, is_news || all)
    }

    /// Also returns the checkpoints from `checkpoint` back to that point.
    pub(super) fn last_meeting(&self, checkpoint: &Checkpoint) -> Result<(Meeting, Vec<Checkpoint>)> {
        let known = &self.record.known;
        // The commits of `apply --branch` and `publish` name their checkpoints. Before the first commit there is no log.
        let trailers = "--format=%(trailers:key=Cairn-Checkpoint,valueonly)";
        let committed = self.git.text(&["log", SEARCHED_COMMITS, "--no-show-signature", trailers]).unwrap_or_default();
        let has = |digest: &String| known.applied.contains(digest) || committed.contains(digest);
        let meeting_at = |checkpoint: &Checkpoint| match known.sent.get(&checkpoint.manifest_digest) {
            _ if has(&checkpoint.manifest_digest) => Some(Meeting::Applied(checkpoint.clone())),
            sent => Some(Meeting::Sent(checkpoint.clone(), sent?.clone())),
        };
        let history = self.server.history(checkpoint, |checkpoint| meeting_at(checkpoint).is_some())?;
        Ok((history.last().and_then(meeting_at).unwrap_or(Meeting::Start), history))
    }

    /// What the session began with, if this repository has that.
    pub(super) fn start_of(&self, download: &Download) -> Option<Start> {
        let start = download.header.start.as_ref()?;
        self.record.known.starts.get(&start.manifest_digest).cloned().or_else(|| {
            let commit = self.git.resolve(&format!("{}^{{commit}}", start.repository.as_ref()?.commit))?;
            Some(Start { tree: self.git.resolve(&format!("{commit}^{{tree}}"))?, commit: Some(commit) })
        })
    }

    /// `tree`, with one side of each downloaded change.
    pub(super) fn tree_with_side(
        &self,
        tree: &str,
        download: &Download,
        side: fn(&ChangedFile) -> Option<&Version>,
    ) -> Result<String> {
        let versions: Vec<_> = download.files.iter().map(|file| (&file.path[..], side(file))).collect();
        Ok(self.git.tree_with(tree, self.git.store(&versions)?)?)
    }

    /// The changes as they are, if each of their files is still as the session found it.
    fn plain_edits(&self, download: &Download) -> Option<Vec<Edit>> {
        let edit = |file: &ChangedFile| {
            let new = file.after.as_ref().map(|after| (after.mode, after.content.clone()));
            file.before.as_ref().is_none_or(|before| self.holds(&file.path, before)).then(|| Edit {
                path: file.path.clone(),
                is_added: file.before.is_none(),
                new,
            })
        };
        download.files.iter().map(edit).collect::<Option<Vec<_>>>().filter(|edits| self.git.obstacle(edits).is_none())
    }

    fn holds(&self, path: &[u8], version: &Version) -> bool {
        let file = self.git.path(path);
        let content = match (file.symlink_metadata(), version.mode) {
            _ if folders_of(path).any(|folder| self.git.path(folder).is_symlink()) => None,
            (Ok(_), Mode::Link) => fs::read_link(&file).ok().map(|target| target.into_os_string().into_encoded_bytes()),
            (Ok(found), mode)
                if found.is_file() && (found.permissions().mode() & 0o100 != 0) == (mode == Mode::Executable) =>
            {
                fs::read(&file).ok()
            }
            _ => None,
        };
        content.is_some() && content == fs::read(&version.content).ok()
    }

    fn merged_edits(
        &self,
        download: &Download,
        meeting: &Meeting,
        barred: &mut BTreeMap<Vec<u8>, Barred>,
        staging: &TempDir,
    ) -> Result<(Vec<Edit>, Merge)> {
        let git = &self.git;
        self.require_no_conflicts()?;
        let (base, session) = match meeting {
            Meeting::Sent(_, sent) => (sent.checkout_tree.clone(), sent.session_tree.clone()),
            // The other files are the same on both of these sides, and serve only to find what the user has renamed.
            _ => {
                let others = self.start_of(download).map(|start| start.tree).or_else(|| git.resolve("HEAD^{tree}"));
                let others = others.map_or_else(|| git.committed_tree(None), Ok)?;
                (self.tree_with_side(&others, download, |file| file.before.as_ref())?, others)
            }
        };
        let session = self.tree_with_side(&session, download, |file| file.after.as_ref())?;
        let changed = git.differences(&base, &session)?;
        let yours = git.snapshot(&changed.iter().map(|difference| &difference.path[..]).collect())?;
        let mut merge = git.merge(&base, (&yours, "yours"), (&session, "session"))?;

        let differences = git.differences(&yours, &merge.tree)?;
        barred.extend(git.barred(differences.iter().map(|difference| &difference.path[..]))?);
        merge.stages.retain(|(_, path)| !barred.contains_key(path));
        let mut edits = Vec::new();
        for Difference { path, before, after } in
            differences.into_iter().filter(|difference| !barred.contains_key(&difference.path))
        {
            let staged = staging.path().join(edits.len().to_string());
            if let Some((mode, blob)) = &after {
                fs::write(&staged, git.checked_out(&path, *mode, blob)?).map_err(scratch_error)?;
            }
            edits.push(Edit { path, is_added: before.is_none(), new: after.map(|(mode, _)| (mode, staged)) });
        }
        Ok((edits, merge))
    }

    /// Puts each side of the conflicts in the index, for `git status` and merge tools. A file of which the user has staged
    /// one version and kept another is left as it is there, since the staged one would be lost.
    fn mark_conflicts(&self, merge: &Merge) -> Result {
        if merge.stages.is_empty() {
            return Ok(());
        }
        let staged = self.git.run(&["diff", "--cached", "-z", "--name-only", "--no-renames"])?;
        let unstaged = self.git.run(&["diff", "-z", "--name-only", "--no-renames"])?;
        let twice: HashSet<_> = &records(&staged).collect::<HashSet<_>>() & &records(&unstaged).collect();
        let stages: Vec<_> = merge.stages.iter().filter(|(_, path)| !twice.contains(&path[..])).collect();
        let removals =
            stages.iter().map(|(_, path)| [format!("0 {}\t", "0".repeat(merge.tree.len())).as_bytes(), path].concat());
        self.git.feed(
            &["update-index", "-z", "--index-info"],
            &terminated(removals.chain(stages.iter().map(|(line, _)| line.clone()))),
        )?;
        Ok(())
    }

    fn report_applied(
        &self,
        checkpoint: &Checkpoint,
        download: &Download,
        edits: &[Edit],
        conflicts: &BTreeSet<Vec<u8>>,
        barred: &BTreeMap<Vec<u8>, Barred>,
        is_news: bool,
    ) -> Result {
        let (output, turn, session) =
            (self.output, text::reference(&checkpoint.name), text::session_of(&checkpoint.name));
        self.warn_of_left_out(download, barred);
        if output.json {
            let changed: Vec<_> = edits.iter().map(|edit| shown(&edit.path)).collect();
            let (conflicts, left_out): (Vec<_>, Vec<_>) =
                (conflicts.iter().map(|path| shown(path)).collect(), barred.keys().map(|path| shown(path)).collect());
            output.value(&json!({ "checkpoint": checkpoint.name, "changed": changed, "conflicts": conflicts, "left_out": left_out }))?;
        }
        if !conflicts.is_empty() {
            let message = format!(
                "applied {turn}, with conflicts in {}; resolve them as after any merge, and `git add` them",
                listed(conflicts)
            );
            return Err(Error::from(Reason::MergeConflict.because(message)));
        }
        match edits.len() {
            0 if is_news => output.succeeded(
                &format!("this checkout already has all of {turn}"),
                "`cairn run --continue PROMPT` goes on",
            ),
            0 => output.succeeded(
                &format!("{turn} has nothing that was not applied before"),
                &format!("`cairn apply {session} --all` brings all of it again"),
            ),
            count => output.succeeded(
                &format!(
                    "applied {turn} to {}: {}",
                    text::count(count as i64, "file"),
                    listed(edits.iter().map(|edit| &edit.path))
                ),
                &format!(
                    "`git status` shows them, uncommitted; `cairn send {session}` takes your own edits to the agent"
                ),
            ),
        }
        Ok(())
    }

    pub(super) fn warn_of_left_out(&self, download: &Download, barred: &BTreeMap<Vec<u8>, Barred>) {
        for (reason, why) in [
            (Barred::Ignored, "what git ignores here"),
            (Barred::NotThisRepositorys, "what is in a git folder or another repository"),
        ] {
            let nested = download.header.nested_repositories.iter().filter(|_| reason == Barred::NotThisRepositorys);
            let paths: Vec<_> =
                barred.iter().filter(|(_, found)| **found == reason).map(|(path, _)| path).chain(nested).collect();
            if !paths.is_empty() {
                self.output.warn(&format!("left out {why}: {}", listed(paths)));
            }
        }
    }
}
