//! Creates the files and folders of a restore's [`Plan`].

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use cairn_shared::format::{Body, Entry};
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use rayon::prelude::*;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, chmodat, linkat, mkdirat, mknodat, openat,
    symlinkat, unlinkat, utimensat,
};
use rustix::io::Errno;

use super::plan::{Action, NameId, Plan};
use crate::checkpoint::access::{self, Opened};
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
    /// Opens the roots. Those that have no mirror are emptied, since an image may come with files in them.
    pub fn new(plan: &'a Plan<'a>, roots: &'a [Root; 3], watcher: Option<&'a Watcher>) -> Result<Self, Failure> {
        let mut writer = Self { plan, roots, opened: Vec::new(), watcher };
        for (id, root) in roots.iter().enumerate() {
            let opened = open_root(root, &plan.names[id].action).map_err(|error| writer.failure(id, error))?;
            writer.opened.push(opened);
        }
        Ok(writer)
    }

    /// Removes what is outdated, and makes every folder that will be written in.
    pub fn make_folders(&self, root: NameId) -> Result<(), Failure> {
        self.make_folders_in(self.opened[root].as_fd(), root)
    }

    fn make_folders_in(&self, folder: BorrowedFd<'_>, id: NameId) -> Result<(), Failure> {
        if let Action::Update { outdated, .. } = &self.plan.names[id].action {
            outdated.par_iter().try_for_each(|name| remove(folder, name)).map_err(|error| self.failure(id, error))?;
        }
        self.subfolders(id).collect::<Vec<_>>().into_par_iter().try_for_each(|id| {
            let (name, failure) = (&self.plan.names[id], |error| self.failure(id, error));
            if let Action::Update { mode, .. } = name.action {
                make_writable(folder, &name.entry.name, mode).map_err(failure)?;
            } else {
                let mode = Mode::from_raw_mode(name.entry.mode & 0o777 | 0o700);
                mkdirat(folder, &name.entry.name, mode).map_err(|error| failure(error.into()))?;
                if self.subfolders(id).next().is_none() {
                    return Ok(());
                }
            }
            self.make_folders_in(
                access::open(folder, &name.entry.name, OFlags::DIRECTORY).map_err(failure)?.as_fd(),
                id,
            )
        })
    }

    /// Leaves out those that are kept as they are.
    fn subfolders(&self, id: NameId) -> impl Iterator<Item = NameId> {
        self.plan.names[id].children.iter().copied().filter(|id| {
            let name = &self.plan.names[*id];
            matches!(name.entry.body, Body::Directory(_)) && !matches!(name.action, Action::Keep)
        })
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
    pub fn finish(&self, root: NameId, old: Option<Item>) -> Result<Item, Failure> {
        self.finish_item(CWD, self.roots[root].path.as_os_str().as_bytes(), root, old)
    }

    fn finish_item(&self, parent: BorrowedFd<'_>, path: &[u8], id: NameId, old: Option<Item>) -> Result<Item, Failure> {
        let (name, failure) = (&self.plan.names[id], |error| self.failure(id, error));
        let mut old = match (&name.action, old) {
            (Action::Keep, Some(kept)) => return Ok(kept),
            (Action::Update { .. }, old) => old.and_then(|old| old.folder),
            _ => None,
        };
        let (entry, root) = (name.entry.clone(), &self.roots[name.root]);
        if entry.link_group != 0 {
            let stamp = stamp(parent, path).map_err(failure)?;
            lock(&root.groups).seed(&stamp, entry.link_group);
            return Ok(Item { entry, stamp, folder: None });
        }
        if !matches!(entry.body, Body::Directory(_)) {
            let stamp = self.finish_leaf(parent, path, id).map_err(failure)?;
            lock(&root.groups).forget(stamp.inode);
            return Ok(Item { entry, stamp, folder: None });
        }
        let opened = access::open(parent, path, OFlags::DIRECTORY).map_err(failure)?;
        let name_of = |id: NameId| &self.plan.names[id].entry.name;
        let finish = |id: NameId, old| self.finish_item(opened.as_fd(), name_of(id), id, old);
        // In two steps, because collecting a parallel iterator into a `Result` holds every item twice.
        let finished: Vec<Result<Item, Failure>> = match &mut old {
            None => name.children.par_iter().map(|id| finish(*id, None)).collect(),
            Some(old) => {
                let olds: Vec<_> = name.children.iter().map(|id| old.child_mut(name_of(*id)).map(Item::take)).collect();
                name.children.par_iter().zip(olds).map(|(id, old)| finish(*id, old)).collect()
            }
        };
        let mut children: Vec<Item> = finished.into_iter().collect::<Result<_, _>>()?;
        children.shrink_to_fit();
        let watch = self.watcher.and_then(|watcher| watcher.add(opened.as_fd()));
        let stamp = self.set_metadata(parent, path, id).map_err(failure)?;
        Ok(Item { entry, stamp, folder: Some(Box::new(Folder { children, watch, ..Folder::default() })) })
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
        set_metadata(parent, path, name.entry, self.roots[name.root].kind)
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

/// Gives a file its entry's mode and time, and returns its stamp.
pub fn set_metadata(parent: BorrowedFd<'_>, path: &[u8], entry: &Entry, root_kind: RootKind) -> io::Result<Stamp> {
    // A root folder itself may belong to another uid, in which case its mode and times cannot be set.
    let allow_for_root = |error| if error == Errno::PERM && entry.name.is_empty() { Ok(()) } else { Err(error) };
    // Transcripts keep the current time, because Claude Code deletes old ones.
    if root_kind != RootKind::Native {
        let last_modification = Timespec { tv_sec: entry.mtime.seconds, tv_nsec: entry.mtime.nanos.into() };
        let times = Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, last_modification };
        utimensat(parent, path, &times, AtFlags::SYMLINK_NOFOLLOW).or_else(allow_for_root)?;
    }
    let before = stamp(parent, path)?;
    if before.permissions() == entry.mode || before.file_type() == FileType::Symlink {
        return Ok(before);
    }
    chmodat(parent, path, Mode::from_raw_mode(entry.mode), AtFlags::empty()).or_else(allow_for_root)?;
    stamp(parent, path)
}

fn open_root(root: &Root, action: &Action) -> io::Result<OwnedFd> {
    let path = root.path.as_os_str().as_bytes();
    match action {
        Action::Keep => access::open(CWD, path, OFlags::PATH),
        Action::Update { mode, .. } => make_writable(CWD, path, *mode).and(access::open(CWD, path, OFlags::DIRECTORY)),
        Action::Create => {
            fs::create_dir_all(&root.path)?;
            empty(CWD, path, &stamp(CWD, path)?).and(access::open(CWD, path, OFlags::DIRECTORY))
        }
    }
}

fn make_writable(parent: BorrowedFd<'_>, name: &[u8], mode: u32) -> io::Result<()> {
    if mode & 0o700 == 0o700 {
        return Ok(());
    }
    Ok(chmodat(parent, name, Mode::from_raw_mode(mode | 0o700), AtFlags::empty())?)
}

/// Removes a file or a folder, whatever the modes and the depth.
fn remove(parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
    let found = stamp(parent, name)?;
    if found.file_type() != FileType::Directory {
        return Ok(unlinkat(parent, name, AtFlags::empty())?);
    }
    empty(parent, name, &found)?;
    Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

fn empty(parent: BorrowedFd<'_>, name: &[u8], found: &Stamp) -> io::Result<()> {
    make_writable(parent, name, found.permissions())?;
    let folder = Opened::folder(parent, name, &stamp(parent, name)?)?;
    folder.names()?.par_iter().try_for_each(|name| remove(folder.as_fd(), name))
}

pub fn stamp(parent: BorrowedFd<'_>, path: &[u8]) -> io::Result<Stamp> {
    access::stamp(parent, path, Time::coarse())?.ok_or_else(|| io::ErrorKind::NotFound.into())
}
