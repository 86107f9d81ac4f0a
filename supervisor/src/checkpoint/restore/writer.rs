//! Creates the files and folders of a restore's [`Plan`].

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use cairn_shared::format::Body;
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use rayon::prelude::*;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, chmodat, linkat, mkdirat, mknodat, openat,
    symlinkat, utimensat,
};
use rustix::io::Errno;

use super::plan::{NameId, Plan};
use crate::checkpoint::access;
use crate::checkpoint::paths::{RootKind, shown};
use crate::checkpoint::root::Root;
use crate::checkpoint::tree::{Folder, Item, Stamp, Time};
use crate::checkpoint::watch::Watcher;

/// The most components in a path that is passed to the kernel. This many names of 255 bytes fit within `PATH_MAX`.
const NAMES_PER_PATH: usize = 15;

pub struct Writer<'a> {
    plan: &'a Plan<'a>,
    roots: &'a [Root; 3],
    opened: Vec<OwnedFd>,
    watcher: Option<&'a Watcher>,
}

impl<'a> Writer<'a> {
    /// Empties the roots, since an image may come with files in them.
    pub fn new(plan: &'a Plan<'a>, roots: &'a [Root; 3], watcher: Option<&'a Watcher>) -> Result<Self, Failure> {
        let mut writer = Self { plan, roots, opened: Vec::new(), watcher };
        for (id, root) in roots.iter().enumerate() {
            let opened = open_empty(root).map_err(|error| writer.failure(id, error))?;
            writer.opened.push(opened);
        }
        Ok(writer)
    }

    pub fn make_folders(&self, root: NameId) -> Result<(), Failure> {
        self.make_folders_in(self.opened[root].as_fd(), root)
    }

    fn make_folders_in(&self, parent: BorrowedFd<'_>, id: NameId) -> Result<(), Failure> {
        self.subfolders(id).collect::<Vec<_>>().into_par_iter().try_for_each(|id| {
            let entry = self.plan.names[id].entry;
            let mode = Mode::from_raw_mode(entry.mode & 0o777 | 0o700);
            mkdirat(parent, &entry.name, mode).map_err(|error| self.failure(id, error.into()))?;
            if self.subfolders(id).next().is_none() {
                return Ok(());
            }
            let opened =
                access::open(parent, &entry.name, OFlags::DIRECTORY).map_err(|error| self.failure(id, error))?;
            self.make_folders_in(opened.as_fd(), id)
        })
    }

    fn subfolders(&self, id: NameId) -> impl Iterator<Item = NameId> {
        let is_folder = |id: &NameId| matches!(self.plan.names[*id].entry.body, Body::Directory(_));
        self.plan.names[id].children.iter().copied().filter(is_folder)
    }

    pub fn write(&self, id: NameId, mut offsets: impl Iterator<Item = u64>, content: &[u8]) -> Result<(), Failure> {
        self.at(id, |parent, path| {
            let file = self.open_file(parent, path, id)?;
            offsets.try_for_each(|offset| file.write_all_at(content, offset))
        })
    }

    /// Finishes the first name of an inode, and links the other names to it. This must come before `finish` takes their
    /// stamps, because adding a link updates the inode's change time.
    pub fn make_hard_links(&self, names: &[NameId]) -> Result<(), Failure> {
        let Some((&first, rest)) = names.split_first() else { return Ok(()) };
        self.at(first, |parent, path| self.finish_leaf(parent, path, first).map(drop))?;
        rest.iter().try_for_each(|&id| {
            let (from, from_path) = self.short_path(first).map_err(|error| self.failure(first, error))?;
            let from = from.as_ref().unwrap_or(&self.opened[self.plan.names[first].root]);
            self.at(id, |parent, path| Ok(linkat(from, &from_path, parent, path, AtFlags::empty())?))
        })
    }

    /// Creates the entries that no chunk was written to, sets modes and times, and returns the root's mirror. A folder
    /// is finished after its contents, which would otherwise change its time or be locked out by its mode.
    pub fn finish(&self, root: NameId) -> Result<Item, Failure> {
        let item = self.finish_item(CWD, self.roots[root].path.as_os_str().as_bytes(), root)?;
        if let Some((watcher, folder)) = self.watcher.zip(item.folder.as_deref()) {
            locate_watches(watcher, self.roots[root].kind, None, folder);
        }
        Ok(item)
    }

    fn finish_item(&self, parent: BorrowedFd<'_>, path: &[u8], id: NameId) -> Result<Item, Failure> {
        let (name, failure) = (&self.plan.names[id], |error| self.failure(id, error));
        let (entry, root) = (name.entry.clone(), &self.roots[name.root]);
        if entry.link_group != 0 {
            let stamp = stamp(parent, path).map_err(failure)?;
            lock(&root.groups).seed(&stamp, entry.link_group);
            return Ok(Item { entry, stamp, folder: None });
        }
        if !matches!(entry.body, Body::Directory(_)) {
            return Ok(Item { entry, stamp: self.finish_leaf(parent, path, id).map_err(failure)?, folder: None });
        }
        let opened = access::open(parent, path, OFlags::DIRECTORY).map_err(failure)?;
        let finish = |&id: &NameId| self.finish_item(opened.as_fd(), &self.plan.names[id].entry.name, id);
        // In two steps, because collecting a parallel iterator into a `Result` holds every item twice.
        let finished: Vec<Result<Item, Failure>> = name.children.par_iter().map(finish).collect();
        let mut children: Vec<Item> = finished.into_iter().collect::<Result<_, _>>()?;
        children.shrink_to_fit();
        let watch = self.watcher.and_then(|watcher| watcher.add(opened.as_fd()));
        let stamp = self.set_metadata(parent, path, id).map_err(failure)?;
        Ok(Item { entry, stamp, folder: Some(Box::new(Folder { children, watch, skipped: Vec::new() })) })
    }

    fn finish_leaf(&self, parent: BorrowedFd<'_>, path: &[u8], id: NameId) -> io::Result<Stamp> {
        match &self.plan.names[id].entry.body {
            Body::File(Some(content)) if content.hole_bytes == 0 => {}
            Body::File(content) => {
                self.open_file(parent, path, id)?.set_len(content.map_or(0, |link| link.length()))?
            }
            Body::Symlink(target) => symlinkat(target, parent, path)?,
            Body::Fifo => mknodat(parent, path, FileType::Fifo, Mode::RUSR, 0)?,
            Body::Directory(_) => {}
        }
        self.set_metadata(parent, path, id)
    }

    fn set_metadata(&self, parent: BorrowedFd<'_>, path: &[u8], id: NameId) -> io::Result<Stamp> {
        let name = &self.plan.names[id];
        // A root folder itself may belong to another uid, in which case its mode and times cannot be set.
        let allow_for_root = |error| if error == Errno::PERM && name.parent.is_none() { Ok(()) } else { Err(error) };
        // Transcripts keep the current time, because Claude Code deletes old ones.
        if self.roots[name.root].kind != RootKind::Native {
            let last_modification =
                Timespec { tv_sec: name.entry.mtime.seconds, tv_nsec: name.entry.mtime.nanos.into() };
            let times = Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, last_modification };
            utimensat(parent, path, &times, AtFlags::SYMLINK_NOFOLLOW).or_else(allow_for_root)?;
        }
        let before = stamp(parent, path)?;
        if before.permissions() == name.entry.mode || before.file_type() == FileType::Symlink {
            return Ok(before);
        }
        chmodat(parent, path, Mode::from_raw_mode(name.entry.mode), AtFlags::empty()).or_else(allow_for_root)?;
        stamp(parent, path)
    }

    fn open_file(&self, parent: BorrowedFd<'_>, path: &[u8], id: NameId) -> io::Result<File> {
        let mode = Mode::from_raw_mode(self.plan.names[id].entry.mode & 0o777 | 0o600);
        Ok(openat(parent, path, OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode)?.into())
    }

    /// Calls `work` with a folder and a path from that folder to the entry `id`.
    fn at(&self, id: NameId, work: impl FnOnce(BorrowedFd<'_>, &[u8]) -> io::Result<()>) -> Result<(), Failure> {
        let root = &self.opened[self.plan.names[id].root];
        let done = self.short_path(id).and_then(|(folder, path)| work(folder.as_ref().unwrap_or(root).as_fd(), &path));
        done.map_err(|error| self.failure(id, error))
    }

    /// A path to an entry that fits within `PATH_MAX`, and the folder that it is relative to. `None` means the entry's
    /// root.
    fn short_path(&self, id: NameId) -> io::Result<(Option<OwnedFd>, Vec<u8>)> {
        let (root, steps) = (&self.opened[self.plan.names[id].root], self.plan.steps(id));
        let mut paths = steps.chunks(NAMES_PER_PATH).map(|steps| steps.join(&b'/'));
        let (mut folder, last) = (None, paths.next_back().unwrap_or_default());
        for path in paths {
            folder = Some(access::open(folder.as_ref().unwrap_or(root).as_fd(), &path, OFlags::DIRECTORY)?);
        }
        Ok((folder, last))
    }

    fn failure(&self, id: NameId, error: io::Error) -> Failure {
        let root = &self.roots[self.plan.names[id].root];
        if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            let setting = match root.kind {
                RootKind::Workspace => "workspace_size",
                RootKind::Home => "home_size",
                RootKind::Native => "state_size",
            };
            return Reason::WorkspaceFull.because(format!(
                "the checkpoint does not fit in {}; raise the agent's `{setting}`, or set its `storage` to \"disk\"",
                root.path.display()
            ));
        }
        let path = shown(&self.plan.steps(id).join(&b'/'));
        Failure::internal(format!("cannot restore {}/{path}: {error}", root.path.display()))
    }
}

fn open_empty(root: &Root) -> io::Result<OwnedFd> {
    fs::create_dir_all(&root.path)?;
    for entry in fs::read_dir(&root.path)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() { fs::remove_dir_all(entry.path()) } else { fs::remove_file(entry.path()) }?;
    }
    access::open(CWD, root.path.as_os_str().as_bytes(), OFlags::DIRECTORY)
}

fn stamp(parent: BorrowedFd<'_>, path: &[u8]) -> io::Result<Stamp> {
    access::stamp(parent, path, Time::coarse())?.ok_or_else(|| io::ErrorKind::NotFound.into())
}

fn locate_watches(watcher: &Watcher, kind: RootKind, parent: Option<&Folder>, folder: &Folder) {
    if let Some(watch) = folder.watch {
        watcher.locate(watch, kind, parent.and_then(|parent| parent.watch));
    }
    folder.subfolders().for_each(|(_, child)| locate_watches(watcher, kind, Some(folder), child));
}
