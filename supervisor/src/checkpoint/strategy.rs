//! Chooses how much of a root a capture must examine to find every change.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cairn_shared::sync::lock;
use rustix::fs::{AtFlags, CWD, FileType, OFlags, StatxAttributes, StatxFlags, statfs, statx};

use super::access;
use super::changes::Changes;
use super::root::Root;
use super::tree::{Folder, Item, Time};
use super::watch::Watcher;
use super::writers::Writers;

/// The magic numbers of ext4, XFS and Btrfs, which are known to update a file's times on a write through `mmap`. tmpfs
/// does not.
const SYSTEMS_THAT_STAMP_MAPPED_WRITES: [u32; 3] = [0xef53, 0x5846_5342, 0x9123_683e];
const OVERLAY: u32 = 0x794c_7630;

/// Why a root's mirror is being refreshed.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Capture {
        /// The files that frozen processes could write at the turn's end and at its start.
        writers: [&'a Writers; 2],
        /// How many calls have tried to make a hard link in this sandbox, if that is known.
        link_calls: Option<u64>,
    },
    /// To check the files before a turn. None of the agent's processes has run since the last capture or restore, so a
    /// change can only have come from outside the sandbox.
    Check,
}

/// The evidence needed to treat a file as unchanged when inotify reported nothing for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    /// Its stamp matches the mirror's.
    Stamp,
    /// Its stamp matches the mirror's, and that one is settled (see `Stamp::is_settled`).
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

impl Strategy {
    /// The cheapest way to refresh the root's mirror that cannot miss a change.
    pub fn choose(root: &Root, purpose: Purpose<'_>, watcher: Option<&Watcher>, device: u64) -> Self {
        let take_changes = || watcher.map_or_else(Changes::unknown, |watcher| watcher.take(root.kind));
        let Some(folder) = root.folder() else {
            return Self { scans: true, changes: take_changes(), must_read: HashSet::new(), proof: Proof::Content };
        };
        let (writers, least_proof, may_have_linked) = match &purpose {
            Purpose::Capture { writers, link_calls } => {
                (writers.as_slice(), Proof::SettledStamp, link_calls.is_none() || *link_calls != root.link_calls)
            }
            Purpose::Check => (&[][..], Proof::Stamp, true),
        };
        let system = statfs(&root.path).ok().and_then(|system| u32::try_from(system.f_type).ok()).unwrap_or_default();
        let mut must_read: HashSet<u64> = writers.iter().flat_map(|it| it.within(&root.path, device)).collect();
        if let Some(watcher) = watcher.filter(|_| !must_read.is_empty()) {
            touch_inodes(folder, &must_read, watcher);
        }
        let (changes, mut changed_links) = (take_changes(), HashSet::new());
        add_changed_hard_links(folder, &changes, &mut changed_links);
        must_read.extend(&changed_links);

        let is_turn = matches!(purpose, Purpose::Capture { .. });
        let lacks_events = changes.are_incomplete || !root.is_watched;
        // Where a write through `mmap` updates no timestamp, its inotify event is the only sign of it.
        let needs_events = is_turn && !SYSTEMS_THAT_STAMP_MAPPED_WRITES.contains(&system);
        let is_unknown = |it: &&Writers| it.are_unknown || (system == OVERLAY && it.map_nameless_file(&root.path));
        let has_unknown_writers = writers.iter().any(is_unknown);
        let may_miss_write = has_unknown_writers || (needs_events && (lacks_events || !root.shows_mapped_writes));
        let proof = if may_miss_write { Proof::Content } else { least_proof };

        // Hard links cannot cross mounts. If the root is not a mount of its own, its files may have names outside it.
        let has_unwatched_names = is_turn && (root.has_excluded_alias || !is_mount(&root.path));
        let mut elsewhere = HashMap::new();
        if is_turn && !lock(&root.groups).is_empty() {
            count_names_elsewhere(folder, &mut elsewhere);
            elsewhere.retain(|_, names| *names > 0);
        }
        // A mapped write through a name outside the mirror leaves neither an event nor a timestamp, so read every file
        // that has such a name.
        must_read.extend(elsewhere.keys().filter(|_| needs_events));

        let path = root.path.as_os_str().as_bytes();
        let may_have_new_alias =
            || has_unwatched_names || changes.may_hide_alias() || !are_changes_unaliased(CWD, path, folder, &changes);
        let scans = lacks_events
            || proof == Proof::Content
            || (is_turn && root.needs_scan)
            || (changes.has_moved_folder && root.exclusions.names_parents())
            || !changed_links.is_empty()
            || !elsewhere.is_empty()
            || (may_have_linked && may_have_new_alias());
        Self { scans, changes, must_read, proof }
    }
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

/// Collects the inode of each changed name that is a hard link in the mirror, since its other names got no event.
fn add_changed_hard_links(folder: &Folder, changes: &Changes, inodes: &mut HashSet<u64>) {
    let changed = changes.names(folder.watch).filter_map(|name| folder.child(name));
    inodes.extend(changed.filter(|child| child.stamp.is_hard_link()).map(|child| child.stamp.inode.1));
    for subfolder in changes.subfolders(folder.watch).filter_map(|name| folder.subfolder(name)) {
        add_changed_hard_links(subfolder, changes, inodes);
    }
}

/// Whether none of the changed names is now a hard link, and no folder was added, removed or replaced. It returns
/// `false` on any error.
fn are_changes_unaliased(parent: BorrowedFd<'_>, name: &[u8], folder: &Folder, changes: &Changes) -> bool {
    if changes.names(folder.watch).chain(changes.subfolders(folder.watch)).next().is_none() {
        return true;
    }
    let Ok(opened) = access::open(parent, name, OFlags::DIRECTORY) else { return false };
    let is_unaliased = |name: &[u8]| {
        let Ok(now) = access::stamp(opened.as_fd(), name, Time::coarse()) else { return false };
        let [was, is] = [folder.child(name).map(|child| child.stamp), now]
            .map(|stamp| stamp.filter(|stamp| stamp.file_type() == FileType::Directory).map(|stamp| stamp.inode));
        was == is && !now.is_some_and(|stamp| stamp.is_hard_link())
    };
    let is_unaliased_below =
        |name| folder.subfolder(name).is_none_or(|it| are_changes_unaliased(opened.as_fd(), name, it, changes));
    changes.names(folder.watch).all(is_unaliased) && changes.subfolders(folder.watch).all(is_unaliased_below)
}
