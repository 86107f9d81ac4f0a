//! The names in one root that inotify has reported.
//!
//! A write is reported only under the name by which the file was opened, and not under its other hard links, which this
//! code calls aliases. A capture can `stat` a changed name that still exists to see whether it has any. But after
//! `ln a b; echo x >> b; rm b` nothing points to `a`, and in a new folder not even `b` is reported. So if a turn may have
//! made a hard link, [`Changes::may_hide_alias`] says whether that could have happened.

use std::collections::{HashMap, HashSet};

use rustix::fs::inotify::ReadFlags;

use super::watch::WatchId;

/// The most changed names to record for one root. Beyond this, its changes are marked as incomplete.
const MAX_NAMES: usize = 100_000;

/// The changes in one root since they were last taken.
#[derive(Default)]
pub struct Changes {
    /// Each folder that has changed, and each of their ancestors.
    folders: HashMap<WatchId, FolderChanges>,
    name_count: usize,
    /// The inotify cookies of renames that moved a new name away, and whose destination has not been reported.
    pending_renames: HashSet<u32>,
    has_seen_alias: bool,
    pub has_moved_folder: bool,
    /// Whether some events were lost or never collected.
    pub are_incomplete: bool,
}

#[derive(Default)]
struct FolderChanges {
    /// A name's value says whether it is new: created during this turn, or renamed from a new name.
    names: HashMap<Vec<u8>, bool>,
    /// The subfolders that have changes in or below them, by their names in the mirror.
    subfolders: Vec<Vec<u8>>,
}

impl Changes {
    pub fn unknown() -> Self {
        Self { are_incomplete: true, ..Self::default() }
    }

    /// Whether a folder came or went, or a new name was removed, replaced or moved out of the watched folders.
    pub fn may_hide_alias(&self) -> bool {
        self.has_seen_alias || !self.pending_renames.is_empty()
    }

    pub fn names(&self, watch: Option<WatchId>) -> impl Iterator<Item = &[u8]> {
        self.of(watch).into_iter().flat_map(|folder| folder.names.keys()).map(Vec::as_slice)
    }

    /// The names of the subfolders that have changes in or below them.
    pub fn subfolders(&self, watch: Option<WatchId>) -> impl Iterator<Item = &[u8]> {
        self.of(watch).into_iter().flat_map(|folder| &folder.subfolders).map(Vec::as_slice)
    }

    pub fn has_name(&self, watch: Option<WatchId>, name: &[u8]) -> bool {
        self.of(watch).is_some_and(|folder| folder.names.contains_key(name))
    }

    fn of(&self, watch: Option<WatchId>) -> Option<&FolderChanges> {
        self.folders.get(&watch?)
    }

    /// Notes that something changed in or below a folder. Returns whether that is news.
    pub fn mark(&mut self, watch: WatchId) -> bool {
        let is_news = !self.folders.contains_key(&watch);
        self.folders.entry(watch).or_default();
        is_news
    }

    pub fn record_subfolder(&mut self, parent: WatchId, name: &[u8]) {
        self.folders.entry(parent).or_default().subfolders.push(name.to_vec());
    }

    pub fn record(&mut self, watch: WatchId, name: &[u8], flags: ReadFlags, cookie: u32) {
        let names = &mut self.folders.entry(watch).or_default().names;
        let before = names.get(name).copied();
        if before.is_none() && self.name_count >= MAX_NAMES {
            self.are_incomplete = true;
            return;
        }
        let was_new = before == Some(true);
        let is_renamed_from_new = flags.contains(ReadFlags::MOVED_TO) && self.pending_renames.remove(&cookie);
        // A name stays new after it is renamed away, because swapping two names (`RENAME_EXCHANGE`) gives the same
        // events and leaves both in place.
        let is_new = was_new || is_renamed_from_new || flags.contains(ReadFlags::CREATE);
        if before != Some(is_new) {
            self.name_count += usize::from(before.is_none());
            names.insert(name.to_vec(), is_new);
        }

        let is_replaced = flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_TO);
        let comes_or_goes = is_replaced || flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_FROM);
        self.has_seen_alias |= (was_new && is_replaced) || (flags.contains(ReadFlags::ISDIR) && comes_or_goes);
        self.has_moved_folder |= flags.contains(ReadFlags::ISDIR | ReadFlags::MOVED_FROM);
        if was_new && flags.contains(ReadFlags::MOVED_FROM) {
            self.has_seen_alias |= self.pending_renames.len() >= MAX_NAMES;
            if !self.has_seen_alias {
                self.pending_renames.insert(cookie);
            }
        }
    }
}
