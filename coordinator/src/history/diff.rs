//! Streams the changes between two workspaces.

use cairn_shared::Failure;
use cairn_shared::format::{Body, Entry, Kind, Link};
use cairn_shared::limits::MIB;
use cairn_shared::proto::v1::diff_checkpoints_response::Item;
use cairn_shared::proto::v1::{ChangeType, DiffCheckpointsResponse, FileChange};

use super::patch::{self, Blob};
use super::{describe, fetch, not_found};
use crate::checkpoint::{Change, Reader, Walk};
use crate::outlet::Pieces;

/// Small files are read together, up to this many or this much.
const WINDOW_FILES: usize = 512;
const WINDOW_BYTES: u64 = 4 * MIB as u64;

pub struct Side {
    pub reader: Reader,
    /// `None` is an empty workspace.
    pub workspace: Option<Entry>,
}

pub struct Diff {
    /// The older and the newer.
    readers: [Reader; 2],
    top: Change,
    pub summary_only: bool,
    pub include_git: bool,
}

impl Diff {
    /// Fails if neither side has `path`.
    pub async fn new(before: Side, after: Side, path: Vec<u8>) -> Result<Self, Failure> {
        let top = Change { before: before.find(&path).await?, after: after.find(&path).await?, path };
        if top.before.is_none() && top.after.is_none() {
            return Err(not_found(&top.path));
        }
        Ok(Self { readers: [before.reader, after.reader], top, summary_only: false, include_git: false })
    }

    pub async fn write(self, output: &mut Pieces<DiffCheckpointsResponse>) -> Result<(), Failure> {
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
                self.write_window(std::mem::take(&mut window), output).await?;
                bytes = 0;
            }
        }
        self.write_window(window, output).await
    }

    async fn write_window(
        &self,
        window: Vec<Change>,
        output: &mut Pieces<DiffCheckpointsResponse>,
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
            let kind = match (&before, &after) {
                (None, _) => ChangeType::Added,
                (_, None) => ChangeType::Deleted,
                _ => ChangeType::Modified,
            };
            let file = |side: &Option<Entry>| side.as_ref().map(|entry| describe(path.clone(), entry));
            let change =
                FileChange { path: path.clone(), r#type: kind.into(), before: file(&before), after: file(&after) };
            output.send(DiffCheckpointsResponse { item: Some(Item::Change(change)) }).await?;
            if !self.summary_only {
                patch::write(&path, Blob::of(before, older, &old)?, Blob::of(after, newer, &new)?, output).await?;
            }
        }
        Ok(())
    }
}

impl Side {
    async fn find(&self, path: &[u8]) -> Result<Option<Entry>, Failure> {
        match &self.workspace {
            Some(root) => self.reader.find(root, path).await,
            None => Ok(None),
        }
    }
}

fn sole_chunk(side: &Option<Entry>) -> Option<&Link> {
    side.as_ref()?.link().filter(|link| link.kind == Kind::Chunk)
}
