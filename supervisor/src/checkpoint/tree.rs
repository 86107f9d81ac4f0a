//! The in-memory mirror of a root as it was last captured or restored.

use std::collections::HashMap;
use std::time::Duration;

use cairn_shared::format::{Entry, Mtime};
use rustix::fs::{FileType, Stat};
use rustix::time::{ClockId, clock_gettime};

use super::listing::Pages;
use super::watch::WatchId;

/// A device and an inode number.
pub type Inode = (u64, u64);

/// One file, folder or other entry in the mirror: as the checkpoint has it, and as `stat` last described it.
pub struct Item {
    pub entry: Entry,
    pub stamp: Stamp,
    pub folder: Option<Box<Folder>>,
}

#[derive(Default)]
pub struct Folder {
    /// In rising order of name.
    pub children: Vec<Item>,
    pub watch: Option<WatchId>,
    /// The first few sockets and devices at any depth, as paths from here.
    pub skipped: Vec<Vec<u8>>,
    pub pages: Pages,
}

impl Item {
    /// A copy that takes the folder's contents with it.
    pub fn take(&mut self) -> Self {
        Self { entry: self.entry.clone(), stamp: self.stamp, folder: self.folder.take() }
    }
}

impl Folder {
    pub fn position(&self, name: &[u8]) -> Option<usize> {
        self.children.binary_search_by(|child| child.entry.name.as_slice().cmp(name)).ok()
    }

    pub fn child(&self, name: &[u8]) -> Option<&Item> {
        self.position(name).map(|at| &self.children[at])
    }

    pub fn child_mut(&mut self, name: &[u8]) -> Option<&mut Item> {
        self.position(name).map(|at| &mut self.children[at])
    }

    pub fn subfolder(&self, name: &[u8]) -> Option<&Self> {
        self.child(name)?.folder.as_deref()
    }

    pub fn subfolders(&self) -> impl Iterator<Item = (&[u8], &Self)> {
        self.children.iter().filter_map(|child| Some((child.entry.name.as_slice(), child.folder.as_deref()?)))
    }
}

/// Seconds and nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub i64, pub u32);

impl Time {
    /// Reads the coarse clock, from which file systems take their timestamps. No later change gets an earlier time.
    pub fn coarse() -> Self {
        Self::read(ClockId::RealtimeCoarse)
    }

    /// A time later than the timestamp of every change so far. A change is sure to be stamped at or after it only once
    /// [`Self::wait`] has returned.
    pub fn next_tick() -> Self {
        let Self(seconds, nanos) = Self::read(ClockId::Realtime);
        Self(seconds, nanos + 1)
    }

    /// Waits for the coarse clock to reach this time, which takes one tick. It gives up after about 25 ms, in case the
    /// clock was set back.
    pub fn wait(self) {
        for _ in (0..50).take_while(|_| Self::coarse() < self) {
            std::thread::sleep(Duration::from_micros(500));
        }
    }

    fn read(clock: ClockId) -> Self {
        let now = clock_gettime(clock);
        Self::new(now.tv_sec, now.tv_nsec)
    }

    fn new(seconds: i64, nanos: impl TryInto<u32>) -> Self {
        Self(seconds, nanos.try_into().unwrap_or(0))
    }

    fn is_before(self, clock: Self) -> bool {
        // Zero nanoseconds suggests a file system that stores whole seconds, so compare only the seconds.
        if self.1 == 0 { self.0 < clock.0 } else { self < clock }
    }
}

/// The fields of `stat` that show whether an inode has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub inode: Inode,
    pub size: u64,
    pub has_blocks: bool,
    mode: u32,
    pub links: u32,
    mtime: Time,
    pub ctime: Time,
    /// Whether the clock had already passed `ctime` when the stamp was taken, so that any later change must update
    /// `ctime`. If not, a write within the same tick could leave the stamp as it is. Git calls such files "racily
    /// clean".
    pub is_settled: bool,
}

impl Stamp {
    /// `clock` must be read before the file's content is, or a write between the two could be missed.
    pub fn new(stat: &Stat, clock: Time) -> Self {
        let mut stamp = Self {
            inode: (stat.st_dev, stat.st_ino),
            size: stat.st_size.cast_unsigned(),
            has_blocks: stat.st_blocks > 0,
            mode: stat.st_mode,
            links: u32::try_from(stat.st_nlink).unwrap_or(u32::MAX),
            mtime: Time::new(stat.st_mtime, stat.st_mtime_nsec),
            ctime: Time::new(stat.st_ctime, stat.st_ctime_nsec),
            is_settled: false,
        };
        stamp.settle(clock);
        stamp
    }

    pub fn settle(&mut self, clock: Time) {
        self.is_settled = self.ctime.is_before(clock);
    }

    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn permissions(&self) -> u32 {
        self.mode & 0o7777
    }

    pub fn mtime(&self) -> Mtime {
        Mtime { seconds: self.mtime.0, nanos: self.mtime.1 }
    }

    pub fn is_hard_link(&self) -> bool {
        self.links > 1 && self.file_type() != FileType::Directory
    }

    pub fn matches(&self, other: &Self) -> bool {
        let key = |stamp: &Self| (stamp.inode, stamp.size, stamp.mode, stamp.links, stamp.mtime, stamp.ctime);
        key(self) == key(other)
    }
}

/// Assigns an [`Entry::link_group`] number to each inode that has several names. A restore seeds it with the
/// checkpoint's numbers, so that moving to a new sandbox changes no entry.
#[derive(Default)]
pub struct LinkGroups {
    groups: HashMap<Inode, Group>,
    highest: u64,
}

struct Group {
    number: u64,
    /// The inode was restored with one name, because its other names were outside the checkpoint. It keeps its number
    /// all the same.
    was_restored_alone: bool,
}

impl LinkGroups {
    /// If so, the mirror has no hard link.
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn seed(&mut self, stamp: &Stamp, number: u64) {
        self.groups.insert(stamp.inode, Group { number, was_restored_alone: !stamp.is_hard_link() });
        self.highest = self.highest.max(number);
    }

    /// For a new file, which can have the inode number of one that was removed.
    pub fn forget(&mut self, inode: Inode) {
        self.groups.remove(&inode);
    }

    pub fn number(&mut self, stamp: &Stamp) -> u64 {
        match self.groups.get(&stamp.inode) {
            Some(group) if group.was_restored_alone || stamp.is_hard_link() => group.number,
            None if stamp.is_hard_link() => {
                let number = self.highest.wrapping_add(1).max(1);
                self.seed(stamp, number);
                number
            }
            _ => 0,
        }
    }
}
