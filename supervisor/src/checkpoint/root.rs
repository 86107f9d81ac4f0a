//! One of the three roots: what is remembered of it, and how little of it a capture may look at.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use cairn_shared::Failure;
use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{Entry, Roots, build_directory};
use rustix::fs::{AtFlags, CWD, FileType, OFlags, StatxAttributes, StatxFlags, statfs, statx};

use super::Place;
use super::access;
use super::known::Outbox;
use super::tree::{Folder, Item, LinkGroups, Time};
use super::walk::{Findings, Proof, Strategy, Walk};
use super::watch::{Changes, Watcher};
use super::writers::Writers;

/// ext4, XFS and Btrfs, which are known to move a file's times at a write through `mmap`. tmpfs moves none.
const SYSTEMS_THAT_STAMP_MAPPED_WRITES: [u32; 3] = [0xef53, 0x5846_5342, 0x9123_683e];

/// Why a root is looked at.
#[derive(Clone, Copy)]
pub enum Occasion<'a> {
    /// A turn has run, with these writers at its end and at its start.
    Capture([&'a Writers; 2]),
    /// None of the agent's processes has run, so only an outsider can have changed anything.
    Check,
}

pub struct Root {
    pub place: Place,
    pub path: PathBuf,
    pub exclusions: Exclusions,
    pub groups: Mutex<LinkGroups>,
    pub tree: Option<Item>,
    /// Whether every folder in the tree has a watch.
    pub is_watched: bool,
    /// Whether captured files may have names among what is excluded.
    pub has_excluded_alias: bool,
}

pub struct Refreshed {
    pub entry: Entry,
    pub read_bytes: u64,
    pub scanned: bool,
}

impl Root {
    pub fn new(place: Place, path: PathBuf) -> Self {
        let (exclusions, groups) = Default::default();
        Self { place, path, exclusions, groups, tree: None, is_watched: false, has_excluded_alias: false }
    }

    pub fn exclude(&mut self, exclusions: Exclusions) {
        self.exclusions = exclusions;
        // Only a scan can tell what they leave out or let in.
        self.has_excluded_alias = true;
    }

    pub fn skipped(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.folder().into_iter().flat_map(|folder| &folder.skipped)
    }

    fn folder(&self) -> Option<&Folder> {
        self.tree.as_ref()?.folder.as_deref()
    }

    /// If this fails, the tree is forgotten and the next call reads everything.
    pub fn refresh(
        &mut self,
        occasion: Occasion<'_>,
        watcher: Option<&Watcher>,
        outbox: &Outbox<'_>,
    ) -> Result<Refreshed, Failure> {
        let (path, clock) = (self.path.as_os_str().as_bytes(), Time::coarse());
        let cannot = |error| Failure::internal(format!("cannot capture {}: {error}", self.path.display()));
        let stamp = access::stamp(CWD, path, clock).map_err(cannot)?;
        let Some(stamp) = stamp.filter(|stamp| stamp.file_type() == FileType::Directory) else {
            self.tree = None;
            build_directory(outbox, Vec::new()).map_err(cannot)?;
            return Ok(Refreshed { entry: Roots::empty_root(), read_bytes: 0, scanned: true });
        };
        self.tree.take_if(|tree| tree.stamp.inode != stamp.inode);

        let (strategy, findings) = (self.strategy(occasion, watcher, stamp.inode.0), Findings::default());
        let Self { place, ref exclusions, ref groups, .. } = *self;
        let walk = Walk { place, strategy: &strategy, exclusions, outbox, watcher, groups, clock, findings: &findings };
        let cached = self.tree.take();
        let tree = match watcher {
            Some(watcher) => watcher.ignoring_modes(|| walk.root(path, stamp, cached)),
            None => walk.root(path, stamp, cached),
        }?;

        if strategy.scans {
            self.is_watched = !findings.unwatched_folder.into_inner();
            self.has_excluded_alias = findings.excluded_alias.into_inner();
        }
        let entry = self.tree.insert(tree).entry.clone();
        Ok(Refreshed { entry, read_bytes: findings.read_bytes.into_inner(), scanned: strategy.scans })
    }

    fn strategy(&self, occasion: Occasion<'_>, watcher: Option<&Watcher>, device: u64) -> Strategy {
        let (writers, least_proof) = match &occasion {
            Occasion::Capture(writers) => (writers.as_slice(), Proof::SettledStamp),
            Occasion::Check => (&[][..], Proof::Stamp),
        };
        let mut doubted: HashSet<u64> = writers.iter().flat_map(|writers| writers.within(&self.path, device)).collect();
        if let Some((folder, watcher)) = self.folder().zip(watcher).filter(|_| !doubted.is_empty()) {
            touch_inodes(folder, &doubted, watcher);
        }
        let changes = watcher.map_or_else(Changes::unknown, |watcher| watcher.take(self.place));
        if let Some(folder) = self.folder() {
            doubt_changed_hard_links(folder, &changes, &mut doubted);
        }

        let is_turn = matches!(occasion, Occasion::Capture(_));
        let lacks_events = changes.are_incomplete || !self.is_watched;
        // Hard links cannot cross mounts, but a root that is a plain folder shares its files with all around it.
        let has_unwatched_names = is_turn && (self.has_excluded_alias || !is_mount(&self.path));
        let needs_events = is_turn && !stamps_mapped_writes(&self.path);
        let has_unknown_writers = writers.iter().any(|writers| writers.are_unknown);
        let proof = if has_unknown_writers || (needs_events && lacks_events) { Proof::Content } else { least_proof };
        if let Some(folder) = self.folder().filter(|_| needs_events && has_unwatched_names) {
            let mut elsewhere = HashMap::new();
            count_names_elsewhere(folder, &mut elsewhere);
            doubted.extend(elsewhere.into_iter().filter(|(_, names)| *names > 0).map(|(inode, _)| inode));
        }
        let path = self.path.as_os_str().as_bytes();
        let scans = lacks_events
            || has_unwatched_names
            || proof == Proof::Content
            || changes.may_hide_alias()
            || !self.folder().is_some_and(|folder| are_changes_lone_files(CWD, path, folder, &changes));
        Strategy { scans, changes, doubted, proof }
    }
}

fn stamps_mapped_writes(root: &Path) -> bool {
    let system = statfs(root).ok().and_then(|system| u32::try_from(system.f_type).ok());
    system.is_some_and(|system| SYSTEMS_THAT_STAMP_MAPPED_WRITES.contains(&system))
}

/// For each hard link: how many of its names are not in `folder`.
fn count_names_elsewhere(folder: &Folder, elsewhere: &mut HashMap<u64, u32>) {
    for Item { stamp, folder, .. } in &folder.children {
        match folder {
            Some(folder) => count_names_elsewhere(folder, elsewhere),
            None if stamp.is_hard_link() => {
                let names = elsewhere.entry(stamp.inode.1).or_insert(stamp.links);
                *names = names.saturating_sub(1);
            }
            None => {}
        }
    }
}

fn is_mount(root: &Path) -> bool {
    statx(CWD, root, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|root| root.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn touch_inodes(folder: &Folder, inodes: &HashSet<u64>, watcher: &Watcher) {
    for child in &folder.children {
        match (&child.folder, folder.watch) {
            (Some(folder), _) => touch_inodes(folder, inodes, watcher),
            (None, Some(watch)) if inodes.contains(&child.stamp.inode.1) => watcher.touch(watch, &child.entry.name),
            _ => {}
        }
    }
}

fn doubt_changed_hard_links(folder: &Folder, changes: &Changes, doubted: &mut HashSet<u64>) {
    let changed = changes.names(folder.watch).filter_map(|name| folder.child(name));
    doubted.extend(changed.filter(|child| child.stamp.is_hard_link()).map(|child| child.stamp.inode.1));
    for (_, folder) in folder.subfolders().filter(|(_, folder)| changes.reach(folder.watch)) {
        doubt_changed_hard_links(folder, changes, doubted);
    }
}

/// Whether no changed name has or had another, and no folder has come or gone. In doubt, no.
fn are_changes_lone_files(parent: BorrowedFd<'_>, name: &[u8], folder: &Folder, changes: &Changes) -> bool {
    if !changes.reach(folder.watch) {
        return true;
    }
    let Ok(opened) = access::open(parent, name, OFlags::DIRECTORY) else { return false };
    let is_lone = |name: &[u8]| {
        let Ok(now) = access::stamp(opened.as_fd(), name, Time::coarse()) else { return false };
        let stamps = [folder.child(name).map(|child| child.stamp), now];
        let [was, is] =
            stamps.map(|stamp| stamp.filter(|stamp| stamp.file_type() == FileType::Directory).map(|stamp| stamp.inode));
        was == is && !stamps.iter().flatten().any(|stamp| stamp.is_hard_link())
    };
    changes.names(folder.watch).all(is_lone)
        && folder.subfolders().all(|(name, folder)| are_changes_lone_files(opened.as_fd(), name, folder, changes))
}
