//! `cairn send`: merges the checkout's new edits into a session.
//!
//! The merge is done here, on a tree of the session's files that is made from what is known of them. A visit then
//! applies the result as a patch, so only the edits travel.

use std::collections::{BTreeSet, HashSet};

use cairn_client::required;
use cairn_client::v1::{Checkpoint, DiffFormat, VisitRequest, VisitStart, visit_request, visit_response};
use cairn_shared::Reason;
use cairn_shared::limits::MIB;
use serde_json::json;

use super::apply::Meeting;
use super::guard::Barred;
use super::record::{Sent, Start, keep_tree};
use super::server::{Download, Mode, exclusions};
use super::trees::Entry;
use super::{Exchange, is_excluded};
use crate::error::{Error, Result};
use crate::files::{listed, shown};
use crate::text;

/// A checkpoint's files as a tree in this repository.
pub struct SessionTree {
    pub tree: String,
    pub start: Start,
    pub download: Download,
}

impl Exchange {
    pub fn send(mut self, session: &str, force: bool) -> Result {
        let (git, head) = (&self.git, self.server.checkpoint(session)?);
        let session = text::session_of(&head.name);
        self.require_no_conflicts()?;
        let theirs = self.tree_of(&head)?;
        if !force {
            self.require_same_branch(&theirs.download)?;
        }
        let base = match self.last_meeting(&head)?.0 {
            Meeting::Start => theirs.start.tree.clone(),
            Meeting::Applied(applied) if applied.name == head.name => theirs.tree.clone(),
            Meeting::Applied(applied) => self.tree_of(&applied)?.tree,
            Meeting::Sent(_, sent) => sent.checkout_tree,
        };
        let edits = self.edits_since(&base, session)?;
        let edited: Vec<_> = edits.iter().map(|(path, _)| path.clone()).collect();
        let yours = git.tree_with(&base, edits)?;
        self.require_no_new_markers(&base, &yours)?;
        let merge = git.merge(&base, (&theirs.tree, "session"), (&yours, "yours"))?;
        let changed: Vec<_> =
            git.differences(&theirs.tree, &merge.tree)?.into_iter().map(|difference| difference.path).collect();

        let mut kept = head.clone();
        if !changed.is_empty() {
            let patch = git.run(&[
                "diff-tree",
                "-r",
                "--patch",
                "--binary",
                "--find-renames",
                "--ignore-submodules=all",
                &theirs.tree,
                &merge.tree,
            ])?;
            let spinner = self.output.spinner("sending");
            kept = self.server.runtime.block_on(self.apply_in_visit(&head, &patch))?;
            drop(spinner);
        }
        // The session may have the edits already, from a `send` whose reply was lost. They count as sent all the same,
        // or the next edit to those lines would conflict with them.
        let conflicts = merge.conflicts();
        if !changed.is_empty() || (!edited.is_empty() && conflicts.is_empty()) {
            keep_tree(git, &yours)?;
            keep_tree(git, &merge.tree)?;
            self.record
                .known
                .sent
                .insert(kept.manifest_digest.clone(), Sent { checkout_tree: yours, session_tree: merge.tree.clone() });
            self.record.meet(git, theirs.download.start_digest(), &edited);
            self.record.save()?;
        }

        let turn = text::reference(&kept.name);
        if self.output.json {
            let (changed, conflicts): (Vec<_>, Vec<_>) =
                (changed.iter().map(|path| shown(path)).collect(), conflicts.iter().map(|path| shown(path)).collect());
            self.output.value(&json!({ "checkpoint": kept.name, "changed": changed, "conflicts": conflicts }))?;
        }
        // A conflict in a binary file, or with a deletion, cannot be marked in the file.
        let (marked, unsent): (Vec<_>, Vec<_>) = conflicts.iter().partition(|path| changed.contains(path));
        let mut problems = Vec::new();
        if !marked.is_empty() {
            let remedy = format!("have the agent resolve them, with `cairn run --session {session} PROMPT`");
            problems.push(format!("sent as {turn}, with conflicts there in {}; {remedy}", listed(marked)));
        }
        if !unsent.is_empty() {
            let remedy = "tell the agent which you want, and give it yours with --attach";
            problems.push(format!("{turn} keeps its own {}, which you have both changed; {remedy}", listed(unsent)));
        }
        if !problems.is_empty() {
            return Err(Reason::MergeConflict.because(problems.join(". ")).into());
        }
        let done = match changed.len() {
            0 => format!("{turn} already has all of your edits"),
            count => format!("sent {} as {turn}: {}", text::count(count as i64, "file"), listed(&changed)),
        };
        self.output.succeeded(&done, &format!("`cairn run --session {session} PROMPT` goes on from there"));
        Ok(())
    }

    /// What the user has changed since the tree `base`, as far as the session can take it.
    fn edits_since(&self, base: &str, session: &str) -> Result<Vec<Entry>> {
        let git = &self.git;
        let mut edits = git.differences(base, &git.snapshot(&HashSet::new())?)?;
        // Git shows neither what `apply` left out, nor what it wrote to a file or a mode that git is told to overlook.
        let barred = git.barred(edits.iter().filter(|edit| edit.after.is_none()).map(|edit| &edit.path[..]))?;
        let hidden: HashSet<_> = git.hidden_files()?.into_iter().collect();
        if git.text(&["config", "--bool", "--get", "core.fileMode"]).is_ok_and(|value| value == "false") {
            for edit in &mut edits {
                if let (Some((old, _)), Some((new, _))) = (&edit.before, &mut edit.after)
                    && ![*old, *new].contains(&Mode::Link)
                {
                    *new = *old;
                }
            }
        }
        edits.retain(|edit| {
            edit.before != edit.after && !barred.contains_key(&edit.path) && !hidden.contains(&edit.path)
        });

        let exclusions = self.server.runtime.block_on(exclusions(&self.server.client, session))?;
        let paths = || edits.iter().map(|edit| &edit.path[..]);
        let excluded: BTreeSet<_> = paths().filter(|path| is_excluded(&exclusions, path)).map(Vec::from).collect();
        let filtered = git.with_attribute(paths(), &["filter"])?;
        for (what, paths) in
            [("the agent excludes", &excluded), ("git passes through a filter, such as LFS", &filtered)]
        {
            if !paths.is_empty() {
                self.output.warn(&format!("left out what {what}: {}; --attach sends a file", listed(paths)));
            }
        }
        edits.retain(|edit| !excluded.contains(&edit.path) && !filtered.contains(&edit.path));
        Ok(edits.into_iter().map(|edit| (edit.path, edit.after)).collect())
    }

    /// It begins with the tree of the last `send` that led to the checkpoint, or else of the session's start.
    pub(super) fn tree_of(&self, checkpoint: &Checkpoint) -> Result<SessionTree> {
        let sent = |checkpoint: &Checkpoint| self.record.known.sent.get(&checkpoint.manifest_digest);
        let history = self
            .server
            .history(checkpoint, |checkpoint| self.record.known.sent.is_empty() || sent(checkpoint).is_some())?;
        let since = history.last().filter(|since| sent(since).is_some() && !since.expired);
        let mut download = self.server.download(checkpoint, since, DiffFormat::NewerContents)?;
        let start = self.start_of(&download).ok_or_else(|| unknown_start(checkpoint))?;
        let barred = self.git.barred(download.files.iter().map(|file| &file.path[..]))?;
        download.files.retain(|file| barred.get(&file.path) != Some(&Barred::NotThisRepositorys));
        let earlier = since.and_then(sent).map_or(&start.tree, |sent| &sent.session_tree);
        Ok(SessionTree { tree: self.tree_with_side(earlier, &download, |file| file.after.as_ref())?, start, download })
    }

    async fn apply_in_visit(&self, head: &Checkpoint, patch: &[u8]) -> Result<Checkpoint> {
        let command = ["git", "apply", "--whitespace=nowarn"].map(str::to_owned).into();
        let start =
            VisitStart { checkpoint: head.name.clone(), command, terminal: None, keep: true, skip_start_script: true };
        let pieces = patch.chunks(MIB / 2).map(|piece| visit_request::Item::Input(piece.to_vec()));
        let requests: Vec<_> = [visit_request::Item::Start(start)]
            .into_iter()
            .chain(pieces)
            .map(|item| VisitRequest { item: Some(item) })
            .collect();
        let mut replies = self.server.client.visits().visit(tokio_stream::iter(requests)).await?.into_inner();
        let mut errors = Vec::new();
        loop {
            match required(replies.message().await?)?.item {
                Some(visit_response::Item::ErrorOutput(data)) if errors.len() < MIB => errors.extend(data),
                Some(visit_response::Item::End(end)) => {
                    return match (end.checkpoint, end.conflict) {
                        (_, Some(conflict)) => Err(Error::Failed(conflict).with_remedy("send again once it is idle")),
                        (Some(kept), None) if end.exit_code == 0 => Ok(kept),
                        _ => {
                            let said = String::from_utf8_lossy(&errors);
                            let message = format!(
                                "the session did not take the edits: {:.2000}; move those files away there, or start a new session",
                                said.trim()
                            );
                            Err(Reason::GitFailed.because(message).into())
                        }
                    };
                }
                _ => {}
            }
        }
    }
}

fn unknown_start(checkpoint: &Checkpoint) -> Error {
    let remedy = match checkpoint.repository.as_ref().filter(|revision| !revision.commit.is_empty()) {
        Some(revision) => {
            format!("`git fetch` commit {:.12} of {} first", revision.commit, text::one_line(&revision.url))
        }
        None => "use the checkout in which `cairn run --here` started it".to_owned(),
    };
    Reason::GitFailed
        .because(format!("this repository lacks what {} began with; {remedy}", text::session_of(&checkpoint.name)))
        .into()
}
