//! One of the three roots, and its mirror.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Mutex;

use cairn_shared::Failure;
use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{Entry, Roots, build_directory};
use rayon::prelude::*;
use rustix::fs::{CWD, FileType};

use super::access;
use super::known::ObjectSender;
use super::moved::MovedFolders;
use super::paths::RootKind;
use super::strategy::{Purpose, Strategy};
use super::transcripts::Transcripts;
use super::tree::{Folder, Item, LinkGroups, Time};
use super::walk::{Findings, Walk};
use super::watch::Watcher;

pub struct Root {
    pub kind: RootKind,
    pub path: PathBuf,
    pub exclusions: Exclusions,
    pub groups: Mutex<LinkGroups>,
    /// The mirror. If it is `None`, the next refresh reads everything.
    pub tree: Option<Item>,
    /// Whether every folder in the tree has a watch.
    pub is_watched: bool,
    /// Whether `trial` has shown that a write through `mmap` can be noticed without a timestamp.
    pub shows_mapped_writes: bool,
    /// Whether a captured file may also have a hard link at an excluded path, through which a write would go unnoticed.
    pub has_excluded_alias: bool,
    /// Whether the root may have a path that the exclusions keep out of the mirror.
    has_excluded_path: bool,
    /// Whether new exclusions add paths to the mirror or take some away, which only a scan can do.
    pub needs_scan: bool,
    /// The count of calls that make hard links, as of the last capture or restore.
    pub link_calls: Option<u64>,
    transcripts: Transcripts,
}

pub struct Refreshed {
    pub entry: Entry,
    pub read_bytes: u64,
    pub scanned: bool,
}

impl Root {
    pub fn new(kind: RootKind, path: PathBuf) -> Self {
        Self {
            kind,
            path,
            exclusions: Exclusions::default(),
            groups: Mutex::default(),
            tree: None,
            is_watched: false,
            shows_mapped_writes: false,
            has_excluded_alias: false,
            has_excluded_path: false,
            needs_scan: false,
            link_calls: None,
            transcripts: Transcripts::default(),
        }
    }

    pub fn exclude(&mut self, exclusions: Exclusions) {
        let takes_away = |folder| exclusions.pattern_bytes() > 0 && has_match(folder, b"", &exclusions);
        self.needs_scan = self.needs_scan || self.has_excluded_path || self.folder().is_some_and(takes_away);
        self.exclusions = exclusions;
    }

    pub fn skipped(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.folder().into_iter().flat_map(|folder| &folder.skipped)
    }

    pub fn folder(&self) -> Option<&Folder> {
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

        let strategy = Strategy::choose(self, purpose, watcher, stamp.inode.0);
        let (moved, findings, mut cached) = (MovedFolders::default(), Findings::default(), self.tree.take());
        if let Some(folder) = cached.as_mut().and_then(|cached| cached.folder.as_mut()) {
            moved.detach(folder, &strategy.changes);
        }
        let Self { kind, ref exclusions, ref groups, ref transcripts, .. } = *self;
        let walk = Walk {
            root_kind: kind,
            strategy: &strategy,
            exclusions,
            sender,
            watcher,
            groups,
            moved: &moved,
            transcripts,
            clock,
            findings: &findings,
        };
        let tree = match watcher {
            Some(watcher) => watcher.ignoring_modes(|| walk.root(path, stamp, cached)),
            None => walk.root(path, stamp, cached),
        }?;

        if strategy.scans {
            (self.is_watched, self.has_excluded_alias, self.has_excluded_path) = (true, false, false);
            self.needs_scan = false;
        }
        self.is_watched &= !findings.unwatched_folder.into_inner();
        self.has_excluded_alias |= findings.excluded_alias.into_inner();
        self.has_excluded_path |= findings.excluded_path.into_inner();
        if let Purpose::Capture { link_calls, .. } = purpose {
            self.link_calls = link_calls;
        }
        let entry = self.tree.insert(tree).entry.clone();
        Ok(Refreshed { entry, read_bytes: findings.read_bytes.into_inner(), scanned: strategy.scans })
    }
}

/// Whether any path in the mirror below `folder` is excluded.
fn has_match(folder: &Folder, prefix: &[u8], exclusions: &Exclusions) -> bool {
    folder.children.par_iter().any(|child| {
        let path = [prefix, &child.entry.name].concat();
        exclusions.excludes(&path, child.folder.is_some())
            || child.folder.as_ref().is_some_and(|folder| has_match(folder, &[&path[..], b"/"].concat(), exclusions))
    })
}
