//! Captures and restores the sandbox's three roots, at a cost that follows what changed.
//!
//! A tree in memory mirrors the last capture. There are three ways to bring it up to date, and `root` picks the
//! cheapest that cannot miss a change: visit the names that inotify reported, compare every name's `stat`, or read
//! every file. All of them rely on the agent's processes being stopped meanwhile.

mod access;
mod known;
mod restore;
mod root;
mod tree;
mod walk;
mod watch;
mod writers;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cairn_shared::exclusion::Exclusions;
use cairn_shared::format::{Chunking, Object, Roots};
use cairn_shared::limits::{LISTED_ITEM_BYTES, LISTED_ITEMS};
use cairn_shared::{Failure, Reason};
use rayon::{ThreadPool, ThreadPoolBuilder};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use known::{Graph, Known, Outbox};
use root::{Occasion, Root};
use watch::Watcher;
use writers::Writers;

const MAX_THREADS: usize = 8;
/// Address space, not memory: walks recurse once for each of up to 4,096 levels.
const STACK_BYTES: usize = 512 << 20;
/// Each thread holds one descriptor for each of those levels.
const DESCRIPTORS: u64 = 65_536;

type Emit<'a> = &'a (dyn Fn(Object) -> io::Result<()> + Sync);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Place {
    Workspace,
    Home,
    Native,
}

impl Place {
    fn chunking(self) -> Chunking {
        if self == Self::Native { Chunking::TRANSCRIPTS } else { Chunking::FILES }
    }
}

#[derive(Clone, Debug)]
pub struct Captured {
    pub roots: Roots,
    /// Sockets and devices. Those in the agent's home start with `~/`.
    pub skipped_paths: Vec<Vec<u8>>,
    pub read_bytes: u64,
    /// Whether every name in the workspace had to be looked at.
    pub scanned: bool,
}

enum Holding {
    NoTurn,
    /// As last captured or restored, with the objects in it that the coordinator has yet to confirm.
    Checkpoint(Box<Roots>, Option<Graph>),
    Unknown,
}

/// What the sandbox's three roots hold.
pub struct Disk {
    /// The workspace, the home and the native state.
    roots: [Root; 3],
    holding: Holding,
    known: Known,
    exclude: Option<Vec<String>>,
    /// The writers at the last capture, and at the one that the base came from.
    last_writers: Arc<Writers>,
    base_writers: Arc<Writers>,
    pool: Option<Arc<ThreadPool>>,
    watcher: Option<Watcher>,
}

impl Disk {
    pub fn new(workspace: PathBuf, home: PathBuf) -> Self {
        Self {
            roots: [
                Root::new(Place::Workspace, workspace),
                Root::new(Place::Home, home),
                Root::new(Place::Native, PathBuf::new()),
            ],
            holding: Holding::NoTurn,
            known: Known::default(),
            exclude: None,
            last_writers: Arc::default(),
            base_writers: Arc::default(),
            pool: None,
            watcher: None,
        }
    }

    /// Replaces what the roots hold. All nodes come first, then the chunks in any order.
    pub fn restore(
        &mut self,
        native: &Path,
        roots: &Roots,
        batches: impl Iterator<Item = Vec<Object>> + Send,
    ) -> Result<(), Failure> {
        let [workspace, home, _] = self.roots.each_ref().map(|root| root.path.clone());
        *self = Self { holding: Holding::Unknown, pool: self.pool.take(), ..Self::new(workspace, home) };
        self.roots[2].path = native.to_owned();
        self.set_exclusions(&[])?;
        let nodes =
            self.start()?.install(|| restore::restore(&mut self.roots, roots, batches, self.watcher.as_ref()))?;
        self.holding = Holding::Checkpoint(Box::new(roots.clone()), Some(nodes));
        Ok(())
    }

    /// Call it before the agent's processes are thawed. Fails with `sandbox_stale` unless the roots hold exactly
    /// `base`, which is `None` for a sandbox that has had no turn.
    pub fn begin_turn(&mut self, base: Option<&Roots>, exclude: &[String]) -> Result<(), Failure> {
        match (&mut self.holding, base) {
            // By the time of the capture, the agent may have used up the sandbox's processes.
            (Holding::NoTurn, None) => drop(self.start()?),
            (Holding::Checkpoint(held, unconfirmed), Some(base)) if **held == *base => {
                if let Some(added) = unconfirmed.take() {
                    self.known.advance(base, added);
                    self.base_writers = self.last_writers.clone();
                }
                self.check(base)?;
            }
            _ => return Err(stale("does not hold the session's head")),
        }
        self.set_exclusions(exclude)
    }

    /// Sends every object that the base lacks, or with `full` every object, each after all that it links to.
    /// `frozen` lists the agent's processes, which must be stopped. An error from `emit` aborts the capture.
    pub fn capture(&mut self, native: &Path, frozen: &[u32], full: bool, emit: Emit<'_>) -> Result<Captured, Failure> {
        if self.exclude.is_none() {
            self.set_exclusions(&[])?;
        }
        if self.roots[2].path != native {
            self.roots[2] = Root::new(Place::Native, native.to_owned());
        }
        let pool = self.start()?;
        self.holding = Holding::Unknown;
        self.last_writers = Arc::new(Writers::find(frozen));

        let nothing = Known::default();
        let outbox = Outbox::new(if full { &nothing } else { &self.known }, emit);
        let occasion = Occasion::Capture([&self.last_writers, &self.base_writers]);
        let captured = pool.install(|| {
            self.roots.iter_mut().filter(|_| full).for_each(|root| root.tree = None);
            refresh(&mut self.roots, occasion, self.watcher.as_ref(), &outbox)
        })?;
        self.holding = Holding::Checkpoint(Box::new(captured.roots.clone()), Some(outbox.into_sent()));
        Ok(captured)
    }

    fn check(&mut self, base: &Roots) -> Result<(), Failure> {
        let pool = self.start()?;
        let outbox = Outbox::new(&self.known, &|_| Ok(()));
        let now = pool.install(|| refresh(&mut self.roots, Occasion::Check, self.watcher.as_ref(), &outbox));
        if now.is_ok_and(|now| now.roots == *base) {
            return Ok(());
        }
        self.holding = Holding::Unknown;
        Err(stale("was changed after its last turn"))
    }

    fn set_exclusions(&mut self, exclude: &[String]) -> Result<(), Failure> {
        if self.exclude.as_deref() != Some(exclude) {
            let (workspace, home) = (Exclusions::for_workspace(exclude)?, Exclusions::for_home(exclude)?);
            self.roots[0].exclude(workspace);
            self.roots[1].exclude(home);
            self.exclude = Some(exclude.to_vec());
        }
        Ok(())
    }

    /// Threads start at first use, so that an idle sandbox can be snapshotted.
    fn start(&mut self) -> Result<Arc<ThreadPool>, Failure> {
        if self.watcher.is_none() {
            // Without one, every capture scans.
            self.watcher = Watcher::start().ok();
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
    occasion: Occasion<'_>,
    watcher: Option<&Watcher>,
    outbox: &Outbox<'_>,
) -> Result<Captured, Failure> {
    let workspace = roots[0].refresh(occasion, watcher, outbox)?;
    let home = roots[1].refresh(occasion, watcher, outbox)?;
    let native = roots[2].refresh(occasion, watcher, outbox)?;
    let in_home = roots[1].skipped().map(|path| b"~/".iter().chain(path).copied().take(LISTED_ITEM_BYTES).collect());
    Ok(Captured {
        skipped_paths: roots[0].skipped().cloned().chain(in_home).take(LISTED_ITEMS).collect(),
        read_bytes: workspace.read_bytes + home.read_bytes + native.read_bytes,
        scanned: workspace.scanned,
        roots: Roots { workspace: workspace.entry, home: home.entry, native: native.entry },
    })
}

fn stale(why: &str) -> Failure {
    Reason::SandboxStale.because(format!("the sandbox {why}; the head must be restored into a new one"))
}

/// A path for a message.
fn shown(path: &[u8]) -> String {
    let mut text = String::from_utf8_lossy(path).into_owned();
    if cairn_shared::limits::truncate(&mut text, 200) {
        text.push('…');
    }
    text
}
