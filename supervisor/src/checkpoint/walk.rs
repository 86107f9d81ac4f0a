//! Walks one root to bring its mirror up to date, and sends the objects for whatever has changed.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{Body, ContentBuilder, Entry, MAX_HEIGHT, build_directory};
use cairn_shared::limits::{LISTED_ITEM_BYTES, LISTED_ITEMS};
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use rayon::prelude::*;
use rustix::fs::{CWD, FileType, readlinkat};

use super::access::{self, Opened};
use super::known::ObjectSender;
use super::paths::{RootKind, shown};
use super::tree::{Folder, Inode, Item, LinkGroups, Stamp, Time};
use super::watch::{Changes, WatchId, Watcher};

/// A folder's entries are visited in batches of this size, because a visit in progress takes several times the memory
/// of its result.
const VISITS_PER_BATCH: usize = 2048;

/// The evidence needed to treat a file as unchanged when inotify reported nothing for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    /// Its stamp matches the mirror's.
    Stamp,
    /// Its stamp matches the mirror's, and that one is settled (see [`Stamp::is_settled`]).
    SettledStamp,
    /// No stamp is enough, so the file is read.
    Content,
}

pub struct Strategy {
    /// Whether to list every folder, instead of visiting the changed names.
    pub scans: bool,
    pub changes: Changes,
    /// The numbers of the inodes that must be read even if their stamps are unchanged.
    pub must_read: HashSet<u64>,
    pub proof: Proof,
}

/// What a walk learns besides the new mirror. Its threads share this.
#[derive(Default)]
pub struct Findings {
    pub read_bytes: AtomicU64,
    /// An excluded path is a hard link, or a folder that might contain one, so it may be another name for a captured
    /// file.
    pub excluded_alias: AtomicBool,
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
            _ => {
                let builder = ContentBuilder::new(self.sender, self.root_kind.chunking());
                let (content, read_bytes) =
                    Opened::file(location.parent, location.name, &stamp)?.content(&stamp, builder)?;
                self.findings.read_bytes.fetch_add(read_bytes, Relaxed);
                Body::File(content)
            }
        };
        let link_group = lock(self.groups).number(&stamp);
        Ok(Item { entry: Entry { link_group, ..entry(location, &stamp, cached.as_ref(), body) }, stamp, folder: None })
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

    fn folder(&self, location: &Location<'_>, stamp: Stamp, mut cached: Option<Item>) -> Result<Item, Failure> {
        if location.depth > MAX_HEIGHT {
            return Err(too_deep(location));
        }
        let opened = Opened::folder(location.parent, location.name, &stamp).map_err(|error| location.failure(error))?;
        let old = cached.as_mut().and_then(|cached| cached.folder.take());
        // Reuse the folder's previous listing only if the base has it. One that was sent but never committed must be
        // sent again, with all that is new below it.
        let known_listing = cached.as_ref().filter(|_| old.is_some()).and_then(|cached| cached.entry.link().copied());
        let known_listing = known_listing.filter(|listing| self.sender.known.has(Some(listing)));
        let is_same_folder =
            cached.as_ref().is_some_and(|cached| cached.stamp.is_settled && cached.stamp.matches(&stamp));
        let Folder { children, watch, mut skipped } = *old.unwrap_or_default();
        let old_count = children.len();

        let (watch, mut children, mut visits): (_, _, Visits) = if self.strategy.scans {
            let watch = self.watch(location, &opened, watch.filter(|_| is_same_folder));
            (watch, Vec::new(), pair(opened.names().map_err(|error| location.failure(error))?, children))
        } else {
            let (kept, visits) = self.select(watch, children, known_listing.is_some());
            (watch, kept, Box::new(visits.into_iter()))
        };
        skipped.retain(|path| {
            !self.strategy.scans && !path.contains(&b'/') && !self.strategy.changes.has_name(watch, path)
        });

        let visit = |(name, cached): Visit| {
            let before = cached.as_ref().map(|cached| cached.entry.clone());
            let (above, depth) = (Some(location), location.depth + 1);
            let found = self
                .visit(&Location { above, depth, parent: opened.as_fd(), parent_watch: watch, name: &name }, cached)?;
            Ok((name, before, found))
        };
        let mut is_changed = false;
        children.reserve_exact(visits.len());
        while visits.len() > 0 {
            let batch: Vec<Visit> = visits.by_ref().take(VISITS_PER_BATCH).collect();
            for (name, before, found) in batch.into_par_iter().map(visit).collect::<Result<Vec<_>, Failure>>()? {
                match found {
                    Found::Item(item) => {
                        is_changed |= before.as_ref() != Some(&item.entry);
                        children.push(item);
                    }
                    Found::Skipped => skipped.push(name),
                    Found::Nothing => {}
                }
            }
        }
        drop(visits);
        children.sort_by(|a, b| a.entry.name.cmp(&b.entry.name));

        let listing = match known_listing {
            Some(listing) if !is_changed && children.len() == old_count => listing,
            _ => build_directory(self.sender, children.iter().map(|child| child.entry.clone()))
                .map_err(|error| location.failure(error))?,
        };
        let mut folder = Box::new(Folder { children, watch, skipped: Vec::new() });
        folder.skipped = all_skipped(&folder, skipped);
        Ok(Item {
            entry: entry(location, &stamp, cached.as_ref(), Body::Directory(listing)),
            stamp,
            folder: Some(folder),
        })
    }

    /// Watches a folder unless it has the `existing` watch, and records where the folder now is in the tree.
    fn watch(&self, location: &Location<'_>, folder: &Opened, existing: Option<WatchId>) -> Option<WatchId> {
        let watch = self.watcher.and_then(|watcher| {
            let watch = existing.or_else(|| watcher.add(folder.as_fd()))?;
            watcher.locate(watch, self.root_kind, location.parent_watch);
            Some(watch)
        });
        self.findings.unwatched_folder.fetch_or(watch.is_none(), Relaxed);
        watch
    }

    /// Splits a folder into the children that are unchanged and the names to visit. `is_known` says whether the base
    /// has the folder's listing, and so all of its children.
    fn select(&self, watch: Option<WatchId>, mut children: Vec<Item>, is_known: bool) -> (Vec<Item>, Vec<Visit>) {
        let changes = &self.strategy.changes;
        let mut names: HashSet<&[u8]> = changes.names(watch).collect();
        let needs_visit = |child: &mut Item| {
            (!names.is_empty() && names.remove(child.entry.name.as_slice()))
                || child.folder.as_ref().is_some_and(|folder| changes.affects(folder.watch))
                || !(is_known || self.sender.known.has(child.entry.link()))
        };
        let mut visits: Vec<Visit> =
            children.extract_if(.., needs_visit).map(|child| (child.entry.name.clone(), Some(child))).collect();
        visits.extend(names.into_iter().map(|name| (name.to_vec(), None)));
        (children, visits)
    }
}

/// A name to visit, with its item in the mirror if it had one.
type Visit = (Vec<u8>, Option<Item>);
type Visits = Box<dyn ExactSizeIterator<Item = Visit>>;

/// Pairs each name in a folder with its item in the mirror. Both lists must be sorted by name.
fn pair(names: Vec<Vec<u8>>, cached: Vec<Item>) -> Visits {
    let mut cached = cached.into_iter().peekable();
    let with_cached = move |name: Vec<u8>| {
        while cached.next_if(|item| item.entry.name < name).is_some() {}
        let item = cached.next_if(|item| item.entry.name == name);
        (name, item)
    };
    Box::new(names.into_iter().map(with_cached))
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
