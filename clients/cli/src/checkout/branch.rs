//! `cairn apply --branch`: commits a session's files to a branch, which starts where the session did.

use cairn_shared::Reason;
use serde_json::json;

use super::Exchange;
use super::send::SessionTree;
use crate::error::{Error, Result};
use crate::text;

impl Exchange {
    pub fn commit_to_branch(mut self, reference: &str, branch: &str) -> Result {
        let (git, name) = (&self.git, format!("refs/heads/{branch}"));
        if branch.starts_with('-') || git.run(&["check-ref-format", &name]).is_err() {
            return Err(Error::Misuse(format!("git does not allow a branch named {branch:?}")));
        }
        let checkpoint = self.server.checkpoint(reference)?;
        let SessionTree { tree, start, download } = self.tree_of(&checkpoint)?;
        // A branch is moved only from where an earlier `apply` of the same session left it.
        let (key, tip) = (format!("{} {branch}", download.start_digest()), git.resolve(&name));
        if tip.is_some() {
            let is_checked_out = !git.text(&["for-each-ref", "--format=%(worktreepath)", &name])?.is_empty();
            if is_checked_out || self.record.known.branches.get(&key) != tip.as_ref() {
                let message = format!(
                    "branch {branch} is checked out, or has other work; name a new one, or run `cairn apply` on it without --branch"
                );
                return Err(Reason::GitFailed.because(message).into());
            }
        }
        let changed = git.differences(&start.tree, &tree)?;
        let barred = git.barred(changed.iter().map(|difference| &difference.path[..]))?;
        let allowed = changed.into_iter().filter(|difference| !barred.contains_key(&difference.path));
        let tree =
            git.tree_with(&start.tree, allowed.map(|difference| (difference.path, difference.after)).collect())?;

        let (turn, session) = (text::reference(&checkpoint.name), text::session_of(&checkpoint.name));
        let parent = match &tip {
            Some(tip) => tip.clone(),
            None => self.commit(
                start.commit.as_deref(),
                &start.tree,
                &format!("Add what was uncommitted when {session} began"),
            )?,
        };
        let commit = self.commit(
            Some(&parent),
            &tree,
            &format!("Add the work of {turn}\n\nCairn-Checkpoint: {turn} {}", checkpoint.manifest_digest),
        )?;
        git.run(&["update-ref", "-m", "cairn apply", &name, &commit, tip.as_deref().unwrap_or_default()])?;
        self.record.known.branches.insert(key, commit.clone());
        self.record.save()?;

        self.warn_of_left_out(&download, &barred);
        self.output.succeeded(
            &format!("branch {branch} has {turn}, at {commit:.10}; your files are as they were"),
            &format!("`git switch {branch}` or `git merge {branch}`, once your own edits are committed or stashed"),
        );
        if self.output.json {
            self.output.value(&json!({ "checkpoint": checkpoint.name, "branch": branch, "commit": commit }))
        } else {
            Ok(())
        }
    }

    /// Returns `parent` itself if it has that tree.
    fn commit(&self, parent: Option<&str>, tree: &str, message: &str) -> Result<String> {
        Ok(match parent {
            Some(parent) if self.git.resolve(&format!("{parent}^{{tree}}")).as_deref() == Some(tree) => {
                parent.to_owned()
            }
            Some(parent) => self.git.text(&["commit-tree", "-p", parent, "-m", message, tree])?,
            None => self.git.text(&["commit-tree", "-m", message, tree])?,
        })
    }
}
