//! Writes a checkpoint's files as a tar archive.

use std::collections::HashMap;
use std::time::SystemTime;

use cairn_shared::archive::conversation::{CAIRN_FOLDER, Description};
use cairn_shared::archive::{Member, MemberKind, conversation, padding, write};
use cairn_shared::format::{Body, Conversation, Digest, Entry, Kind, Link, Manifest, Mtime};
use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::MIB;
use cairn_shared::{Failure, Reason};

use crate::files::content::Leaves;
use crate::files::{content, lookup};
use crate::storage::{Reader, Walk};
use crate::support::reply::ReplyWriter;

/// The chunks of many small files are read together, up to this much.
const WINDOW_BYTES: u64 = 4 * MIB as u64;
/// The most memory for the first path of each hard-linked file. Those are kept to the end, as later links name them.
const FIRST_NAME_BYTES: usize = 256 * MIB;

pub struct Export {
    reader: Reader,
    path: Vec<u8>,
    top: Entry,
    conversation: Option<(Description, Entry)>,
}

impl Export {
    /// An export of the file or folder at `path`, which keeps that path in the archive. An empty path is the workspace.
    pub async fn of_path(reader: Reader, manifest: &Manifest, path: Vec<u8>) -> Result<Self, Failure> {
        let top = lookup::find(&reader, &manifest.roots.workspace, &path).await?;
        Ok(Self { reader, path, top, conversation: None })
    }

    pub async fn with_conversation(reader: Reader, manifest: &Manifest) -> Result<Self, Failure> {
        let refuse = |why: &str| Reason::InvalidArgument.because(format!("{why}; export without the conversation"));
        let Conversation { harness, harness_version, native_id, transcript } =
            manifest.conversation.clone().ok_or_else(|| refuse("this checkpoint has no conversation yet"))?;
        let repository = manifest.repository.clone().map(Into::into);
        let description = Description { harness: harness.parse()?, harness_version, native_id, transcript, repository };
        if !description.is_plain() {
            return Err(refuse("the conversation's id or path is not safe to put in a command"));
        }
        let top = manifest.roots.workspace.clone();
        let above = reader.find(&top, CAIRN_FOLDER.as_bytes()).await?;
        if above.is_some_and(|entry| !matches!(entry.body, Body::Directory(_)))
            || reader.find(&top, conversation::FOLDER.as_bytes()).await?.is_some()
        {
            return Err(refuse("the workspace has something of its own where .cairn/conversation would go"));
        }
        Ok(Self { reader, path: Vec::new(), top, conversation: Some((description, manifest.roots.native.clone())) })
    }

    pub fn size_bytes(&self) -> u64 {
        let tops = std::iter::once(&self.top).chain(self.conversation.iter().map(|(_, native)| native));
        tops.filter_map(Entry::link).map(|link| link.data_bytes).sum()
    }

    pub fn resume_command(&self) -> String {
        self.conversation.as_ref().map(|(description, _)| description.resume_command()).unwrap_or_default()
    }

    pub async fn write<M>(self, output: &mut ReplyWriter<M>) -> Result<(), Failure> {
        let Self { reader, path, top, mut conversation } = self;
        let mut walk = Walk::new((&reader, None), (&reader, Some(&top)), &path);
        let mut archive = Archive {
            reader,
            output,
            queue: Vec::new(),
            queued_bytes: 0,
            first_names: HashMap::new(),
            first_name_bytes: 0,
        };
        archive.add_entry(path, top).await?;
        while let Some(change) = walk.next().await? {
            let is_cairn_folder = change.path == CAIRN_FOLDER.as_bytes();
            let Some(entry) = change.after else { continue };
            archive.add_entry(change.path, entry).await?;
            // Add the conversation right after `.cairn`, not at the end: tar sets a folder's time and mode when it
            // leaves it.
            if let Some((description, native)) = conversation.take_if(|_| is_cairn_folder) {
                archive.add_conversation(&description, native).await?;
            }
        }
        if let Some((description, native)) = conversation {
            archive.add_generated(CAIRN_FOLDER, 0o755, None).await?;
            archive.add_conversation(&description, native).await?;
        }
        archive.push(Part::Bytes(write::END.to_vec())).await?;
        archive.flush().await
    }
}

enum Part {
    Bytes(Vec<u8>),
    Chunk(Digest, u64),
}

struct Archive<'a, M> {
    reader: Reader,
    output: &'a mut ReplyWriter<M>,
    queue: Vec<Part>,
    queued_bytes: u64,
    first_names: HashMap<Entry, Vec<u8>>,
    first_name_bytes: usize,
}

impl<M> Archive<'_, M> {
    async fn add_conversation(&mut self, description: &Description, native: Entry) -> Result<(), Failure> {
        let json = serde_json::to_string_pretty(description).map_err(Failure::internal)? + "\n";
        self.add_generated(conversation::FOLDER, 0o700, None).await?;
        self.add_generated(conversation::GIT_IGNORE, 0o644, Some("*\n")).await?;
        self.add_generated(conversation::DESCRIPTION, 0o644, Some(&json)).await?;
        let state = conversation::state_folder(description.harness);
        self.add_generated(&state, 0o700, None).await?;
        if description.harness == HarnessKind::Codex {
            self.add_generated(&format!("{state}/config.toml"), 0o600, Some(conversation::CODEX_SETTINGS)).await?;
        }
        let top = conversation::transcripts(description.harness);
        self.add_generated(&top, 0o700, None).await?;
        let mut walk = Walk::new((&self.reader, None), (&self.reader, Some(&native)), top.as_bytes());
        while let Some(change) = walk.next().await? {
            // Leave out symbolic links: the harness's own CLI will write here, and a link could lead it elsewhere.
            if let Some(entry) = change.after.filter(|entry| matches!(entry.body, Body::File(_) | Body::Directory(_))) {
                // Use the current time, because Claude Code deletes transcripts that look old.
                self.add_entry(change.path, Entry { mtime: now(), link_group: 0, ..entry }).await?;
            }
        }
        Ok(())
    }

    /// Adds a member that is not in the checkpoint: a file with this `text`, or a folder if there is none.
    async fn add_generated(&mut self, path: &str, mode: u32, text: Option<&str>) -> Result<(), Failure> {
        let kind = text.map_or(MemberKind::Folder, |text| MemberKind::dense_file(text.len() as u64));
        let header = write::header(&Member { path: path.into(), mode, mtime: now(), kind });
        let text = text.unwrap_or_default().as_bytes();
        self.push(Part::Bytes([&header, text, padding(text.len() as u64)].concat())).await
    }

    async fn add_entry(&mut self, path: Vec<u8>, entry: Entry) -> Result<(), Failure> {
        let first_name = self.first_name(&path, &entry)?;
        let (kind, content) = match (first_name.filter(|first| *first != path), entry.body) {
            (Some(first), _) => (MemberKind::HardLink(first), None),
            (None, Body::File(content)) => (self.layout(content).await?, content),
            (None, Body::Directory(_)) => (MemberKind::Folder, None),
            (None, Body::Symlink(target)) => (MemberKind::Symlink(target), None),
            (None, Body::Fifo) => (MemberKind::Fifo, None),
        };
        let end = padding(kind.data_bytes());
        self.push(Part::Bytes(write::header(&Member { path, mode: entry.mode, mtime: entry.mtime, kind }))).await?;
        let mut leaves = Leaves::new(&self.reader, content);
        while let Some((_, leaf)) = leaves.next().await? {
            if leaf.kind == Kind::Chunk {
                self.push(Part::Chunk(leaf.digest, leaf.data_bytes)).await?;
            }
        }
        self.push(Part::Bytes(end.to_vec())).await
    }

    /// The path under which a hard-linked file first appeared, which may be `path`. `None` if it has only one name.
    fn first_name(&mut self, path: &[u8], entry: &Entry) -> Result<Option<Vec<u8>>, Failure> {
        let Some(key) = entry.inode_key() else { return Ok(None) };
        let first_name = self.first_names.entry(key).or_insert_with(|| {
            self.first_name_bytes +=
                path.len() + if let Body::Symlink(target) = &entry.body { target.len() } else { 0 };
            path.to_vec()
        });
        if self.first_name_bytes > FIRST_NAME_BYTES {
            return Err(Reason::CheckpointTooLarge
                .because("the paths of the hard links come to more than 256 MiB; export one folder at a time"));
        }
        Ok(Some(first_name.clone()))
    }

    /// Describes a file for its tar header: its size and, if it is sparse, the ranges that have data.
    async fn layout(&self, content: Option<Link>) -> Result<MemberKind, Failure> {
        let size = content.map_or(0, |content| content.length());
        if content.is_none_or(|content| content.hole_bytes == 0) {
            return Ok(MemberKind::dense_file(size));
        }
        let (mut leaves, mut data_ranges) = (Leaves::new(&self.reader, content), Vec::<std::ops::Range<u64>>::new());
        while let Some((offset, leaf)) = leaves.next().await? {
            match data_ranges.last_mut() {
                _ if leaf.kind == Kind::Hole => {}
                Some(last) if last.end == offset => last.end += leaf.data_bytes,
                _ => data_ranges.push(offset..offset + leaf.data_bytes),
            }
        }
        Ok(MemberKind::File { size, runs: data_ranges })
    }

    async fn push(&mut self, part: Part) -> Result<(), Failure> {
        self.queued_bytes += match &part {
            Part::Bytes(bytes) => bytes.len() as u64,
            Part::Chunk(_, length) => *length,
        };
        self.queue.push(part);
        if self.queued_bytes >= WINDOW_BYTES || self.queue.len() >= 8192 { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> Result<(), Failure> {
        let digest = |part: &Part| if let Part::Chunk(digest, _) = part { Some(*digest) } else { None };
        let contents = content::fetch(&self.reader, self.queue.iter().filter_map(digest)).await?;
        self.queued_bytes = 0;
        for part in std::mem::take(&mut self.queue) {
            match part {
                Part::Bytes(bytes) => self.output.write(&bytes).await?,
                Part::Chunk(digest, _) => self.output.write(contents.get(&digest)?).await?,
            }
        }
        Ok(())
    }
}

pub(super) fn now() -> Mtime {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Mtime { seconds: elapsed.as_secs().cast_signed(), nanos: 0 }
}
