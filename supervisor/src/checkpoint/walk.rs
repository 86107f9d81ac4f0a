//! Walks one root to bring its mirror up to date, and sends the objects for whatever has changed.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{Body, Chunking, ContentBuilder, Entry, Link, MAX_HEIGHT};
use cairn_shared::limits::{LISTED_ITEM_BYTES, LISTED_ITEMS};
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use rayon::prelude::*;
use rustix::fs::{CWD, FileType, readlinkat};

use super::access::{self, Opened};
use super::known::ObjectSender;
use super::moved::MovedFolders;
use super::paths::{RootKind, shown};
use super::strategy::{Proof, Strategy};
use super::transcripts::Transcripts;
use super::tree::{Folder, Inode, Item, LinkGroups, Stamp, Time};
use super::watch::{WatchId, Watcher};

/// A folder's entries are visited in batches of this size, because a visit in progress takes several times the memory
/// of its result.
const VISITS_PER_BATCH: usize = 2048;

/// What a walk learns besides the new mirror. Its threads share this.
#[derive(Default)]
pub struct Findings {
    pub read_bytes: AtomicU64,
    /// An excluded path is a hard link, or a folder that might contain one, so it may be another name for a captured
    /// file.
    pub excluded_alias: AtomicBool,
    pub excluded_path: AtomicBool,
    pub unwatched_folder: AtomicBool,
    /// The result for each hard-linked inode. The first name to be visited reads the file, and the others copy its
    /// result.
    hard_links: Mutex<HashMap<Inode, Arc<Mutex<Option<Item>>>>>,
}

pub struct Walk<'a> {
    pub root_kind: RootKind,
    pub strategy: &'a Strategy,
    pub exclusions: &'a Exclusions,
    pub sender: &'a ObjectSender<'a>,
    pub watcher: Option<&'a Watcher>,
    pub groups: &'a Mutex<LinkGroups>,
    pub moved: &'a MovedFolders,
    pub transcripts: &'a Transcripts,
    pub clock: Time,
    pub findings: &'a Findings,
}

/// The walk's position, as a linked list back to the root. A full path can exceed `PATH_MAX`, so each entry is opened
/// by its name relative to its parent's descriptor.
struct Location<'a> {
    above: Option<&'a Location<'a>>,
    depth: u32,
    parent: BorrowedFd<'a>,
    parent_watch: Option<WatchId>,
    name: &'a [u8],
}

impl Location<'_> {
    fn steps(&self) -> Vec<&[u8]> {
        let mut steps: Vec<_> =
            std::iter::successors(Some(self), |location| location.above).map(|location| location.name).collect();
        steps.reverse();
        steps
    }

    fn path_from_root(&self) -> Vec<u8> {
        self.steps()[1..].join(&b'/')
    }

    fn failure(&self, error: io::Error) -> Failure {
        Failure::internal(format!("cannot capture {}: {error}", shown(&self.steps().join(&b'/'))))
    }
}

#[allow(clippy::large_enum_variant, reason = "nearly all are items")]
enum Found {
    Item(Item),
    /// A socket or a device.
    Skipped,
    Nothing,
}

impl Walk<'_> {
    pub fn root(&self, path: &[u8], stamp: Stamp, cached: Option<Item>) -> Result<Item, Failure> {
        let location = Location { above: None, depth: 0, parent: CWD, parent_watch: None, name: path };
        let root = self.folder(&location, stamp, cached)?;
        if root.entry.link().is_some_and(|listing| listing.height > MAX_HEIGHT) {
            return Err(too_deep(&location));
        }
        Ok(root)
    }

    fn visit(&self, location: &Location<'_>, cached: Option<Item>) -> Result<Found, Failure> {
        let Some(stamp) =
            access::stamp(location.parent, location.name, self.clock).map_err(|error| location.failure(error))?
        else {
            return Ok(Found::Nothing);
        };
        let is_folder = stamp.file_type() == FileType::Directory;
        if self.exclusions.excludes(&location.path_from_root(), is_folder) {
            self.findings.excluded_path.store(true, Relaxed);
            self.findings.excluded_alias.fetch_or(is_folder || stamp.is_hard_link(), Relaxed);
            return Ok(Found::Nothing);
        }
        let leaf = match stamp.file_type() {
            FileType::Directory => return self.folder(location, stamp, cached).map(Found::Item),
            FileType::RegularFile | FileType::Symlink | FileType::Fifo if stamp.is_hard_link() => {
                self.hard_link(location, stamp.inode, cached)
            }
            FileType::RegularFile | FileType::Symlink | FileType::Fifo => self.leaf(location, stamp, cached),
            _ => return Ok(Found::Skipped),
        };
        leaf.map(Found::Item).map_err(|error| location.failure(error))
    }

    fn hard_link(&self, location: &Location<'_>, inode: Inode, cached: Option<Item>) -> io::Result<Item> {
        let shared = lock(&self.findings.hard_links).entry(inode).or_default().clone();
        let mut shared = lock(&shared);
        let first = match &mut *shared {
            Some(first) => first,
            // Take the stamp again under the lock. The earlier one may show permissions that another thread added
            // temporarily, while it tried and failed to read this inode by another name.
            none => {
                let stamp =
                    access::stamp(location.parent, location.name, self.clock)?.ok_or(io::ErrorKind::NotFound)?;
                none.insert(self.leaf(location, stamp, cached)?)
            }
        };
        Ok(Item {
            entry: Entry { name: location.name.to_vec(), ..first.entry.clone() },
            stamp: first.stamp,
            folder: None,
        })
    }

    fn leaf(&self, location: &Location<'_>, stamp: Stamp, cached: Option<Item>) -> io::Result<Item> {
        let cached = match cached {
            Some(cached) if self.is_unchanged(location, &cached, &stamp) => return Ok(cached),
            other => other,
        };
        let body = match stamp.file_type() {
            FileType::Symlink => Body::Symlink(readlinkat(location.parent, location.name, Vec::new())?.into_bytes()),
            FileType::Fifo => Body::Fifo,
            _ if stamp.size == 0 => Body::File(None),
            _ => Body::File(self.content(&Opened::file(location.parent, location.name, &stamp)?, &stamp)?),
        };
        let link_group = lock(self.groups).number(&stamp);
        Ok(Item { entry: Entry { link_group, ..entry(location, &stamp, cached.as_ref(), body) }, stamp, folder: None })
    }

    fn content(&self, file: &Opened, stamp: &Stamp) -> io::Result<Option<Link>> {
        let (content, read_bytes) = if self.root_kind == RootKind::Native {
            self.transcripts.read(file, stamp, self.sender)?
        } else {
            let mut builder = ContentBuilder::new(self.sender, Chunking::FILES);
            let read_bytes = file.read_into(&mut builder, 0..stamp.size, stamp)?;
            (builder.finish()?, read_bytes)
        };
        self.findings.read_bytes.fetch_add(read_bytes, Relaxed);
        Ok(content)
    }

    fn is_unchanged(&self, location: &Location<'_>, cached: &Item, stamp: &Stamp) -> bool {
        let Strategy { changes, must_read, proof, .. } = self.strategy;
        let is_proven = match proof {
            Proof::Stamp => true,
            Proof::SettledStamp => cached.stamp.is_settled,
            Proof::Content => false,
        };
        is_proven
            && cached.stamp.matches(stamp)
            && !changes.has_name(location.parent_watch, location.name)
            && !must_read.contains(&stamp.inode.1)
            && self.sender.known.has(cached.entry.link())
    }

    fn folder(&self, location: &Location<'_>, stamp: Stamp, cached: Option<Item>) -> Result<Item, Failure> {
        if location.depth > MAX_HEIGHT {
            return Err(too_deep(location));
        }
        let opened = Opened::folder(location.parent, location.name, &stamp).map_err(|error| location.failure(error))?;
        let (watch, mut cached) = self.recognise(location, &opened, &stamp, cached);
        let old = cached.as_mut().and_then(|cached| cached.folder.take());
        // Reuse the folder's previous listing only if the base has it. One that was sent but never committed must be
        // sent again, with all that is new below it.
        let known_listing = cached.as_ref().filter(|_| old.is_some()).and_then(|cached| cached.entry.link().copied());
        let known_listing = known_listing.filter(|listing| self.sender.known.has(Some(listing)));

        let (is_new, mut folder) = (old.is_none(), old.unwrap_or_default());
        folder.watch = watch;
        let is_changed = if self.strategy.scans || is_new {
            self.visit_all(location, &opened, &mut folder)?
        } else {
            self.visit_changed(location, &opened, &mut folder, known_listing.is_some())?
        };
        let listing = match known_listing.filter(|_| !is_changed) {
            Some(listing) => listing,
            None => folder.pages.build(self.sender, &folder.children).map_err(|error| location.failure(error))?,
        };
        let entry = entry(location, &stamp, cached.as_ref(), Body::Directory(listing));
        Ok(Item { entry, stamp, folder: Some(folder) })
    }

    /// Returns a folder's watch, which it adds if need be, and its item in the mirror, which may have had another name.
    fn recognise(
        &self,
        location: &Location<'_>,
        opened: &Opened,
        stamp: &Stamp,
        cached: Option<Item>,
    ) -> (Option<WatchId>, Option<Item>) {
        // Without a scan, a folder whose name had no event is the one that the mirror has.
        let is_same = |cached: &&Item| !self.strategy.scans || (cached.stamp.is_settled && cached.stamp.matches(stamp));
        if let Some(watch) = cached.as_ref().filter(is_same).and_then(|cached| cached.folder.as_ref()?.watch) {
            // The parent may have had no watch until this scan.
            if let Some(watcher) = self.watcher.filter(|_| self.strategy.scans) {
                watcher.locate(watch, self.root_kind, location.parent_watch, location.name);
            }
            return (Some(watch), cached);
        }
        let Some((watcher, watch)) = self.watcher.and_then(|it| Some((it, it.add(opened.as_fd())?))) else {
            self.findings.unwatched_folder.store(true, Relaxed);
            return (None, cached);
        };
        watcher.locate(watch, self.root_kind, location.parent_watch, location.name);
        (Some(watch), self.moved.take(watch).or(cached))
    }

    /// Lists a folder and visits every name. Returns whether any entry has changed.
    fn visit_all(&self, location: &Location<'_>, opened: &Opened, folder: &mut Folder) -> Result<bool, Failure> {
        let names = opened.names().map_err(|error| location.failure(error))?;
        let old = std::mem::replace(&mut folder.children, Vec::with_capacity(names.len()));
        let (old_count, mut is_changed, mut skipped) = (old.len(), false, Vec::new());
        self.visit_each(location, opened, folder.watch, pair(names, old), |name, before, found| match found {
            Found::Item(item) => {
                is_changed |= before.as_ref() != Some(&item.entry);
                folder.children.push(item);
            }
            Found::Skipped => skipped.push(name),
            Found::Nothing => {}
        })?;
        is_changed |= folder.children.len() != old_count;
        if is_changed {
            folder.pages = Default::default();
        }
        folder.skipped = all_skipped(folder, skipped);
        Ok(is_changed)
    }

    /// Visits the names that were reported, in a time that does not grow with the folder unless names come or go.
    /// `is_known` says whether the base has the folder's listing, and so all of its children. Returns whether any entry
    /// has changed.
    fn visit_changed(
        &self,
        location: &Location<'_>,
        opened: &Opened,
        folder: &mut Folder,
        is_known: bool,
    ) -> Result<bool, Failure> {
        let (changes, watch) = (&self.strategy.changes, folder.watch);
        let unsent =
            folder.children.iter().take_while(|_| !is_known).filter(|it| !self.sender.known.has(it.entry.link()));
        let names = changes.names(watch).chain(changes.subfolders(watch)).chain(unsent.map(|it| &*it.entry.name));
        let mut names: Vec<Vec<u8>> = names.map(<[u8]>::to_vec).collect();
        names.sort_unstable();
        names.dedup();
        let mut has_skipped = !folder.skipped.is_empty();
        let mut skipped = std::mem::take(&mut folder.skipped);
        skipped.retain(|path| !path.contains(&b'/') && names.binary_search(path).is_err());

        let with_cached = |name: Vec<u8>| {
            let cached = folder.child_mut(&name).map(Item::take);
            (name, cached)
        };
        let visits: Vec<Visit> = names.into_iter().map(with_cached).collect();
        let (mut changed, mut added, mut removed) = (Vec::new(), Vec::new(), Vec::new());
        self.visit_each(location, opened, watch, visits.into_iter(), |name, before, found| {
            let after = if let Found::Item(item) = &found { Some(&item.entry) } else { None };
            changed.extend((before.as_ref() != after).then(|| name.clone()));
            skipped.extend(matches!(found, Found::Skipped).then(|| name.clone()));
            has_skipped |= matches!(&found, Found::Item(Item { folder: Some(it), .. }) if !it.skipped.is_empty());
            match (found, folder.child_mut(&name)) {
                (Found::Item(item), Some(child)) => *child = item,
                (Found::Item(item), None) => added.push(item),
                (_, child) => removed.extend(child.map(|_| name)),
            }
        })?;
        if !removed.is_empty() {
            folder.children.retain(|child| removed.binary_search(&child.entry.name).is_err());
        }
        if !added.is_empty() {
            folder.children.reserve_exact(added.len());
            folder.children.extend(added);
            folder.children.sort_by(|a, b| a.entry.name.cmp(&b.entry.name));
        }
        if has_skipped || !skipped.is_empty() {
            folder.skipped = all_skipped(folder, skipped);
        }
        let is_changed = !changed.is_empty();
        folder.pages.forget(changed);
        Ok(is_changed)
    }

    /// Visits names in parallel. `record` gets each in order, with the entry that it had and what is there now.
    fn visit_each(
        &self,
        location: &Location<'_>,
        opened: &Opened,
        parent_watch: Option<WatchId>,
        mut visits: impl ExactSizeIterator<Item = Visit>,
        mut record: impl FnMut(Vec<u8>, Option<Entry>, Found),
    ) -> Result<(), Failure> {
        let visit = |(name, cached): Visit| {
            let before = cached.as_ref().map(|cached| cached.entry.clone());
            let (above, depth) = (Some(location), location.depth + 1);
            let found =
                self.visit(&Location { above, depth, parent: opened.as_fd(), parent_watch, name: &name }, cached)?;
            Ok((name, before, found))
        };
        while visits.len() > 0 {
            let batch: Vec<Visit> = visits.by_ref().take(VISITS_PER_BATCH).collect();
            for (name, before, found) in batch.into_par_iter().map(visit).collect::<Result<Vec<_>, Failure>>()? {
                record(name, before, found);
            }
        }
        Ok(())
    }
}

/// A name to visit, with its item in the mirror if it had one.
type Visit = (Vec<u8>, Option<Item>);

/// Pairs each name in a folder with its item in the mirror. Both lists must be sorted by name.
fn pair(names: Vec<Vec<u8>>, cached: Vec<Item>) -> impl ExactSizeIterator<Item = Visit> {
    let mut cached = cached.into_iter().peekable();
    names.into_iter().map(move |name| {
        while cached.next_if(|item| item.entry.name < name).is_some() {}
        let item = cached.next_if(|item| item.entry.name == name);
        (name, item)
    })
}

/// Builds the checkpoint's entry for a file. If its mode or time on disk is unchanged, the previous entry's value is
/// kept. The two can differ after a restore, because transcripts get the current time and file systems round
/// timestamps.
fn entry(location: &Location<'_>, stamp: &Stamp, cached: Option<&Item>, body: Body) -> Entry {
    let cached = cached.filter(|cached| cached.stamp.inode == stamp.inode);
    let same_mode = cached.filter(|cached| cached.stamp.permissions() == stamp.permissions());
    let same_time = cached.filter(|cached| cached.stamp.mtime() == stamp.mtime());
    Entry {
        name: if location.depth == 0 { Vec::new() } else { location.name.to_vec() },
        mode: same_mode.map_or(stamp.permissions(), |cached| cached.entry.mode),
        mtime: same_time.map_or(stamp.mtime(), |cached| cached.entry.mtime),
        link_group: 0,
        body,
    }
}

fn all_skipped(folder: &Folder, mut own: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    own.sort_unstable();
    let below = folder.subfolders().flat_map(|(name, folder)| {
        folder.skipped.iter().map(move |path| [name, b"/", path].concat().into_iter().take(LISTED_ITEM_BYTES).collect())
    });
    own.into_iter().chain(below).take(LISTED_ITEMS).collect()
}

fn too_deep(location: &Location<'_>) -> Failure {
    Reason::CheckpointTooLarge.because(format!(
        "folders are nested about {MAX_HEIGHT} deep or more in {}; flatten them, or add them to the agent's `exclude`",
        shown(&location.steps().join(&b'/'))
    ))
}
