//! What an environment needs of checkpoints' files: a hash of the set-up files, and adding a base to a checkout.

use std::collections::BTreeSet;
use std::io;
use std::sync::Mutex;

use cairn_shared::Failure;
use cairn_shared::format::{Body, Chunking, ContentBuilder, Digest, Entry, Kind, Object, Sink, build_directory};
use cairn_shared::limits::MIB;
use cairn_shared::sync::lock;
use sha2::{Digest as _, Sha256};

use crate::storage::{Content, Piece, Reader, StorageError, Upload, Walk};

/// The file in which a build lists what its script made, for git to ignore.
const IGNORE_RULES: [&[u8]; 3] = [b".git", b"info", b"exclude"];
/// What is in deeper folders of the checkout is not added.
const MAX_DEPTH: usize = 64;

/// A hash of what these paths hold, whatever their times are.
pub async fn hash_files(reader: &Reader, workspace: &Entry, paths: BTreeSet<&String>) -> Result<String, StorageError> {
    let mut hash = Sha256::new();
    let mut add = |path: &[u8], entry: &Entry| match &entry.body {
        Body::File(content) => hash.update([path, b"\0f", &content.map(|it| it.digest).unwrap_or_default().0].concat()),
        Body::Symlink(target) => hash.update([path, b"\0l", target, b"\0"].concat()),
        Body::Directory(_) | Body::Fifo => {}
    };
    for path in paths.into_iter().map(String::as_bytes) {
        let Some(entry) = reader.find(workspace, path).await? else { continue };
        add(path, &entry);
        let mut walk = Walk::new((reader, None), (reader, Some(&entry)), path);
        while let Some(change) = walk.next().await? {
            change.after.iter().for_each(|entry| add(&change.path, entry));
        }
    }
    Ok(hex::encode(hash.finalize()))
}

/// Adds what a set-up script made to a checkout's workspace. Where both have a name, the checkout's stays.
pub struct Graft<'a> {
    upload: &'a mut Upload,
    /// A rule for git to ignore each path that has been added.
    rules: Vec<u8>,
}

#[derive(Default)]
struct Objects(Mutex<Vec<Object>>);

impl Sink for Objects {
    fn put(&self, kind: Kind, digest: Digest, content: &[u8]) -> io::Result<()> {
        lock(&self.0).push(Object::seal(kind, digest, content));
        Ok(())
    }
}

impl<'a> Graft<'a> {
    pub fn new(upload: &'a mut Upload) -> Self {
        Self { upload, rules: Vec::new() }
    }

    /// `before` and `after` are the build's workspace before and after its script.
    pub async fn workspace(&mut self, own: &Entry, before: Option<&Entry>, after: &Entry) -> Result<Entry, Failure> {
        let reader = self.upload.reader().clone();
        let mut rules = Vec::new();
        for root in [own, after] {
            let content = reader.find(root, &IGNORE_RULES.join(&b'/')).await?.and_then(|it| it.link().copied());
            let mut pieces = Content::new(&reader, content.filter(|it| it.kind.is_content()), 0, MIB as u64);
            while let Some(Piece::Data(data)) = pieces.next().await? {
                rules.extend(data);
            }
            rules.push(b'\n');
        }
        let grafted = self.folder(own, before, after, &[]).await?;
        self.upload.flush().await?;
        // A build with no repository had nowhere to list what it made.
        if before.is_none() {
            rules.append(&mut self.rules);
        }
        self.replace(&grafted, &IGNORE_RULES, &rules).await
    }

    async fn folder(
        &mut self,
        own: &Entry,
        before: Option<&Entry>,
        after: &Entry,
        path: &[&[u8]],
    ) -> Result<Entry, Failure> {
        let is_folder = |entry: &Entry| matches!(entry.body, Body::Directory(_));
        if !is_folder(own)
            || !is_folder(after)
            || before.is_some_and(|it| it.body == after.body)
            || path.len() > MAX_DEPTH
        {
            return Ok(own.clone());
        }
        let (mut entries, earlier) = (self.list(Some(own)).await?, self.list(before).await?);
        let find = |entries: &[Entry], name: &[u8]| entries.binary_search_by(|entry| entry.name[..].cmp(name)).ok();
        let mut added = Vec::new();
        for made in self.list(Some(after)).await?.into_iter().filter(|entry| entry.name != b".git") {
            let before = find(&earlier, &made.name).map(|at| &earlier[at]);
            let path = [path, &[&made.name]].concat();
            match find(&entries, &made.name) {
                Some(at) => entries[at] = Box::pin(self.folder(&entries[at], before, &made, &path)).await?,
                // A name that the build's checkout had is one that this checkout has removed.
                None if before.is_some() => {}
                None => {
                    let is_empty_folder = matches!(made.body, Body::Directory(listing) if listing.entries == 0);
                    if !is_empty_folder {
                        self.rules.extend(ignore_rule(&path));
                    }
                    added.push(made);
                }
            }
        }
        entries.extend(added);
        self.rebuild(own, entries).await
    }

    /// Gives the file at `path` this content, if the folders above it exist.
    async fn replace(&mut self, entry: &Entry, path: &[&[u8]], content: &[u8]) -> Result<Entry, Failure> {
        let Some((name, rest)) = path.split_first() else {
            let objects = Objects::default();
            let mut builder = ContentBuilder::new(&objects, Chunking::FILES);
            let link = builder.data(content, content.len() as u64).and_then(|()| builder.finish());
            self.store(objects).await?;
            return Ok(Entry { body: Body::File(link.map_err(Failure::internal)?), link_group: 0, ..entry.clone() });
        };
        let mut entries = self.list(Some(entry)).await?;
        let Some(child) = entries.iter_mut().find(|child| child.name == *name) else { return Ok(entry.clone()) };
        *child = Box::pin(self.replace(child, rest, content)).await?;
        self.rebuild(entry, entries).await
    }

    /// Nothing, unless `entry` is a folder.
    async fn list(&mut self, entry: Option<&Entry>) -> Result<Vec<Entry>, StorageError> {
        match entry.map(|entry| &entry.body) {
            Some(Body::Directory(listing)) => self.upload.reader().list(listing, b"", usize::MAX).await,
            _ => Ok(Vec::new()),
        }
    }

    async fn rebuild(&mut self, folder: &Entry, mut entries: Vec<Entry>) -> Result<Entry, Failure> {
        let (objects, listing) = tokio::task::spawn_blocking(move || {
            entries.sort_by(|a, b| a.name.cmp(&b.name));
            let objects = Objects::default();
            let listing = build_directory(&objects, entries);
            (objects, listing)
        })
        .await?;
        self.store(objects).await?;
        Ok(Entry { body: Body::Directory(listing.map_err(Failure::internal)?), ..folder.clone() })
    }

    async fn store(&mut self, objects: Objects) -> Result<(), StorageError> {
        let objects = std::mem::take(&mut *lock(&objects.0));
        self.upload.add(objects).await
    }
}

/// A line of `.gitignore` for this path. A line end cannot be written there, so any character may stand for it.
fn ignore_rule(path: &[&[u8]]) -> Vec<u8> {
    let escape = |byte: u8| match byte {
        b'\n' | b'\r' => vec![b'?'],
        b'[' | b']' | b'*' | b'?' | b'\\' | b' ' => vec![b'\\', byte],
        _ => vec![byte],
    };
    [b'/'].into_iter().chain(path.join(&b'/').into_iter().flat_map(escape)).chain([b'\n']).collect()
}
