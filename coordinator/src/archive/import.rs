//! An archive as a checkpoint. File data streams through; only names and their metadata are held.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, Read};

use cairn_shared::Failure;
use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{
    Body, Chunking, ContentBuilder, Conversation, Digest, Kind, MAX_HEIGHT, Object, Roots, Sink, build_directory,
};
use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::BATCH_BYTES;
use tokio::sync::mpsc;

use super::conversation::{self, Description, Role, role};
use super::read::{self, ArchiveReader};
use super::tree::Tree;
use super::{Member, MemberKind, Room, invalid};
use crate::checkpoint::Upload;

const DESCRIPTION_BYTES: u64 = 64 << 10;

pub struct Imported {
    pub roots: Roots,
    pub conversation: Option<Conversation>,
    /// Files, links and pipes in the workspace, outside `.git`.
    pub files: u64,
}

/// Adds the archive's objects to `upload`. `source` is read on a thread that may block.
pub async fn import(
    source: impl Read + Send + 'static,
    exclusions: Exclusions,
    room: Room,
    upload: &mut Upload,
) -> Result<Imported, Failure> {
    let (sender, mut batches) = mpsc::channel(2);
    let reading = tokio::task::spawn_blocking(move || {
        let sink = Batcher { sender, batch: RefCell::default() };
        let importer = Importer {
            archive: ArchiveReader::new(source),
            sink: &sink,
            exclusions,
            room,
            workspace: Tree::new(super::export::now()),
            transcripts: HashMap::new(),
            description: None,
            files: 0,
        };
        let imported = importer.run()?;
        sink.flush().map_err(read::failure).map(|()| imported)
    });
    while let Some(batch) = batches.recv().await {
        upload.add(batch).await?;
    }
    reading.await?
}

struct Importer<'a, R> {
    archive: ArchiveReader<R>,
    sink: &'a Batcher,
    exclusions: Exclusions,
    room: Room,
    workspace: Tree,
    transcripts: HashMap<HarnessKind, Tree>,
    description: Option<Description>,
    files: u64,
}

impl<R: Read> Importer<'_, R> {
    fn run(mut self) -> Result<Imported, Failure> {
        while let Some(member) = self.archive.next()? {
            match role(&member.path) {
                Role::Workspace if self.is_excluded(&member) => {}
                Role::Passage | Role::Private => {}
                Role::Description => self.description = Some(self.read_description()?),
                role => self.add(&member, &role)?,
            }
        }
        self.archive.finish()?;
        build_directory(self.sink, Vec::new()).map_err(read::failure)?;
        let native = match &self.description {
            Some(description) => {
                let has_transcript = |tree: &Tree| {
                    let body = tree.body(description.transcript.as_bytes());
                    matches!(body, Some(Body::File(Some(content))) if content.hole_bytes == 0)
                };
                let tree = self.transcripts.remove(&description.harness).filter(has_transcript);
                self.workspace.remove_if_empty(conversation::CAIRN_FOLDER.as_bytes());
                tree.ok_or_else(|| broken_conversation("names a transcript that is not there"))?.build(self.sink)?
            }
            None if self.transcripts.is_empty() => Roots::empty_root(),
            None => return Err(broken_conversation("is missing")),
        };
        let roots = Roots { workspace: self.workspace.build(self.sink)?, home: Roots::empty_root(), native };
        Ok(Imported { roots, conversation: self.description.map(Into::into), files: self.files })
    }

    fn is_excluded(&self, member: &Member) -> bool {
        let Member { path, kind, .. } = member;
        // Anything deeper is refused anyway.
        let mut folder_ends = (0..path.len()).filter(|at| path[*at] == b'/').take(MAX_HEIGHT as usize);
        folder_ends.any(|end| self.exclusions.excludes(&path[..end], true))
            || (!path.is_empty() && self.exclusions.excludes(path, *kind == MemberKind::Folder))
    }

    fn add(&mut self, member: &Member, role: &Role<'_>) -> Result<(), Failure> {
        self.room.take(&member.kind, role)?;
        let (tree, path, chunking) = match *role {
            Role::Transcript(harness, path) => (
                self.transcripts.entry(harness).or_insert_with(|| Tree::new(member.mtime)),
                path,
                Chunking::TRANSCRIPTS,
            ),
            _ => {
                let is_git = super::steps(&member.path).any(|name| name == b".git");
                self.files += u64::from(member.kind != MemberKind::Folder && !is_git);
                (&mut self.workspace, &member.path[..], Chunking::FILES)
            }
        };
        match &member.kind {
            MemberKind::Folder => tree.add_folder(path, member),
            MemberKind::File { size, runs } => {
                let (mut content, mut offset) = (ContentBuilder::new(self.sink, chunking), 0);
                for run in runs {
                    content.hole(run.start - offset);
                    content.data(&mut self.archive, run.end - run.start).map_err(read::failure)?;
                    offset = run.end;
                }
                content.hole(size - offset);
                tree.add_inode(path, member, Body::File(content.finish().map_err(read::failure)?))
            }
            // Linux gives every symbolic link this mode.
            MemberKind::Symlink(target) => {
                tree.add_inode(path, &Member { mode: 0o777, ..member.clone() }, Body::Symlink(target.clone()))
            }
            MemberKind::Fifo => tree.add_inode(path, member, Body::Fifo),
            MemberKind::HardLink(target) => match (role, conversation::role(target)) {
                (Role::Transcript(..), Role::Transcript(_, target)) => tree.add_hard_link(path, target),
                _ => tree.add_hard_link(path, target),
            },
        }?;
        self.room.check_entries(self.transcripts.values().chain([&self.workspace]).map(Tree::folder_count).sum())
    }

    fn read_description(&mut self) -> Result<Description, Failure> {
        let mut json = Vec::new();
        self.archive.by_ref().take(DESCRIPTION_BYTES).read_to_end(&mut json).map_err(read::failure)?;
        let description = serde_json::from_slice(&json).ok().filter(Description::is_plain);
        description.ok_or_else(|| broken_conversation("is not as an export wrote it"))
    }
}

fn broken_conversation(fault: &str) -> Failure {
    let (file, folder) = (conversation::DESCRIPTION, conversation::FOLDER);
    invalid(format!("{file} {fault}; export again, or remove {folder} to import the files alone"))
}

struct Batcher {
    sender: mpsc::Sender<Vec<Object>>,
    /// With its size.
    batch: RefCell<(Vec<Object>, usize)>,
}

impl Batcher {
    fn flush(&self) -> io::Result<()> {
        let gone = |_| io::Error::other(Failure::internal("the import was abandoned"));
        self.sender.blocking_send(self.batch.take().0).map_err(gone)
    }
}

impl Sink for Batcher {
    fn put(&self, kind: Kind, digest: Digest, content: &[u8]) -> io::Result<()> {
        let object = Object::seal(kind, digest, content);
        let is_full = {
            let (objects, bytes) = &mut *self.batch.borrow_mut();
            *bytes += object.wire_bytes();
            objects.push(object);
            *bytes >= BATCH_BYTES
        };
        if is_full { self.flush() } else { Ok(()) }
    }
}
