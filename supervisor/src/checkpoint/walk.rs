//! Brings the mirror of one root up to date, and sends the objects that this makes.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{Body, ContentBuilder, Entry, MAX_HEIGHT, build_directory};
use cairn_shared::limits::{LISTED_ITEM_BYTES, LISTED_ITEMS};
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use rayon::prelude::*;
use rustix::fs::{CWD, FileType, readlinkat};

use super::Place;
use super::access::{self, Opened};
use super::known::Outbox;
use super::tree::{Folder, Inode, Item, LinkGroups, Stamp, Time};
use super::watch::{Changes, WatchId, Watcher};

/// A visit in progress takes several times the memory of its result, so a huge folder is visited in parts.
const VISITS_AT_ONCE: usize = 2048;

/// What must be the same before a file for which there is no event counts as unchanged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    Stamp,
    SettledStamp,
    Content,
}

pub struct Strategy {
    /// Whether to list every folder, instead of visiting the changed names.
    pub scans: bool,
    pub changes: Changes,
    /// The numbers of inodes to read whatever their stamps say.
    pub doubted: HashSet<u64>,
    pub proof: Proof,
}

#[derive(Default)]
pub struct Findings {
    pub read_bytes: AtomicU64,
    /// Something excluded could be, or hold, another name for a captured file.
    pub excluded_alias: AtomicBool,
    pub unwatched_folder: AtomicBool,
    /// The first name of an inode to be visited speaks for the rest.
    hard_links: Mutex<HashMap<Inode, Arc<Mutex<Option<Item>>>>>,
}

pub struct Walk<'a> {
    pub place: Place,
    pub strategy: &'a Strategy,
    pub exclusions: &'a Exclusions,
    pub outbox: &'a Outbox<'a>,
    pub watcher: Option<&'a Watcher>,
    pub groups: &'a Mutex<LinkGroups>,
    pub clock: Time,
    pub findings: &'a Findings,
}

/// Where the walk is. Paths can be far longer than the kernel takes, so each step holds only its own name.
struct Trail<'a> {
    above: Option<&'a Trail<'a>>,
    depth: u32,
    parent: BorrowedFd<'a>,
    parent_watch: Option<WatchId>,
    name: &'a [u8],
}

impl Trail<'_> {
    fn steps(&self) -> Vec<&[u8]> {
        let mut steps: Vec<_> =
            std::iter::successors(Some(self), |trail| trail.above).map(|trail| trail.name).collect();
        steps.reverse();
        steps
    }

    fn path_from_root(&self) -> Vec<u8> {
        self.steps()[1..].join(&b'/')
    }

    fn failure(&self, error: io::Error) -> Failure {
        Failure::internal(format!("cannot capture {}: {error}", super::shown(&self.steps().join(&b'/'))))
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
        let trail = Trail { above: None, depth: 0, parent: CWD, parent_watch: None, name: path };
        let root = self.folder(&trail, stamp, cached)?;
        if root.entry.link().is_some_and(|listing| listing.height > MAX_HEIGHT) {
            return Err(too_deep(&trail));
        }
        Ok(root)
    }

    fn visit(&self, trail: &Trail<'_>, cached: Option<Item>) -> Result<Found, Failure> {
        let Some(stamp) = access::stamp(trail.parent, trail.name, self.clock).map_err(|error| trail.failure(error))?
        else {
            return Ok(Found::Nothing);
        };
        let is_folder = stamp.file_type() == FileType::Directory;
        if self.exclusions.excludes(&trail.path_from_root(), is_folder) {
            self.findings.excluded_alias.fetch_or(is_folder || stamp.is_hard_link(), Relaxed);
            return Ok(Found::Nothing);
        }
        let leaf = match stamp.file_type() {
            FileType::Directory => return self.folder(trail, stamp, cached).map(Found::Item),
            FileType::RegularFile | FileType::Symlink | FileType::Fifo if stamp.is_hard_link() => {
                self.hard_link(trail, stamp.inode, cached)
            }
            FileType::RegularFile | FileType::Symlink | FileType::Fifo => self.leaf(trail, stamp, cached),
            _ => return Ok(Found::Skipped),
        };
        leaf.map(Found::Item).map_err(|error| trail.failure(error))
    }

    fn hard_link(&self, trail: &Trail<'_>, inode: Inode, cached: Option<Item>) -> io::Result<Item> {
        let shared = lock(&self.findings.hard_links).entry(inode).or_default().clone();
        let mut shared = lock(&shared);
        let first = match &mut *shared {
            Some(first) => first,
            // Stamped again under the lock, since a name whose read failed may have had the mode lifted.
            none => {
                let stamp = access::stamp(trail.parent, trail.name, self.clock)?.ok_or(io::ErrorKind::NotFound)?;
                none.insert(self.leaf(trail, stamp, cached)?)
            }
        };
        Ok(Item { entry: Entry { name: trail.name.to_vec(), ..first.entry.clone() }, stamp: first.stamp, folder: None })
    }

    fn leaf(&self, trail: &Trail<'_>, stamp: Stamp, cached: Option<Item>) -> io::Result<Item> {
        let cached = match cached {
            Some(cached) if self.is_unchanged(trail, &cached, &stamp) => return Ok(cached),
            other => other,
        };
        let body = match stamp.file_type() {
            FileType::Symlink => Body::Symlink(readlinkat(trail.parent, trail.name, Vec::new())?.into_bytes()),
            FileType::Fifo => Body::Fifo,
            _ if stamp.size == 0 => Body::File(None),
            _ => {
                let builder = ContentBuilder::new(self.outbox, self.place.chunking());
                let (content, read_bytes) = Opened::file(trail.parent, trail.name, &stamp)?.content(&stamp, builder)?;
                self.findings.read_bytes.fetch_add(read_bytes, Relaxed);
                Body::File(content)
            }
        };
        let link_group = lock(self.groups).number(&stamp);
        Ok(Item { entry: Entry { link_group, ..entry(trail, &stamp, cached.as_ref(), body) }, stamp, folder: None })
    }

    fn is_unchanged(&self, trail: &Trail<'_>, cached: &Item, stamp: &Stamp) -> bool {
        let Strategy { changes, doubted, proof, .. } = self.strategy;
        let is_proven = match proof {
            Proof::Stamp => true,
            Proof::SettledStamp => cached.stamp.is_settled,
            Proof::Content => false,
        };
        is_proven
            && cached.stamp.matches(stamp)
            && !changes.has_name(trail.parent_watch, trail.name)
            && !doubted.contains(&stamp.inode.1)
            && self.outbox.known.has(cached.entry.link())
    }

    fn folder(&self, trail: &Trail<'_>, stamp: Stamp, mut cached: Option<Item>) -> Result<Item, Failure> {
        if trail.depth > MAX_HEIGHT {
            return Err(too_deep(trail));
        }
        let opened = Opened::folder(trail.parent, trail.name, &stamp).map_err(|error| trail.failure(error))?;
        let old = cached.as_mut().and_then(|cached| cached.folder.take());
        // A listing that was sent but never committed must be sent again, with all that is new below it.
        let known_listing = cached.as_ref().filter(|_| old.is_some()).and_then(|cached| cached.entry.link().copied());
        let known_listing = known_listing.filter(|listing| self.outbox.known.has(Some(listing)));
        let is_same_folder =
            cached.as_ref().is_some_and(|cached| cached.stamp.is_settled && cached.stamp.matches(&stamp));
        let Folder { children, watch, mut skipped } = *old.unwrap_or_default();
        let old_count = children.len();

        let (watch, mut children, mut visits): (_, _, Visits) = if self.strategy.scans {
            let watch = self.watch(trail, &opened, watch.filter(|_| is_same_folder));
            (watch, Vec::new(), pair(opened.names().map_err(|error| trail.failure(error))?, children))
        } else {
            let (kept, visits) = self.select(watch, children, known_listing.is_some());
            (watch, kept, Box::new(visits.into_iter()))
        };
        skipped.retain(|path| {
            !self.strategy.scans && !path.contains(&b'/') && !self.strategy.changes.has_name(watch, path)
        });

        let visit = |(name, cached): Visit| {
            let before = cached.as_ref().map(|cached| cached.entry.clone());
            let (above, depth) = (Some(trail), trail.depth + 1);
            let found =
                self.visit(&Trail { above, depth, parent: opened.as_fd(), parent_watch: watch, name: &name }, cached)?;
            Ok((name, before, found))
        };
        let mut is_changed = false;
        children.reserve_exact(visits.len());
        while visits.len() > 0 {
            let batch: Vec<Visit> = visits.by_ref().take(VISITS_AT_ONCE).collect();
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
            _ => build_directory(self.outbox, children.iter().map(|child| child.entry.clone()))
                .map_err(|error| trail.failure(error))?,
        };
        let mut folder = Box::new(Folder { children, watch, skipped: Vec::new() });
        folder.skipped = all_skipped(&folder, skipped);
        Ok(Item { entry: entry(trail, &stamp, cached.as_ref(), Body::Directory(listing)), stamp, folder: Some(folder) })
    }

    fn watch(&self, trail: &Trail<'_>, folder: &Opened, existing: Option<WatchId>) -> Option<WatchId> {
        let watch = self.watcher.and_then(|watcher| {
            let watch = existing.or_else(|| watcher.add(folder.as_fd()))?;
            watcher.locate(watch, self.place, trail.parent_watch);
            Some(watch)
        });
        self.findings.unwatched_folder.fetch_or(watch.is_none(), Relaxed);
        watch
    }

    /// Splits a folder into the children that stay as they are and the names to visit.
    fn select(&self, watch: Option<WatchId>, mut children: Vec<Item>, is_known: bool) -> (Vec<Item>, Vec<Visit>) {
        let changes = &self.strategy.changes;
        let mut names: HashSet<&[u8]> = changes.names(watch).collect();
        let needs_visit = |child: &mut Item| {
            (!names.is_empty() && names.remove(child.entry.name.as_slice()))
                || child.folder.as_ref().is_some_and(|folder| changes.reach(folder.watch))
                || !(is_known || self.outbox.known.has(child.entry.link()))
        };
        let mut visits: Vec<Visit> =
            children.extract_if(.., needs_visit).map(|child| (child.entry.name.clone(), Some(child))).collect();
        visits.extend(names.into_iter().map(|name| (name.to_vec(), None)));
        (children, visits)
    }
}

/// A name, and what it was before.
type Visit = (Vec<u8>, Option<Item>);
type Visits = Box<dyn ExactSizeIterator<Item = Visit>>;

/// Both lists are in rising order of name.
fn pair(names: Vec<Vec<u8>>, cached: Vec<Item>) -> Visits {
    let mut cached = cached.into_iter().peekable();
    let with_cached = move |name: Vec<u8>| {
        while cached.next_if(|item| item.entry.name < name).is_some() {}
        let item = cached.next_if(|item| item.entry.name == name);
        (name, item)
    };
    Box::new(names.into_iter().map(with_cached))
}

/// A mode or time that has not moved since a restore keeps the checkpoint's value, even where the disk got another:
/// transcripts get fresh times, and file systems round.
fn entry(trail: &Trail<'_>, stamp: &Stamp, cached: Option<&Item>, body: Body) -> Entry {
    let cached = cached.filter(|cached| cached.stamp.inode == stamp.inode);
    let same_mode = cached.filter(|cached| cached.stamp.permissions() == stamp.permissions());
    let same_time = cached.filter(|cached| cached.stamp.mtime() == stamp.mtime());
    Entry {
        name: if trail.depth == 0 { Vec::new() } else { trail.name.to_vec() },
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

fn too_deep(trail: &Trail<'_>) -> Failure {
    Reason::CheckpointTooLarge.because(format!(
        "folders are nested about {MAX_HEIGHT} deep or more in {}; flatten them, or add them to the agent's `exclude`",
        super::shown(&trail.steps().join(&b'/'))
    ))
}
