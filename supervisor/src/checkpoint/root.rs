//! One of the three roots: its mirror, and the choice of how much of it a capture must examine to find every change.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use cairn_shared::Failure;
use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{Entry, Roots, build_directory};
use rustix::fs::{AtFlags, CWD, FileType, OFlags, StatxAttributes, StatxFlags, statfs, statx};

use super::access;
use super::known::ObjectSender;
use super::paths::RootKind;
use super::tree::{Folder, Item, LinkGroups, Time};
use super::walk::{Findings, Proof, Strategy, Walk};
use super::watch::{Changes, Watcher};
use super::writers::Writers;

/// The magic numbers of ext4, XFS and Btrfs, which are known to update a file's times on a write through `mmap`. tmpfs
/// does not.
const SYSTEMS_THAT_STAMP_MAPPED_WRITES: [u32; 3] = [0xef53, 0x5846_5342, 0x9123_683e];

/// Why a root's mirror is being refreshed.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// To capture a turn. It holds the files that frozen processes could write at the turn's end and at its start.
    Capture([&'a Writers; 2]),
    /// To check the files before a turn. None of the agent's processes has run since the last capture or restore, so a
    /// change can only have come from outside the sandbox.
    Check,
}

pub struct Root {
    pub kind: RootKind,
    pub path: PathBuf,
    pub exclusions: Exclusions,
    pub groups: Mutex<LinkGroups>,
    /// The mirror. If it is `None`, the next refresh reads everything.
    pub tree: Option<Item>,
    /// Whether every folder in the tree has a watch.
    pub is_watched: bool,
    /// Whether a captured file may also have a hard link at an excluded path, through which a write would go unnoticed.
    pub has_excluded_alias: bool,
}

pub struct Refreshed {
    pub entry: Entry,
    pub read_bytes: u64,
    pub scanned: bool,
}

impl Root {
    pub fn new(kind: RootKind, path: PathBuf) -> Self {
        let (exclusions, groups) = Default::default();
        Self { kind, path, exclusions, groups, tree: None, is_watched: false, has_excluded_alias: false }
    }

    pub fn exclude(&mut self, exclusions: Exclusions) {
        self.exclusions = exclusions;
        // Force a scan, which is the only way to find what the new patterns add or remove.
        self.has_excluded_alias = true;
    }

    pub fn skipped(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.folder().into_iter().flat_map(|folder| &folder.skipped)
    }

    fn folder(&self) -> Option<&Folder> {
        self.tree.as_ref()?.folder.as_deref()
    }

    /// Brings the mirror up to date, and sends the new objects. If the walk fails, the mirror is dropped and the next
    /// call reads everything.
    pub fn refresh(
        &mut self,
        purpose: Purpose<'_>,
        watcher: Option<&Watcher>,
        sender: &ObjectSender<'_>,
    ) -> Result<Refreshed, Failure> {
        let (path, clock) = (self.path.as_os_str().as_bytes(), Time::coarse());
        let cannot = |error| Failure::internal(format!("cannot capture {}: {error}", self.path.display()));
        let stamp = access::stamp(CWD, path, clock).map_err(cannot)?;
        let Some(stamp) = stamp.filter(|stamp| stamp.file_type() == FileType::Directory) else {
            self.tree = None;
            build_directory(sender, Vec::new()).map_err(cannot)?;
            return Ok(Refreshed { entry: Roots::empty_root(), read_bytes: 0, scanned: true });
        };
        self.tree.take_if(|tree| tree.stamp.inode != stamp.inode);

        let (strategy, findings) = (self.strategy(purpose, watcher, stamp.inode.0), Findings::default());
        let Self { kind, ref exclusions, ref groups, .. } = *self;
        let walk = Walk {
            root_kind: kind,
            strategy: &strategy,
            exclusions,
            sender,
            watcher,
            groups,
            clock,
            findings: &findings,
        };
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

    /// Chooses the cheapest way to refresh the mirror that cannot miss a change.
    fn strategy(&self, purpose: Purpose<'_>, watcher: Option<&Watcher>, device: u64) -> Strategy {
        let (writers, least_proof) = match &purpose {
            Purpose::Capture(writers) => (writers.as_slice(), Proof::SettledStamp),
            Purpose::Check => (&[][..], Proof::Stamp),
        };
        let mut must_read: HashSet<u64> =
            writers.iter().flat_map(|writers| writers.within(&self.path, device)).collect();
        if let Some((folder, watcher)) = self.folder().zip(watcher).filter(|_| !must_read.is_empty()) {
            touch_inodes(folder, &must_read, watcher);
        }
        let changes = watcher.map_or_else(Changes::unknown, |watcher| watcher.take(self.kind));
        if let Some(folder) = self.folder() {
            add_changed_hard_links(folder, &changes, &mut must_read);
        }

        let is_turn = matches!(purpose, Purpose::Capture(_));
        let lacks_events = changes.are_incomplete || !self.is_watched;
        // Hard links cannot cross mounts. If the root is not a mount of its own, its files may have names outside it.
        let has_unwatched_names = is_turn && (self.has_excluded_alias || !is_mount(&self.path));
        // Where a write through `mmap` updates no timestamp, its inotify event is the only sign of it.
        let needs_events = is_turn && !stamps_mapped_writes(&self.path);
        let has_unknown_writers = writers.iter().any(|writers| writers.are_unknown);
        let proof = if has_unknown_writers || (needs_events && lacks_events) { Proof::Content } else { least_proof };
        // A mapped write through a name outside the mirror leaves neither an event nor a timestamp, so read every file
        // that has such a name.
        if let Some(folder) = self.folder().filter(|_| needs_events && has_unwatched_names) {
            let mut elsewhere = HashMap::new();
            count_names_elsewhere(folder, &mut elsewhere);
            must_read.extend(elsewhere.into_iter().filter(|(_, names)| *names > 0).map(|(inode, _)| inode));
        }
        let path = self.path.as_os_str().as_bytes();
        let scans = lacks_events
            || has_unwatched_names
            || proof == Proof::Content
            || changes.may_hide_alias()
            || !self.folder().is_some_and(|folder| are_changes_unaliased(CWD, path, folder, &changes));
        Strategy { scans, changes, must_read, proof }
    }
}

fn stamps_mapped_writes(root: &Path) -> bool {
    let system = statfs(root).ok().and_then(|system| u32::try_from(system.f_type).ok());
    system.is_some_and(|system| SYSTEMS_THAT_STAMP_MAPPED_WRITES.contains(&system))
}

/// Counts, for each hard-linked inode, how many of its names are outside `folder`.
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

/// Records a change for every name of these inodes, so that the walk visits them.
fn touch_inodes(folder: &Folder, inodes: &HashSet<u64>, watcher: &Watcher) {
    for child in &folder.children {
        match (&child.folder, folder.watch) {
            (Some(folder), _) => touch_inodes(folder, inodes, watcher),
            (None, Some(watch)) if inodes.contains(&child.stamp.inode.1) => watcher.touch(watch, &child.entry.name),
            _ => {}
        }
    }
}

/// Adds the inode of each changed name that is a hard link to `must_read`, since its other names got no event.
fn add_changed_hard_links(folder: &Folder, changes: &Changes, must_read: &mut HashSet<u64>) {
    let changed = changes.names(folder.watch).filter_map(|name| folder.child(name));
    must_read.extend(changed.filter(|child| child.stamp.is_hard_link()).map(|child| child.stamp.inode.1));
    for (_, folder) in folder.subfolders().filter(|(_, folder)| changes.affects(folder.watch)) {
        add_changed_hard_links(folder, changes, must_read);
    }
}

/// Whether visiting the changed names is enough: none of them is or was a hard link, and no folder was added, removed
/// or replaced. It returns `false` on any error.
fn are_changes_unaliased(parent: BorrowedFd<'_>, name: &[u8], folder: &Folder, changes: &Changes) -> bool {
    if !changes.affects(folder.watch) {
        return true;
    }
    let Ok(opened) = access::open(parent, name, OFlags::DIRECTORY) else { return false };
    let is_unaliased = |name: &[u8]| {
        let Ok(now) = access::stamp(opened.as_fd(), name, Time::coarse()) else { return false };
        let stamps = [folder.child(name).map(|child| child.stamp), now];
        let [was, is] =
            stamps.map(|stamp| stamp.filter(|stamp| stamp.file_type() == FileType::Directory).map(|stamp| stamp.inode));
        was == is && !stamps.iter().flatten().any(|stamp| stamp.is_hard_link())
    };
    changes.names(folder.watch).all(is_unaliased)
        && folder.subfolders().all(|(name, folder)| are_changes_unaliased(opened.as_fd(), name, folder, changes))
}
