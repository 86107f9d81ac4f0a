//! Fills a layer, and builds the mirrors of roots that are overlays of one. `cairn_shared::layer` has the layout.
//!
//! Every chunk is hashed as a layer is filled, and none when it is opened. Instead the layer's index has the
//! checkpoint's nodes, and the time at which it was sealed. A file or folder that was changed after that has a later
//! change time, which nobody can set back. So one `stat` of each shows that the layer is as it was filled.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::OnceLock;

use bytes::Bytes;
use cairn_shared::format::{Body, Entry, Kind, Link, Node, Object, Roots};
use cairn_shared::proto::supervisor::v1::LayerIndex;
use cairn_shared::sync::lock;
use cairn_shared::{Failure, layer};
use prost::Message;
use rayon::prelude::*;
use rustix::fs::{CWD, FileType, OFlags};

use super::plan::{Nodes, node};
use super::writer::{set_metadata, stamp};
use super::{adopt, graph_of, receive_nodes, restore};
use crate::checkpoint::access::{self, Opened};
use crate::checkpoint::known::KnownObjects;
use crate::checkpoint::paths::{RootKind, shown};
use crate::checkpoint::root::Root;
use crate::checkpoint::tree::{Folder, Inode, Item, Stamp, Time};
use crate::checkpoint::watch::Watcher;
use crate::failure::stale;
use crate::procfs;

const INDEX: &str = "index";
/// An overlay uses the top bits of an inode's number to say which layer it is from, so those must be free.
const LARGEST_INODE: u64 = u64::MAX >> 8;

/// Restores a checkpoint that has no transcripts into the empty folder `volume`, and seals it.
pub fn fill(
    volume: &Path,
    secret: &str,
    checkpoint: &Roots,
    batches: impl Iterator<Item = Vec<Object>> + Send,
) -> Result<(), Failure> {
    let (files, mut nodes) = (volume.join(secret), Vec::new());
    let mut roots =
        [(RootKind::Workspace, layer::ROOTS[0]), (RootKind::Home, layer::ROOTS[1]), (RootKind::Native, "none")]
            .map(|(kind, name)| Root::new(kind, files.join(name)));
    let batches = batches.inspect(|batch| nodes.extend(batch.iter().filter(|it| it.kind != Kind::Chunk).cloned()));
    restore(&mut roots, checkpoint, batches, None)?;

    let decompress = |node: Object| Ok(Object { payload: node.open()?, compressed: false, ..node }.into());
    let (nodes, sealed) = (nodes.into_iter().map(decompress).collect::<Result<_, Failure>>()?, Time::next_tick());
    let index = LayerIndex { roots: Some(checkpoint.into()), nodes, sealed_seconds: sealed.0, sealed_nanos: sealed.1 };
    let seal = || {
        fs::write(files.join(INDEX), index.encode_to_vec())?;
        let (top, locked) = (File::open(volume)?, volume.join(layer::LOCKED));
        fs::create_dir(&locked)?;
        symlink(Path::new("..").join(secret), locked.join(layer::FILES))?;
        fs::set_permissions(locked, Permissions::from_mode(0o000))?;
        top.set_permissions(Permissions::from_mode(0o111))?;
        // After a power cut, files that were not flushed could have their times and not their data.
        Ok::<_, io::Error>(rustix::fs::syncfs(top)?)
    };
    seal().map_err(|error| Failure::internal(format!("cannot seal a layer: {error}")))?;
    sealed.wait();
    Ok(())
}

/// Checks the layer whose files are in `files`, and gives the first two roots their mirrors. Returns what they hold.
pub fn open(roots: &mut [Root; 3], files: &Path, watcher: Option<&Watcher>) -> Result<(Roots, KnownObjects), Failure> {
    let unusable = |cause: &dyn std::fmt::Display| stale(&format!("cannot use its layer ({cause})"));
    let (checkpoint, nodes, sealed) = read_index(&files.join(INDEX)).map_err(|error| unusable(&error))?;
    let know = || {
        let mut known = KnownObjects::default();
        known.advance(&checkpoint, graph_of(&nodes));
        known
    };
    let mirror = |index: usize, entry: &Entry| {
        require_options(&roots[index].path)?;
        let root = &roots[index];
        Mirror { root, nodes: &nodes, sealed, watcher, numbering: OnceLock::new() }
            .root(entry, &files.join(layer::ROOTS[index]))
    };
    let (known, trees) = rayon::join(know, || [mirror(0, &checkpoint.workspace), mirror(1, &checkpoint.home)]);
    let tick = Time::next_tick();
    for (root, tree) in roots.iter_mut().zip(trees) {
        adopt(root, tree.map_err(|error| unusable(&error))?, tick, watcher);
    }
    rayon::spawn(move || drop(nodes));
    tick.wait();
    Ok((checkpoint, known))
}

fn read_index(path: &Path) -> io::Result<(Roots, Nodes, Time)> {
    let index = LayerIndex::decode(Bytes::from(fs::read(path)?))?;
    let roots = index.roots.unwrap_or_default().try_into().map_err(io::Error::other)?;
    let objects = index.nodes.into_iter().map(Object::try_from).collect::<Result<_, _>>().map_err(io::Error::other)?;
    let (nodes, _) = receive_nodes([objects].into_iter()).map_err(|_| io::Error::other("its index is damaged"))?;
    Ok((roots, nodes, Time(index.sealed_seconds, index.sealed_nanos)))
}

/// Fails if the kernel mounted the overlay without an option that it was asked for, which it may do silently.
fn require_options(root: &Path) -> io::Result<()> {
    let (mounts, root) = (fs::read(procfs::path("self/mounts"))?, root.to_string_lossy().replace(' ', "\\040"));
    let mounts = String::from_utf8_lossy(&mounts);
    let options = mounts.lines().rev().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, path, "overlay", options, ..] if path == root => Some(options),
        _ => None,
    });
    let options = options.ok_or_else(|| io::Error::other(format!("{root} is not an overlay")))?;
    for name in layer::OPTIONS {
        // An option is listed only if it differs from the kernel's default.
        let is_on = match options.split(',').find_map(|option| option.strip_prefix(name)?.strip_prefix('=')) {
            Some(value) => value == "on",
            None => fs::read(format!("/sys/module/overlay/parameters/{name}")).is_ok_and(|it| it.starts_with(b"Y")),
        };
        if !is_on {
            return Err(io::Error::other(format!("the kernel turned off the overlay's {name}")));
        }
    }
    Ok(())
}

/// Builds one root's mirror from the index, and checks each entry against the layer.
struct Mirror<'a> {
    root: &'a Root,
    nodes: &'a Nodes,
    sealed: Time,
    watcher: Option<&'a Watcher>,
    /// The overlay's device, and the bits in which its inode numbers differ from the layer's.
    numbering: OnceLock<Inode>,
}

/// One folder, opened through the overlay and, unless its mode forbids that, in the layer itself. A `stat` is several
/// times quicker in the layer.
#[derive(Clone, Copy)]
struct Views<'a> {
    overlay: BorrowedFd<'a>,
    layer: Option<BorrowedFd<'a>>,
}

impl Mirror<'_> {
    fn root(&self, entry: &Entry, in_layer: &Path) -> io::Result<Item> {
        let (path, in_layer) = (self.root.path.as_os_str().as_bytes(), in_layer.as_os_str().as_bytes());
        self.check(entry, &stamp(CWD, in_layer)?)?;
        let found = stamp(CWD, path)?;
        let folder = self.folder(entry, Opened::folder(CWD, path, &found)?, Some((CWD, in_layer)))?;
        if self.numbering.get().is_some_and(|(device, _)| *device != found.inode.0) {
            return Err(io::Error::other("the kernel turned off the overlay's xino"));
        }
        // An overlay's top folder takes its mode and time from the upper folder.
        Ok(Item { entry: entry.clone(), stamp: set_metadata(CWD, path, entry, self.root.kind)?, folder: Some(folder) })
    }

    fn folder(
        &self,
        entry: &Entry,
        opened: Opened,
        in_layer: Option<(BorrowedFd<'_>, &[u8])>,
    ) -> io::Result<Box<Folder>> {
        let in_layer = in_layer.filter(|_| entry.mode & 0o100 != 0);
        let in_layer = in_layer.map(|(parent, name)| access::open(parent, name, OFlags::PATH)).transpose()?;
        let views = Views { overlay: opened.as_fd(), layer: in_layer.as_ref().map(AsFd::as_fd) };
        let mut entries = Vec::new();
        entry.link().map_or(Ok(()), |listing| self.list(listing, &mut entries))?;
        let children: Vec<_> = entries.into_par_iter().map(|entry| self.item(entry, views)).collect();
        let children = children.into_iter().collect::<io::Result<_>>()?;
        Ok(Box::new(Folder { children, watch: self.watcher.and_then(|it| it.add(views.overlay)), ..Folder::default() }))
    }

    fn list<'n>(&'n self, listing: &Link, entries: &mut Vec<&'n Entry>) -> io::Result<()> {
        match node(listing, self.nodes).map_err(io::Error::other)? {
            Node::Directory(page) => entries.extend(page),
            index => index.links().iter().try_for_each(|page| self.list(page, entries))?,
        }
        Ok(())
    }

    fn item(&self, entry: &Entry, parent: Views<'_>) -> io::Result<Item> {
        let (name, is_folder) = (&entry.name[..], matches!(entry.body, Body::Directory(_)));
        let named = |error: io::Error| io::Error::other(format!("{}: {error}", shown(name)));
        let found = if is_folder { stamp(parent.overlay, name) } else { self.file_stamp(parent, name) };
        let stamp = found.and_then(|found| self.check(entry, &found).map(|()| found)).map_err(named)?;
        if entry.link_group != 0 {
            lock(&self.root.groups).seed(&stamp, entry.link_group);
        }
        let folder = || self.folder(entry, Opened::folder(parent.overlay, name, &stamp)?, parent.layer.zip(Some(name)));
        Ok(Item { entry: entry.clone(), stamp, folder: is_folder.then(folder).transpose()? })
    }

    /// The stamp that the overlay gives a file.
    fn file_stamp(&self, parent: Views<'_>, name: &[u8]) -> io::Result<Stamp> {
        let in_layer = parent.layer.map(|folder| stamp(folder, name)).transpose()?;
        match (in_layer.filter(|found| found.inode.1 <= LARGEST_INODE), self.numbering.get()) {
            (Some(mut found), Some((device, bits))) => {
                found.inode = (*device, found.inode.1 ^ bits);
                Ok(found)
            }
            (in_layer, _) => {
                let found = stamp(parent.overlay, name)?;
                in_layer.map(|it| self.numbering.get_or_init(|| (found.inode.0, found.inode.1 ^ it.inode.1)));
                Ok(found)
            }
        }
    }

    fn check(&self, entry: &Entry, found: &Stamp) -> io::Result<()> {
        let is_as_listed = match &entry.body {
            Body::File(content) => {
                found.file_type() == FileType::RegularFile && found.size == content.map_or(0, |link| link.length())
            }
            Body::Directory(_) => found.file_type() == FileType::Directory,
            Body::Symlink(_) => found.file_type() == FileType::Symlink,
            Body::Fifo => found.file_type() == FileType::Fifo,
        };
        if is_as_listed && found.ctime < self.sealed { Ok(()) } else { Err(io::Error::other("it has been changed")) }
    }
}
