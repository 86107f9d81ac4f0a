//! Captures and restores a sandbox's three roots: the workspace, the agent's home and the harness's transcripts.
//!
//! # Change tracking
//!
//! A capture should cost in proportion to what the turn changed. So [`Disk`] keeps a mirror of each root in memory
//! (`tree`), as it was last captured or restored, and a capture brings that mirror up to date (`walk`). There are three
//! ways to do it, and `strategy` picks the cheapest that cannot miss a change:
//!
//! 1. Visit only the names that inotify reported (`watch`). A new folder is read whole, and a renamed one is found
//!    again (`moved`).
//! 2. Scan: list every folder, and read the files whose `stat` differs from the mirror's.
//! 3. Read every file.
//!
//! The capture then sends only the objects that are not in the base, the checkpoint that the turn started from
//! (`known`).
//!
//! # Who changes what, and the races
//!
//! `Disk` owns the mirrors, and its callers lock it, so only one restore, check or capture runs at a time. The agent
//! owns the files while a turn runs. During that time only the watcher's thread is at work here, and it only records
//! events.
//!
//! - The agent could write during a capture. Its processes are frozen first, and stay so until the next turn begins.
//! - A file could be written twice within one tick of the clock, and keep its timestamps. So a capture trusts a `stat`
//!   only if the clock had already passed the file's change time when the file was last read.
//! - A process could write through a descriptor or a mapping that it keeps across turns, with no event and no new
//!   timestamp. `writers` finds such files, and they are read again at this capture and the next. `trial` checks that
//!   the kernel shows them.
//! - A file could be written through another hard link, or events could be lost. Either falls back to a slower way, as
//!   `changes` and `watch` explain.
//! - A capture could be abandoned, or never committed. Its objects count as stored only once the next turn names it as
//!   the base. Until then, another attempt sends them all again.
//! - Something outside the sandbox could change the files between turns. [`Disk::begin_turn`] checks for that, and
//!   fails with `sandbox_stale`.

mod access;
mod changes;
mod known;
mod listing;
mod moved;
mod paths;
mod restore;
mod root;
mod search;
mod strategy;
mod transcripts;
mod tree;
mod trial;
mod walk;
mod watch;
mod writers;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use cairn_shared::Failure;
use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{Object, Roots};
use cairn_shared::limits::{LISTED_ITEM_BYTES, LISTED_ITEMS};
use cairn_shared::proto::supervisor::v1::Secret;
use cairn_shared::sync::lock;
use known::{Emit, Graph, KnownObjects, ObjectSender};
use paths::RootKind;
use rayon::{ThreadPool, ThreadPoolBuilder};
pub use restore::Supplier;
use root::Root;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use search::Findings;
use search::Search;
use strategy::Purpose;
use watch::Watcher;
use writers::Writers;

use crate::failure::stale;
use crate::process::LinkCounter;

const MAX_THREADS: usize = 8;
/// The stack of each worker thread. Walks recurse once for each of up to 4,096 levels of folders. The stack only
/// reserves address space until it is used.
const STACK_BYTES: usize = 512 << 20;
/// The limit on open files to ask for. Each worker thread holds one descriptor for each level of folders that it is in.
const DESCRIPTORS: u64 = 65_536;

#[derive(Clone, Debug)]
pub struct Captured {
    pub roots: Roots,
    /// The sockets and devices that were left out. Paths in the agent's home start with `~/`.
    pub skipped_paths: Vec<Vec<u8>>,
    pub read_bytes: u64,
    /// Whether the whole workspace had to be scanned, instead of only the names that inotify reported.
    pub scanned: bool,
    pub is_layered: bool,
}

/// What the roots are known to hold.
enum Contents {
    /// Whatever the image came with: nothing has been restored or captured yet.
    NoTurn,
    /// The checkpoint that was last captured or restored. The graph has its objects that are not in `known` yet. They
    /// are moved there when a turn names this checkpoint as its base, which shows that the coordinator has them.
    Checkpoint(Box<Roots>, Option<Graph>),
    /// A restore or a capture is unfinished or failed, or the files changed between turns.
    Unknown,
}

/// The sandbox's three roots, and what is remembered about them between turns.
pub struct Disk {
    /// The workspace, the home and the native state.
    roots: [Root; 3],
    contents: Contents,
    known: KnownObjects,
    exclude: Option<Vec<String>>,
    /// The files that frozen processes could write at the last capture.
    last_writers: Arc<Writers>,
    /// The same, at the capture that produced the base.
    base_writers: Arc<Writers>,
    pool: Option<Arc<ThreadPool>>,
    watcher: Option<Watcher>,
    links: Option<LinkCounter>,
    /// Whether a harness was started before its turn, and so may have changed the files already.
    has_begun_early: bool,
    is_layered: bool,
}

impl Disk {
    /// `links` must count the calls of every process that writes to the roots.
    pub fn new(workspace: PathBuf, home: PathBuf, links: Option<LinkCounter>) -> Self {
        Self {
            roots: [
                Root::new(RootKind::Workspace, workspace),
                Root::new(RootKind::Home, home),
                Root::new(RootKind::Native, PathBuf::new()),
            ],
            contents: Contents::NoTurn,
            known: KnownObjects::default(),
            exclude: None,
            last_writers: Arc::default(),
            base_writers: Arc::default(),
            pool: None,
            watcher: None,
            links,
            has_begun_early: false,
            is_layered: false,
        }
    }

    /// Replaces the contents of the roots with a checkpoint. In `batches`, all nodes must come before any chunk.
    pub fn restore(
        &mut self,
        native: &Path,
        roots: &Roots,
        batches: impl Iterator<Item = Vec<Object>> + Send,
    ) -> Result<(), Failure> {
        self.reset()?;
        self.set_native(native);
        let nodes =
            self.start()?.install(|| restore::restore(&mut self.roots, roots, batches, self.watcher.as_ref()))?;
        self.hold(roots, nodes);
        Ok(())
    }

    /// Like `restore`, for roots that were restored or are overlays of an open layer, and that no turn has used. No
    /// process of the agent's may be alive.
    pub fn restore_difference(
        &mut self,
        native: &Path,
        roots: &Roots,
        supplier: &mut dyn Supplier,
    ) -> Result<(), Failure> {
        let Contents::Checkpoint(_, unconfirmed) = std::mem::replace(&mut self.contents, Contents::Unknown) else {
            return Err(stale("holds no checkpoint to start from"));
        };
        let mut nodes = unconfirmed.unwrap_or_default();
        self.set_native(native);
        self.set_exclusions(&[])?;
        if self.has_begun_early {
            self.capture(native, &[], false, &|_| Ok(()))?;
            if let Contents::Checkpoint(_, Some(added)) = std::mem::replace(&mut self.contents, Contents::Unknown) {
                nodes.extend(added);
            }
        }
        let pool = self.start()?;
        nodes.extend(
            pool.install(|| restore::restore_difference(&mut self.roots, roots, supplier, self.watcher.as_ref()))?,
        );
        self.hold(roots, nodes);
        Ok(())
    }

    /// Restores a checkpoint that has no transcripts into the empty folder `volume`, as a layer.
    pub fn fill_layer(
        &mut self,
        volume: &Path,
        secret: &str,
        roots: &Roots,
        batches: impl Iterator<Item = Vec<Object>> + Send,
    ) -> Result<(), Failure> {
        self.contents = Contents::Unknown;
        self.start()?.install(|| restore::layer::fill(volume, secret, roots, batches))
    }

    /// Checks the layer that the workspace and the home are new overlays of, and learns what they hold.
    pub fn open_layer(&mut self, volume: &Path, secret: &str) -> Result<(), Failure> {
        self.reset()?;
        let (pool, files) = (self.start()?, volume.join(secret));
        let (roots, known) = pool.install(|| restore::layer::open(&mut self.roots, &files, self.watcher.as_ref()))?;
        (self.known, self.is_layered) = (known, true);
        self.hold(&roots, Graph::new());
        Ok(())
    }

    fn reset(&mut self) -> Result<(), Failure> {
        let [workspace, home, _] = self.roots.each_ref().map(|root| root.path.clone());
        let new = Self::new(workspace, home, self.links.take());
        *self = Self { contents: Contents::Unknown, pool: self.pool.take(), ..new };
        self.set_exclusions(&[])
    }

    fn set_native(&mut self, native: &Path) {
        if self.roots[2].path != native {
            self.roots[2] = Root::new(RootKind::Native, native.to_owned());
            self.roots[2].shows_mapped_writes = self.roots[1].shows_mapped_writes;
        }
    }

    /// Records what a restore has put in the roots.
    fn hold(&mut self, roots: &Roots, nodes: Graph) {
        self.contents = Contents::Checkpoint(Box::new(roots.clone()), Some(nodes));
        let link_calls = self.link_calls();
        self.roots.iter_mut().for_each(|root| root.link_calls = link_calls);
    }

    fn link_calls(&self) -> Option<u64> {
        self.links.as_ref()?.count()
    }

    /// Like `begin_turn`, before a harness is started whose turn is still to come. What it changes will count as that
    /// turn's work.
    pub fn begin_early(&mut self, base: Option<&Roots>, exclude: &[String]) -> Result<(), Failure> {
        self.begin_turn(base, exclude).map(|()| self.has_begun_early = true)
    }

    /// Checks that the roots hold exactly `base`, and fails with `sandbox_stale` if not. `base` is `None` for a session
    /// with no checkpoint. Call it before the agent's processes are thawed.
    pub fn begin_turn(&mut self, base: Option<&Roots>, exclude: &[String]) -> Result<(), Failure> {
        match (&mut self.contents, base) {
            // Start the threads now. By the time of the capture, the agent may have reached the sandbox's process
            // limit.
            (Contents::NoTurn, None) => drop(self.start()?),
            (Contents::Checkpoint(held, unconfirmed), Some(base)) if **held == *base => {
                if let Some(added) = unconfirmed.take() {
                    self.known.advance(base, added);
                    self.base_writers = self.last_writers.clone();
                }
                if !self.has_begun_early {
                    self.check(base)?;
                }
            }
            _ => return Err(stale("does not hold the session's head")),
        }
        self.set_exclusions(exclude)
    }

    /// Captures the roots, and passes `emit` every object that the base lacks, each after all that it links to. With
    /// `full`, it reads every file and sends every object. `frozen` lists the agent's processes, which must be stopped.
    /// An error from `emit` aborts the capture.
    pub fn capture(&mut self, native: &Path, frozen: &[u32], full: bool, emit: Emit<'_>) -> Result<Captured, Failure> {
        if self.exclude.is_none() {
            self.set_exclusions(&[])?;
        }
        self.set_native(native);
        let pool = self.start()?;
        (self.contents, self.has_begun_early) = (Contents::Unknown, false);
        self.last_writers = Arc::new(Writers::find(frozen));

        let nothing = KnownObjects::default();
        let sender = ObjectSender::new(if full { &nothing } else { &self.known }, emit);
        let purpose =
            Purpose::Capture { writers: [&self.last_writers, &self.base_writers], link_calls: self.link_calls() };
        let captured = pool.install(|| {
            self.roots.iter_mut().filter(|_| full).for_each(|root| root.tree = None);
            refresh(&mut self.roots, purpose, self.watcher.as_ref(), &sender)
        })?;
        self.contents = Contents::Checkpoint(Box::new(captured.roots.clone()), Some(sender.into_sent()));
        Ok(Captured { is_layered: self.is_layered, ..captured })
    }

    /// Searches what a capture would take of the workspace and the home.
    pub fn search(&mut self, secrets: &[Secret]) -> Result<Findings, Failure> {
        let (pool, findings) = (self.start()?, Mutex::default());
        for Root { path, exclusions, .. } in &self.roots[..2] {
            let search = Search { secrets, exclusions: exclusions.clone(), root: path, findings: &findings };
            pool.install(|| search.run())
                .map_err(|error| Failure::internal(format!("cannot search the files: {error}")))?;
        }
        Ok(std::mem::take(&mut lock(&findings)))
    }

    /// Fails if the files have changed since `base` was captured or restored. It sends nothing.
    fn check(&mut self, base: &Roots) -> Result<(), Failure> {
        let pool = self.start()?;
        let sender = ObjectSender::new(&self.known, &|_| Ok(()));
        let now = pool.install(|| refresh(&mut self.roots, Purpose::Check, self.watcher.as_ref(), &sender));
        if now.is_ok_and(|now| now.roots == *base) {
            return Ok(());
        }
        self.contents = Contents::Unknown;
        Err(stale("was changed after its last turn"))
    }

    fn set_exclusions(&mut self, exclude: &[String]) -> Result<(), Failure> {
        if self.exclude.as_deref() != Some(exclude) {
            let (workspace, home) = (Exclusions::for_workspace(exclude)?, Exclusions::for_home(exclude)?);
            self.start()?.install(|| {
                self.roots[0].exclude(workspace);
                self.roots[1].exclude(home);
            });
            self.exclude = Some(exclude.to_vec());
        }
        Ok(())
    }

    /// Starts the watcher and the thread pool if they are not running. This is put off until first use, so that an
    /// unclaimed sandbox can be snapshotted.
    fn start(&mut self) -> Result<Arc<ThreadPool>, Failure> {
        if self.watcher.is_none() {
            // A failure is not fatal: without a watcher, every capture scans.
            self.watcher = Watcher::start().ok();
            let [workspace, home, native] = &mut self.roots;
            for root in [workspace, &mut *home] {
                let tried = self.watcher.as_ref().map(|watcher| trial::shows_mapped_writes(root, watcher));
                root.shows_mapped_writes = matches!(tried, Some(Ok(true)));
            }
            // The transcripts' folder may not exist yet. It is on the same kind of storage as the home.
            native.shows_mapped_writes = home.shows_mapped_writes;
        }
        if let Some(pool) = &self.pool {
            return Ok(pool.clone());
        }
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let wanted = maximum.map_or(DESCRIPTORS, |maximum| maximum.min(DESCRIPTORS));
        if current.is_some_and(|current| current < wanted) {
            setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).map_err(Failure::internal)?;
        }
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let pool = ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES).thread_name(|_| "disk".into());
        Ok(self.pool.insert(Arc::new(pool.build().map_err(Failure::internal)?)).clone())
    }
}

fn refresh(
    roots: &mut [Root; 3],
    purpose: Purpose<'_>,
    watcher: Option<&Watcher>,
    sender: &ObjectSender<'_>,
) -> Result<Captured, Failure> {
    let workspace = roots[0].refresh(purpose, watcher, sender)?;
    let home = roots[1].refresh(purpose, watcher, sender)?;
    let native = roots[2].refresh(purpose, watcher, sender)?;
    let in_home = roots[1].skipped().map(|path| b"~/".iter().chain(path).copied().take(LISTED_ITEM_BYTES).collect());
    Ok(Captured {
        skipped_paths: roots[0].skipped().cloned().chain(in_home).take(LISTED_ITEMS).collect(),
        read_bytes: workspace.read_bytes + home.read_bytes + native.read_bytes,
        scanned: workspace.scanned,
        is_layered: false,
        roots: Roots { workspace: workspace.entry, home: home.entry, native: native.entry },
    })
}
