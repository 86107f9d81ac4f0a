//! Walks two trees side by side, skipping all that they share, so that the cost follows the difference.

use std::cmp::Ordering;
use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use cairn_shared::format::{Body, Digest, Entry, Link, Node};

use super::Reader;
use crate::storage::{StorageError, StorageErrorKind};
use crate::support::error::ErrorKind;

/// How many nodes are read along with one that is needed, since they are likely to be next.
const READ_AHEAD: usize = 32;
/// The most memory for entries still to be visited: the rest of one page for each folder that the walk is inside. No
/// real project's tree comes near this.
const PENDING_BYTES: usize = 128 << 20;

/// A path whose entries differ in any way. A folder comes before what is in it.
#[derive(Clone, Debug)]
pub struct Change {
    pub path: Vec<u8>,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
}

impl Change {
    /// Whether a file, link or pipe came, went, or changed its content or mode. Times alone do not count.
    pub fn alters_a_file(&self) -> bool {
        fn file(side: &Option<Entry>) -> Option<(u32, &Body)> {
            side.as_ref().filter(|entry| listing(entry).is_none()).map(|entry| (entry.mode, &entry.body))
        }
        file(&self.before) != file(&self.after)
    }

    pub fn is_git_folder(&self) -> bool {
        self.path.rsplit(|byte| *byte == b'/').next() == Some(b".git")
    }
}

/// Yields the changes between two trees. With nothing on the older side, it visits every entry of the newer one.
pub struct Walk {
    readers: [Reader; 2],
    path: Vec<u8>,
    /// The folders that the walk is inside, outermost first.
    folders: Vec<Folder>,
    /// The length of `folders` before the last change was entered, which `skip_inside` returns to.
    depth: usize,
    read_ahead: HashMap<Digest, Bytes>,
    /// The size of the parts in `folders`.
    pending_bytes: usize,
}

struct Folder {
    path_length: usize,
    /// What is left of each side, in order of name.
    sides: [VecDeque<Part>; 2],
}

enum Part {
    Entry(Entry),
    Page { link: Link, first: Vec<u8> },
}

impl Walk {
    /// Compares what is inside two entries, which stand at `path`. One that is absent, or no folder, counts as empty.
    pub fn new(before: (&Reader, Option<&Entry>), after: (&Reader, Option<&Entry>), path: &[u8]) -> Self {
        Self {
            readers: [before.0.clone(), after.0.clone()],
            path: path.to_vec(),
            folders: vec![Folder::new(path.len(), [before.1, after.1])],
            depth: 0,
            read_ahead: HashMap::new(),
            pending_bytes: 0,
        }
    }

    /// The next change, depth first and in order of name.
    pub async fn next(&mut self) -> Result<Option<Change>, StorageError> {
        Ok(self.next_entries().await?.map(|[before, after]| Change { path: self.path.clone(), before, after }))
    }

    /// Like `next`, without the cost of copying a path.
    pub async fn next_entries(&mut self) -> Result<Option<[Option<Entry>; 2]>, StorageError> {
        tokio::task::consume_budget().await;
        while let Some(folder) = self.folders.last_mut() {
            let [before, after] = &mut folder.sides;
            let taken = match (before.front(), after.front()) {
                (None, None) => {
                    self.folders.pop();
                    continue;
                }
                (Some(a), Some(b)) if a.is_same(b) => {
                    self.pending_bytes -= a.size() + b.size();
                    before.pop_front();
                    after.pop_front();
                    continue;
                }
                (Some(a), Some(b)) => match a.order().cmp(&b.order()) {
                    Ordering::Less => [before.pop_front(), None],
                    Ordering::Greater => [None, after.pop_front()],
                    Ordering::Equal => [before.pop_front(), after.pop_front()],
                },
                _ => [before.pop_front(), after.pop_front()],
            };
            self.pending_bytes -= taken.iter().flatten().map(Part::size).sum::<usize>();
            let mut entries = [None, None];
            for (side, part) in taken.into_iter().enumerate() {
                match part {
                    Some(Part::Page { link, .. }) => self.open_page(side, &link).await?,
                    Some(Part::Entry(entry)) => entries[side] = Some(entry),
                    None => {}
                }
            }
            if self.enter(&entries).is_some() {
                return Ok(Some(entries));
            }
        }
        Ok(None)
    }

    /// Leaves out what is inside the last change.
    pub fn skip_inside(&mut self) {
        self.folders.truncate(self.depth);
    }

    /// How many files differ, leaving out `.git`.
    pub async fn count_files(self) -> Result<u64, StorageError> {
        self.list_files(&mut Vec::new(), 0).await
    }

    /// Like `count_files`, and adds their paths to `paths` until that has `limit`.
    pub async fn list_files(mut self, paths: &mut Vec<Vec<u8>>, limit: usize) -> Result<u64, StorageError> {
        let mut count = 0;
        while let Some(change) = self.next().await? {
            if change.is_git_folder() {
                self.skip_inside();
            } else if change.alters_a_file() {
                count += 1;
                paths.extend((paths.len() < limit).then_some(change.path));
            }
        }
        Ok(count)
    }

    fn enter(&mut self, [before, after]: &[Option<Entry>; 2]) -> Option<()> {
        let name = &before.as_ref().or(after.as_ref())?.name;
        self.path.truncate(self.folders.last()?.path_length);
        if !self.path.is_empty() {
            self.path.push(b'/');
        }
        self.path.extend_from_slice(name);
        self.depth = self.folders.len();
        self.folders.push(Folder::new(self.path.len(), [before.as_ref(), after.as_ref()]));
        Some(())
    }

    /// Reads a page of a folder's listing, and puts its entries or subpages at the front of that side.
    async fn open_page(&mut self, side: usize, link: &Link) -> Result<(), StorageError> {
        if !self.read_ahead.contains_key(&link.digest) {
            if self.read_ahead.values().map(Bytes::len).sum::<usize>() > 8 << 20 {
                self.read_ahead.clear();
            }
            let likely = self.folders.iter().rev().take(2).flat_map(|folder| folder.upcoming(side)).take(READ_AHEAD);
            let wanted: Vec<_> =
                likely.filter(|digest| !self.read_ahead.contains_key(digest)).chain([link.digest]).collect();
            self.read_ahead.extend(self.readers[side].contents(&wanted).await?);
        }
        let content = self.read_ahead.remove(&link.digest).unwrap_or_default();
        let parts: Vec<_> = match Node::decode(link.kind, &content)? {
            Node::Directory(entries) => entries.into_iter().map(Part::Entry).collect(),
            Node::DirectoryIndex(pages) => {
                pages.into_iter().map(|page| Part::Page { link: page.link, first: page.first }).collect()
            }
            Node::Extents(_) => return Err(StorageError::internal("a file was read as a directory")),
        };
        self.pending_bytes += parts.iter().map(Part::size).sum::<usize>();
        if self.pending_bytes > PENDING_BYTES {
            return Err(StorageErrorKind::TooLarge
                .because("too many large folders are nested in one another; flatten them, or exclude them"));
        }
        if let Some(folder) = self.folders.last_mut() {
            parts.into_iter().rev().for_each(|part| folder.sides[side].push_front(part));
        }
        Ok(())
    }
}

impl Folder {
    fn new(path_length: usize, entries: [Option<&Entry>; 2]) -> Self {
        let whole = |link: &Link| Part::Page { link: *link, first: Vec::new() };
        Self { path_length, sides: entries.map(|entry| entry.and_then(listing).map(whole).into_iter().collect()) }
    }

    /// Directory nodes further on in one side that the other side lacks.
    fn upcoming(&self, side: usize) -> impl Iterator<Item = Digest> {
        let other: Vec<_> = self.sides[1 - side].iter().filter_map(Part::node).collect();
        self.sides[side].iter().filter_map(Part::node).filter(move |digest| !other.contains(digest))
    }
}

impl Part {
    /// The memory that it counts for in `pending_bytes`. A folder's unopened listing counts for none.
    fn size(&self) -> usize {
        match self {
            Self::Page { first, .. } if first.is_empty() => 0,
            Self::Page { first, .. } => size_of::<Self>() + first.len(),
            Self::Entry(Entry { name, body: Body::Symlink(target), .. }) => {
                size_of::<Self>() + name.len() + target.len()
            }
            Self::Entry(entry) => size_of::<Self>() + entry.name.len(),
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Entry(a), Self::Entry(b)) => a == b,
            (Self::Page { link: a, .. }, Self::Page { link: b, .. }) => a == b,
            _ => false,
        }
    }

    /// A page sorts before the entry that it starts with, so that it is opened first.
    fn order(&self) -> (&[u8], bool) {
        match self {
            Self::Entry(entry) => (&entry.name, true),
            Self::Page { first, .. } => (first, false),
        }
    }

    fn node(&self) -> Option<Digest> {
        match self {
            Self::Entry(entry) => listing(entry).map(|link| link.digest),
            Self::Page { link, .. } => Some(link.digest),
        }
    }
}

fn listing(entry: &Entry) -> Option<&Link> {
    entry.link().filter(|link| link.kind.is_directory())
}
