//! How much space and memory a checkpoint takes once it is restored, and whether that fits the server's limits and the
//! agent's sandbox.
//!
//! The totals in a root's link give an upper bound at no cost, which settles nearly every case. A checkpoint's tree is
//! walked only if that bound is over a limit.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Mutex;

use cairn_shared::format::{Body, Digest, Entry, Kind, Link, Manifest, Node, Origin, Roots};
use cairn_shared::sync::lock;
use lru::LruCache;

use super::{Reader, Walk};
use crate::config::Limits;
use crate::model::{Capacity, WorkspaceStorage};
use crate::storage::{StorageError, StorageErrorKind};
use crate::support::error::ErrorKind;
use crate::support::units::Size;

// Estimates of the memory that a restored sandbox needs. docs/limits.md says how they are checked.

/// What a sandbox needs with no files at all.
const BASE_BYTES: u64 = 32 << 20;
/// The supervisor's memory for each name, folder, hard link, and piece (a chunk or a hole).
const NAME_BYTES: u64 = 640;
const FOLDER_BYTES: u64 = 1024;
const HARD_LINK_BYTES: u64 = 768;
const PIECE_BYTES: u64 = 512;
/// The kernel's memory for each inode on tmpfs, where it cannot be reclaimed.
const INODE_BYTES: u64 = 1024;
const PAGE_BYTES: u64 = 4096;
/// The most that an entry costs apart from its content: a hard link to a symbolic link, with the longest name and
/// target.
const COSTLIEST_ENTRY_BYTES: u64 = 28 << 10;

const REMEMBERED_ROOTS: usize = 4096;

#[derive(Clone, Copy, Default)]
struct Footprint {
    data_bytes: i128,
    pieces: i128,
    /// The memory that it takes on any storage, and what tmpfs adds to that.
    supervisor_bytes: i128,
    tmpfs_bytes: i128,
    /// What counts against a tmpfs's size.
    page_bytes: i128,
}

/// A cache of the footprints of recent roots, so that a turn's can be computed from its parent's and the changes. They
/// count every name of a hard link as a whole file.
pub struct Footprints(Mutex<LruCache<Digest, Footprint>>);

impl Default for Footprints {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }
}

/// The most chunks and holes that a checkpoint within the limits can need.
pub fn most_pieces(limits: &Limits) -> u64 {
    limits.checkpoint_entries.saturating_mul(3).saturating_add(limits.checkpoint_size.0 / 2048 + 64)
}

pub fn too_large(key: &str, limit: impl Display) -> StorageError {
    StorageErrorKind::TooLarge.because(format!(
        "the checkpoint is over {key}, which is {limit}; \
         raise it, or add what need not be kept to the agent's `exclude`"
    ))
}

pub async fn require_within_limits(reader: &Reader, roots: &Roots) -> Result<(), StorageError> {
    let limits = &*reader.storage.limits.load_full();
    if roots.total(|link| link.entries) > limits.checkpoint_entries {
        return Err(too_large("limits.checkpoint_entries", limits.checkpoint_entries));
    }
    let check = |footprint: Footprint| match footprint {
        _ if footprint.data_bytes > limits.checkpoint_size.0.into() => {
            Err(too_large("limits.checkpoint_size", limits.checkpoint_size))
        }
        _ if footprint.pieces > most_pieces(limits).into() => {
            Err(too_large("limits.checkpoint_entries", limits.checkpoint_entries))
        }
        _ => Ok(()),
    };
    let roots = &entries(roots);
    if check(Footprint::at_most(roots)).is_ok() { Ok(()) } else { check(Footprint::exactly(reader, roots).await?) }
}

/// Fails if a new sandbox would run out of memory restoring the checkpoint. Without a `capacity`, any passes.
pub async fn require_restorable(
    reader: &Reader,
    manifest: &Manifest,
    parent: Option<&Manifest>,
    capacity: Option<Capacity>,
) -> Result<(), StorageError> {
    let Some(capacity) = capacity else { return Ok(()) };
    let memory = |footprint: Footprint| {
        let files = if capacity.storage == WorkspaceStorage::Tmpfs { footprint.tmpfs_bytes } else { 0 };
        u64::try_from(i128::from(BASE_BYTES) + footprint.supervisor_bytes + files).unwrap_or(u64::MAX)
    };
    let (roots, parent) = (&manifest.roots, parent.map(|parent| entries(&parent.roots)));
    let (now, before) = (entries(roots), parent.as_ref().map(|it| &it[..]));
    let Some(needed) = Footprint::over(capacity.memory, memory, reader, &now, before).await? else { return Ok(()) };
    let (kind, outcome) = match manifest.origin {
        Origin::Turn => (StorageErrorKind::TurnDoesNotFit, "the turn was not kept"),
        _ => (StorageErrorKind::ImportDoesNotFit, "no session was made"),
    };
    let disk = if capacity.storage == WorkspaceStorage::Tmpfs { ", set its `storage` to \"disk\"" } else { "" };
    Err(kind.because(format!(
        "restoring these {} files would take about {}, and the agent's `memory` is {}, so {outcome}; \
         raise that{disk}, or exclude what need not be kept",
        roots.total(|link| link.entries),
        Size::mib(needed.div_ceil(1 << 20)),
        capacity.memory
    )))
}

/// Fails if the workspace or the home is too large for its volume. A sandbox on a layer can hold more than that.
pub async fn require_room(
    reader: &Reader,
    manifest: &Manifest,
    parent: Option<&Manifest>,
    capacity: Option<Capacity>,
) -> Result<(), StorageError> {
    let Some(capacity) = capacity.filter(|it| it.has_sizes) else { return Ok(()) };
    let pages = |footprint: Footprint| u64::try_from(footprint.page_bytes).unwrap_or(u64::MAX);
    for (index, (key, size)) in
        [("workspace_size", capacity.workspace_size), ("home_size", capacity.home_size)].into_iter().enumerate()
    {
        let (now, before) = ([entries(&manifest.roots)[index]], parent.map(|parent| [entries(&parent.roots)[index]]));
        if let Some(needed) = Footprint::over(size, pages, reader, &now, before.as_ref().map(|it| &it[..])).await? {
            return Err(StorageErrorKind::OverSize.because(format!(
                "these files take about {}, and the agent's `{key}` is {size}, so they could not be restored; \
                 raise that, or keep less there",
                Size::mib(needed.div_ceil(1 << 20))
            )));
        }
    }
    Ok(())
}

impl Footprint {
    /// The roots' exact `measure`, if that is over `limit`. The cheaper bounds are tried first.
    async fn over(
        limit: Size,
        measure: impl Fn(Self) -> u64,
        reader: &Reader,
        roots: &[&Entry],
        parent: Option<&[&Entry]>,
    ) -> Result<Option<u64>, StorageError> {
        if measure(Self::at_most(roots)) <= limit.0 || measure(Self::by_name(reader, roots, parent).await?) <= limit.0 {
            return Ok(None);
        }
        Ok(Some(measure(Self::exactly(reader, roots).await?)).filter(|needed| *needed > limit.0))
    }

    /// An upper bound, from the totals in the roots' links alone.
    fn at_most(roots: &[&Entry]) -> Self {
        let mut total = Self::default();
        for link in roots.iter().filter_map(|root| root.link()) {
            let (data_bytes, pieces) =
                (i128::from(link.data_bytes), i128::from(link.pieces) + i128::from(link.entries));
            total.add(
                1,
                Self {
                    data_bytes,
                    pieces: link.pieces.into(),
                    supervisor_bytes: i128::from(link.entries) * i128::from(COSTLIEST_ENTRY_BYTES)
                        + pieces * i128::from(PIECE_BYTES),
                    tmpfs_bytes: data_bytes + data_bytes / 256 + i128::from(link.pieces) * i128::from(PAGE_BYTES),
                    page_bytes: data_bytes + pieces * i128::from(PAGE_BYTES),
                },
            );
        }
        total
    }

    /// A tighter bound, which counts each name as a file of its own and so is exact unless there are hard links. If the
    /// parent's footprint is cached, only the changes are walked.
    async fn by_name(reader: &Reader, roots: &[&Entry], parent: Option<&[&Entry]>) -> Result<Self, StorageError> {
        let (remembered, mut total) = (&reader.storage.footprints.0, Self::default());
        let key = |root: &Entry| root.link().map(|link| link.digest).unwrap_or_default();
        for (index, root) in roots.iter().copied().enumerate() {
            let before = parent.map(|parent| parent[index]);
            let known = before.and_then(|before| lock(remembered).get(&key(before)).copied());
            let (mut walk, mut footprint) = (
                Walk::new((reader, before.filter(|_| known.is_some())), (reader, Some(root)), b""),
                known.unwrap_or_default(),
            );
            while let Some([before, after]) = walk.next_entries().await? {
                for (times, entry) in before.iter().map(|it| (-1, it)).chain(after.iter().map(|it| (1, it))) {
                    footprint.add(times, Self::of_name(entry));
                    footprint.add(times, Self::of_inode(entry));
                }
            }
            let mut remembered = lock(remembered);
            remembered.put(key(root), footprint);
            if remembered.len() > REMEMBERED_ROOTS {
                remembered.pop_lru();
            }
            total.add(1, footprint);
        }
        Ok(total)
    }

    /// The exact footprint, from a walk of the whole tree that counts each inode once.
    async fn exactly(reader: &Reader, roots: &[&Entry]) -> Result<Self, StorageError> {
        let mut total = Self::default();
        for root in roots {
            let (mut walk, mut inodes) = (Walk::new((reader, None), (reader, Some(root)), b""), HashSet::new());
            while let Some([_, Some(entry)]) = walk.next_entries().await? {
                total.add(1, Self::of_name(&entry));
                // Remember each inode by a digest of its key, since a key can contain 4 KiB of a symbolic link's
                // target.
                let digest = |key| Digest::of(Kind::Directory, &Node::Directory(vec![key]).encode());
                if entry.inode_key().is_none_or(|key| inodes.insert(digest(key))) {
                    total.add(1, Self::of_inode(&entry));
                }
            }
        }
        Ok(total)
    }

    /// The cost of an entry's name. The supervisor keeps up to three copies of a name or a link's target, and the
    /// kernel's allocator may round a name up to twice its length.
    fn of_name(entry: &Entry) -> Self {
        let (name, target) =
            (entry.name.len() as u64, if let Body::Symlink(target) = &entry.body { target.len() as u64 } else { 0 });
        let extra = match entry.body {
            Body::Directory(_) => FOLDER_BYTES,
            _ if entry.link_group != 0 => HARD_LINK_BYTES + target,
            _ => 0,
        };
        Self {
            supervisor_bytes: (NAME_BYTES + extra + 3 * (name + target)).into(),
            tmpfs_bytes: (INODE_BYTES + 2 * name).into(),
            ..Self::default()
        }
    }

    fn of_inode(entry: &Entry) -> Self {
        match &entry.body {
            Body::File(Some(content)) => Self::of_content(content),
            // tmpfs keeps a short target in the inode, and gives a longer one a page.
            Body::Symlink(target) if target.len() < 128 => Self { tmpfs_bytes: 128, ..Self::default() },
            Body::Symlink(_) => {
                Self { tmpfs_bytes: PAGE_BYTES.into(), page_bytes: PAGE_BYTES.into(), ..Self::default() }
            }
            _ => Self::default(),
        }
    }

    fn of_content(content: &Link) -> Self {
        let (data_bytes, pieces, page) =
            (i128::from(content.data_bytes), i128::from(content.pieces.max(1)), i128::from(PAGE_BYTES));
        // Each range of data between holes may begin and end in the middle of a page.
        let whole = i128::from(content.length().div_ceil(PAGE_BYTES)) * page;
        let pages = if content.hole_bytes == 0 { whole } else { whole.min(data_bytes + (pieces + 1) * page) };
        // The kernel's index of a file's pages takes about a 450th of their size. A 256th leaves a margin.
        Self {
            data_bytes,
            pieces,
            supervisor_bytes: pieces * i128::from(PIECE_BYTES),
            tmpfs_bytes: pages + pages / 256,
            page_bytes: pages,
        }
    }

    fn add(&mut self, times: i128, other: Self) {
        self.data_bytes += times * other.data_bytes;
        self.pieces += times * other.pieces;
        self.supervisor_bytes += times * other.supervisor_bytes;
        self.tmpfs_bytes += times * other.tmpfs_bytes;
        self.page_bytes += times * other.page_bytes;
    }
}

fn entries(roots: &Roots) -> [&Entry; 3] {
    [&roots.workspace, &roots.home, &roots.native]
}
