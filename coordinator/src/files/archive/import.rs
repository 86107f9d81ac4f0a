//! Reads a tar archive into a checkpoint. File data streams through, and only names and metadata stay in memory.

use std::collections::{HashMap, HashSet};

use cairn_shared::Failure;
use cairn_shared::archive::conversation::{DescribedRepository, Description, Role, role};
use cairn_shared::archive::{ArchiveReader, Member, MemberKind, conversation, failure, invalid, quoted};
use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{
    Body, Chunking, ContentBuilder, Conversation, Digest, Kind, MAX_HEIGHT, Roots, build_directory,
};
use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::{LISTED_ITEM_BYTES, LISTED_ITEMS};
use tokio::io::{AsyncBufRead, BufReader, DuplexStream};
use tokio::sync::mpsc;

use super::ImportLimits;
use super::batcher::Batcher;
use super::compression::decompress;
use super::tree::Tree;
use crate::model::repository::RepositoryRequest;
use crate::storage::Upload;
use crate::support::compute::ARCHIVES;

const DESCRIPTION_BYTES: u64 = 64 << 10;
/// The buffer between the decompressor and the tar reader. The import yields its thread each time this is emptied.
const PIPE_BYTES: usize = 2 << 20;
/// The most that a path's length times the exclusion patterns' length may be. Matching can take time in proportion.
const MATCH_COST: usize = 1 << 26;

pub struct Imported {
    pub roots: Roots,
    pub conversation: Option<Conversation>,
    /// The repository that the conversation's session had, unchecked.
    pub repository: Option<RepositoryRequest>,
    /// Files, links and pipes in the workspace, outside `.git`.
    pub files: u64,
    /// The first few devices, which a checkpoint cannot hold.
    pub skipped_paths: Vec<Vec<u8>>,
}

/// Adds the archive's objects to `upload`. It occupies no thread while it waits for `source`.
pub async fn import(
    source: impl AsyncBufRead + Send + Unpin + 'static,
    exclusions: Exclusions,
    limits: ImportLimits,
    upload: &mut Upload,
) -> Result<Imported, Failure> {
    let (sender, mut batches) = mpsc::channel(2);
    let read = async move {
        let (sink, (writer, tar)) = (Batcher::new(sender), tokio::io::duplex(PIPE_BYTES));
        let decompressing = decompress(source, writer, limits.most_archive_bytes());
        let importer = Importer {
            archive: ArchiveReader::new(BufReader::with_capacity(64 << 10, tar)),
            sink: &sink,
            exclusions,
            limits,
            workspace: Tree::new(super::export::now()),
            transcripts: HashMap::new(),
            description: None,
            files: 0,
            devices: HashSet::new(),
            skipped_paths: Vec::new(),
        };
        let ((), imported) = tokio::try_join!(decompressing, importer.run())?;
        sink.flush().await.map(|()| imported)
    };
    let store = async {
        while let Some(batch) = batches.recv().await {
            upload.add(batch).await?;
        }
        Ok(())
    };
    tokio::try_join!(async { ARCHIVES.drive(read).await? }, store).map(|(imported, ())| imported)
}

struct Importer<'a> {
    archive: ArchiveReader<BufReader<DuplexStream>>,
    sink: &'a Batcher,
    exclusions: Exclusions,
    limits: ImportLimits,
    workspace: Tree,
    transcripts: HashMap<HarnessKind, Tree>,
    description: Option<Description>,
    files: u64,
    /// The digests of the paths of skipped devices, so that hard links to them are skipped too.
    devices: HashSet<Digest>,
    skipped_paths: Vec<Vec<u8>>,
}

impl Importer<'_> {
    async fn run(mut self) -> Result<Imported, Failure> {
        while let Some(member) = self.archive.next().await? {
            match role(&member.path) {
                Role::Workspace if self.is_excluded(&member).await? => {}
                Role::ParentFolder | Role::Private => {}
                Role::Description => self.description = Some(self.read_description(&member).await?),
                role => self.add(&member, &role).await?,
            }
        }
        self.archive.finish().await?;
        build_directory(self.sink, Vec::new()).map_err(failure)?;
        let native = match &self.description {
            Some(description) => {
                let has_transcript = |tree: &Tree| {
                    let body = tree.body(description.transcript.as_bytes());
                    matches!(body, Some(Body::File(Some(content))) if content.hole_bytes == 0)
                };
                let tree = self.transcripts.remove(&description.harness).filter(has_transcript);
                self.workspace.remove_if_empty(conversation::CAIRN_FOLDER.as_bytes());
                tree.ok_or_else(|| broken_conversation("names a transcript that is not there"))?
                    .build(self.sink)
                    .await?
            }
            None if self.transcripts.is_empty() => Roots::empty_root(),
            None => return Err(broken_conversation("is missing")),
        };
        let roots = Roots { workspace: self.workspace.build(self.sink).await?, home: Roots::empty_root(), native };
        let repository = self.description.as_ref().and_then(|description| description.repository.clone());
        let repository =
            repository.map(|DescribedRepository { url, branch, commit }| RepositoryRequest { url, branch, commit });
        let conversation = self.description.map(Into::into);
        Ok(Imported { roots, conversation, repository, files: self.files, skipped_paths: self.skipped_paths })
    }

    async fn is_excluded(&self, Member { path, kind, .. }: &Member) -> Result<bool, Failure> {
        if path.len().saturating_mul(self.exclusions.pattern_bytes()) > MATCH_COST {
            let path = quoted(path);
            return Err(invalid(format!("{path} is too long to match against these exclusions; give fewer patterns")));
        }
        // Test each folder on the path, and then the path itself. A path deeper than `MAX_HEIGHT` is refused anyway.
        let folders = (0..path.len()).filter(|at| path[*at] == b'/').take(MAX_HEIGHT as usize).map(|end| (end, true));
        let mut cost = 0;
        for (end, is_folder) in folders.chain([(path.len(), *kind == MemberKind::Folder)]) {
            if end > 0 && self.exclusions.excludes(&path[..end], is_folder) {
                return Ok(true);
            }
            cost += end * self.exclusions.pattern_bytes();
            if cost > MATCH_COST / 256 {
                cost = 0;
                tokio::task::yield_now().await;
            }
        }
        Ok(false)
    }

    async fn add(&mut self, member: &Member, role: &Role<'_>) -> Result<(), Failure> {
        self.limits.take(&member.kind, role)?;
        if self.skip_device(member) {
            return self.limits.check_entries(0);
        }
        let (tree, path, chunking) = match *role {
            Role::Transcript(harness, path) => (
                self.transcripts.entry(harness).or_insert_with(|| Tree::new(member.mtime)),
                path,
                Chunking::TRANSCRIPTS,
            ),
            _ => {
                let is_git = cairn_shared::archive::steps(&member.path).any(|name| name == b".git");
                self.files += u64::from(member.kind != MemberKind::Folder && !is_git);
                (&mut self.workspace, &member.path[..], Chunking::FILES)
            }
        };
        match &member.kind {
            MemberKind::Folder => tree.add_folder(path, member),
            MemberKind::File { size, runs: data_ranges } => {
                let (mut content, mut offset) = (ContentBuilder::new(self.sink, chunking), 0);
                for range in data_ranges {
                    content.hole(range.start - offset);
                    offset = range.start;
                    while offset < range.end {
                        let space = content.space(range.end - offset);
                        self.archive.read_data(space).await.map_err(failure)?;
                        offset += space.len() as u64;
                        content.cut(range.end - offset).map_err(failure)?;
                        self.sink.flush_if_full().await?;
                    }
                }
                content.hole(size - offset);
                tree.add_inode(path, member, Body::File(content.finish().map_err(failure)?))
            }
            // Linux gives every symbolic link this mode.
            MemberKind::Symlink(target) => {
                tree.add_inode(path, &Member { mode: 0o777, ..member.clone() }, Body::Symlink(target.clone()))
            }
            MemberKind::Device => Ok(()),
            MemberKind::Fifo => tree.add_inode(path, member, Body::Fifo),
            MemberKind::HardLink(target) => match (role, conversation::role(target)) {
                (Role::Transcript(..), Role::Transcript(_, target)) => tree.add_hard_link(path, target),
                _ => tree.add_hard_link(path, target),
            },
        }?;
        self.limits.check_entries(self.transcripts.values().chain([&self.workspace]).map(Tree::folder_count).sum())
    }

    /// Records the member as skipped if it is a device or a hard link to one, and returns whether it was.
    fn skip_device(&mut self, member: &Member) -> bool {
        let is_device = match &member.kind {
            MemberKind::HardLink(target) => self.devices.contains(&Digest::of(Kind::Chunk, target)),
            kind => *kind == MemberKind::Device,
        };
        if is_device {
            self.devices.insert(Digest::of(Kind::Chunk, &member.path));
            self.skipped_paths.push(member.path.iter().copied().take(LISTED_ITEM_BYTES).collect());
            self.skipped_paths.truncate(LISTED_ITEMS);
        }
        is_device
    }

    async fn read_description(&mut self, member: &Member) -> Result<Description, Failure> {
        let mut json = vec![0; member.kind.data_bytes().min(DESCRIPTION_BYTES).try_into().map_err(Failure::internal)?];
        self.archive.read_data(&mut json).await.map_err(failure)?;
        let description = serde_json::from_slice(&json).ok().filter(Description::is_plain);
        description.ok_or_else(|| broken_conversation("is not as an export wrote it"))
    }
}

fn broken_conversation(fault: &str) -> Failure {
    let (file, folder) = (conversation::DESCRIPTION, conversation::FOLDER);
    invalid(format!("{file} {fault}; export again, or remove {folder} to import the files alone"))
}
