//! Streams the changes between two workspaces.

mod binary;
pub(super) mod blob;
pub(super) mod patch;

use cairn_shared::Failure;
use cairn_shared::format::{Body, Entry, Kind, Link};
use cairn_shared::limits::MIB;

use self::blob::Blob;
use super::content::fetch;
use super::git::GitView;
use super::lookup::not_found;
use crate::storage::{Change, Reader, Walk};
use crate::support::reply::ReplyWriter;

/// Small files are read together, up to this many or this much.
pub(super) const WINDOW_FILES: usize = 512;
pub(super) const WINDOW_BYTES: u64 = 4 * MIB as u64;

pub struct Side {
    pub reader: Reader,
    /// The workspace's root. `None` stands for an empty workspace.
    pub workspace: Option<Entry>,
}

pub struct Diff {
    /// Readers for the older side and the newer side.
    readers: [Reader; 2],
    top: Change,
    /// The same two sides, for saying which files git ignores.
    views: [GitView; 2],
    pub summary_only: bool,
    pub include_git: bool,
}

impl Diff {
    /// Prepares to compare what is at `path` on the two sides. Fails if neither has it.
    pub async fn new(before: Side, after: Side, path: Vec<u8>) -> Result<Self, Failure> {
        let top = Change { before: before.find(&path).await?, after: after.find(&path).await?, path };
        if top.before.is_none() && top.after.is_none() {
            return Err(not_found(&top.path));
        }
        let views = [
            GitView::new(&before.reader, before.workspace).await?,
            GitView::new(&after.reader, after.workspace).await?,
        ];
        Ok(Self { readers: [before.reader, after.reader], top, views, summary_only: false, include_git: false })
    }

    /// For each file that changed, sends the message that `announce` makes of it and of whether git ignores it, and
    /// then its patch.
    pub async fn write<M>(
        mut self,
        output: &mut ReplyWriter<M>,
        announce: fn(&Change, bool) -> M,
    ) -> Result<(), Failure> {
        let (Change { path, before, after }, [older, newer]) = (&self.top, &self.readers);
        let mut walk = Walk::new((older, before.as_ref()), (newer, after.as_ref()), path);
        let (mut window, mut bytes) = (Vec::from_iter(Some(self.top.clone()).filter(Change::alters_a_file)), 0);
        while let Some(change) = walk.next().await? {
            if change.is_git_folder() && !self.include_git {
                walk.skip_inside();
            } else if change.alters_a_file() {
                let chunks = [&change.before, &change.after].into_iter().filter_map(sole_chunk);
                bytes += chunks.map(|chunk| chunk.data_bytes).sum::<u64>() + change.path.len() as u64;
                window.push(change);
            }
            if window.len() >= WINDOW_FILES || bytes >= WINDOW_BYTES {
                self.write_window(std::mem::take(&mut window), output, announce).await?;
                bytes = 0;
            }
        }
        self.write_window(window, output, announce).await
    }

    async fn write_window<M>(
        &mut self,
        window: Vec<Change>,
        output: &mut ReplyWriter<M>,
        announce: fn(&Change, bool) -> M,
    ) -> Result<(), Failure> {
        let digests = |side: fn(&Change) -> &Option<Entry>| -> Vec<_> {
            let chunks = window.iter().filter(|_| !self.summary_only).map(side).filter_map(sole_chunk);
            chunks.map(|chunk| chunk.digest).collect()
        };
        let [older, newer] = &self.readers;
        let (old, new) = (digests(|change| &change.before), digests(|change| &change.after));
        let (old, new) = tokio::try_join!(fetch(older, old.into_iter()), fetch(newer, new.into_iter()))?;
        for Change { path, before, after } in window {
            let [before, after] = [before, after].map(|side| side.filter(|it| !matches!(it.body, Body::Directory(_))));
            let change = Change { path, before, after };
            // This is only a remark, so rules that cannot be read or matched do not fail the diff.
            let is_seen =
                self.views[usize::from(change.after.is_some())].sees(&change.path, false).await.unwrap_or(true);
            output.send(announce(&change, !is_seen)).await?;
            let Change { path, before, after } = change;
            if !self.summary_only {
                patch::write(&path, Blob::of(before, older, &old)?, Blob::of(after, newer, &new)?, output).await?;
            }
        }
        Ok(())
    }
}

impl Side {
    pub(super) async fn find(&self, path: &[u8]) -> Result<Option<Entry>, Failure> {
        match &self.workspace {
            Some(root) => Ok(self.reader.find(root, path).await?),
            None => Ok(None),
        }
    }
}

pub(super) fn sole_chunk(side: &Option<Entry>) -> Option<&Link> {
    side.as_ref()?.link().filter(|link| link.kind == Kind::Chunk)
}
