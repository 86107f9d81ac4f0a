//! Uses inotify to collect the names that change during a turn.
//!
//! Each folder in a mirror has a watch, added by a restore or a scan. The [`Watcher`] owns the inotify descriptor and
//! the recorded [`Changes`], behind one lock. Its thread drains the kernel's queue while the agent runs, and a capture
//! takes a root's changes once the agent is frozen. Events only ever save work: whenever they might be incomplete, the
//! capture scans the root or reads every file instead.
//!
//! - Events may still be queued when a capture starts. [`Watcher::take`] drains the queue itself, under the same lock
//!   as the thread, so none is left unrecorded.
//! - The queue may overflow, or too many names may change. The changes are then marked as incomplete.
//! - A new folder has no watch, so writes in it go unreported. A capture reads all that is in it, and adds the watch.
//! - A write is reported only under the name by which the file was opened. `changes` deals with its other names.
//! - A capture causes events itself when it changes a mode to read a file. [`Watcher::ignoring_modes`] drops those,
//!   which loses nothing because the agent is frozen.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use cairn_shared::sync::lock;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::changes::Changes;
use super::paths::RootKind;
use crate::procfs;

/// How long the thread sleeps between drains, which lets the kernel merge a busy writer's repeated events. A capture
/// does not wait for it.
const DRAIN_INTERVAL: Duration = Duration::from_millis(4);

pub type WatchId = i32;

/// Where a watched folder was at the last capture or restore.
struct Position {
    root_kind: RootKind,
    parent: Option<WatchId>,
    name: Box<[u8]>,
}

#[derive(Default)]
struct State {
    watches: HashMap<WatchId, Position>,
    changes: HashMap<RootKind, Changes>,
    is_ignoring_modes: bool,
}

impl State {
    fn record(&mut self, watch: WatchId, name: Option<&[u8]>, flags: ReadFlags, cookie: u32) {
        if flags.intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::UNMOUNT) {
            return self.lose_events();
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.watches.remove(&watch);
        }
        let Some(&Position { root_kind, .. }) = self.watches.get(&watch) else { return };
        if self.is_ignoring_modes && flags.contains(ReadFlags::ATTRIB) {
            return;
        }
        let changes = self.changes.entry(root_kind).or_default();
        let mut next = changes.mark(watch).then_some(watch);
        while let Some(Position { parent: Some(parent), name, .. }) = next.and_then(|it| self.watches.get(&it)) {
            next = changes.mark(*parent).then_some(*parent);
            changes.record_subfolder(*parent, name);
        }
        if let Some(name) = name {
            changes.record(watch, name, flags, cookie);
        }
    }

    fn lose_events(&mut self) {
        for root_kind in [RootKind::Workspace, RootKind::Home, RootKind::Native] {
            self.changes.entry(root_kind).or_default().are_incomplete = true;
        }
    }

    fn drain(&mut self, inotify: &OwnedFd) {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        loop {
            match reader.next() {
                Ok(event) => {
                    let name = event.file_name().map(|name| name.to_bytes());
                    self.record(event.wd(), name, event.events(), event.cookie());
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return,
                Err(_) => return self.lose_events(),
            }
        }
    }
}

struct Shared {
    inotify: OwnedFd,
    stop: OwnedFd,
    state: Mutex<State>,
}

impl Shared {
    /// The watcher's thread. It reads events as they come, so that the kernel's limited queue does not overflow.
    fn drain_until_stopped(&self) {
        loop {
            let mut ready = [PollFd::new(&self.inotify, PollFlags::IN), PollFd::new(&self.stop, PollFlags::IN)];
            if poll(&mut ready, None).is_err_and(|error| error != Errno::INTR) || !ready[1].revents().is_empty() {
                return;
            }
            lock(&self.state).drain(&self.inotify);
            thread::sleep(DRAIN_INTERVAL);
        }
    }
}

pub struct Watcher(Arc<Shared>);

impl Watcher {
    /// Starts the watcher. It fails if this uid has reached the host's `fs.inotify.max_user_instances`.
    pub fn start() -> io::Result<Self> {
        let shared = Arc::new(Shared {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            stop: eventfd(0, EventfdFlags::CLOEXEC)?,
            state: Mutex::default(),
        });
        let watcher = Self(shared.clone());
        thread::Builder::new().name("watcher".into()).spawn(move || shared.drain_until_stopped())?;
        Ok(watcher)
    }

    /// Watches a folder, or returns the watch that it has. It returns `None` on failure, as when this uid has reached the host's
    /// `fs.inotify.max_user_watches`.
    pub fn add(&self, folder: BorrowedFd<'_>) -> Option<WatchId> {
        // A write through `mmap` causes no MODIFY event, only CLOSE_WRITE when the file is finally closed.
        let writes = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB;
        let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        inotify::add_watch(&self.0.inotify, procfs::path(format!("self/fd/{}", folder.as_raw_fd())), writes | names)
            .ok()
    }

    /// Records where a watched folder is. Its events are ignored until this has been called.
    pub fn locate(&self, watch: WatchId, root_kind: RootKind, parent: Option<WatchId>, name: &[u8]) {
        lock(&self.0.state).watches.insert(watch, Position { root_kind, parent, name: name.into() });
    }

    /// Ignores a watch's events again.
    pub fn forget(&self, watch: WatchId) {
        lock(&self.0.state).watches.remove(&watch);
    }

    /// Acts as if `name` had been written.
    pub fn touch(&self, watch: WatchId, name: &[u8]) {
        lock(&self.0.state).record(watch, Some(name), ReadFlags::MODIFY, 0);
    }

    /// Returns the changes in a root since the last call, and clears them.
    pub fn take(&self, root_kind: RootKind) -> Changes {
        let mut state = lock(&self.0.state);
        state.drain(&self.0.inotify);
        state.changes.remove(&root_kind).unwrap_or_default()
    }

    /// Runs `work` while ignoring attribute events, so that it can change modes temporarily without recording a change.
    pub fn ignoring_modes<T>(&self, work: impl FnOnce() -> T) -> T {
        let ignore = |is_ignoring| {
            let mut state = lock(&self.0.state);
            state.drain(&self.0.inotify);
            state.is_ignoring_modes = is_ignoring;
        };
        ignore(true);
        let result = work();
        ignore(false);
        result
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // Adding 1 to a fresh eventfd cannot fail.
        let _ = rustix::io::write(&self.0.stop, &1u64.to_ne_bytes());
    }
}
