//! Collects the names that change during a turn, with inotify.
//!
//! inotify reports a write under the name that the file was opened by. A write through another name of the same inode
//! is not reported under this one, so [`Changes::may_hide_alias`] notes whatever could have been such a name.

use std::collections::{HashMap, HashSet};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use cairn_shared::sync::lock;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::Place;
use crate::procfs;

/// Past this many in one root, names are dropped and the events count as lost.
const MAX_NAMES: usize = 100_000;
/// Lets the kernel merge a busy writer's events. A capture does not wait for this: it drains the queue itself.
const REST: Duration = Duration::from_millis(4);

pub type WatchId = i32;

/// What happened in one root.
#[derive(Default)]
pub struct Changes {
    /// The folders with changes, and all their ancestors. Each name says whether an inode got it during this turn.
    folders: HashMap<WatchId, HashMap<Vec<u8>, bool>>,
    name_count: usize,
    /// The cookies of renames that took a newborn name and have not been seen to arrive.
    travelling: HashSet<u32>,
    has_seen_alias: bool,
    pub are_incomplete: bool,
}

impl Changes {
    pub fn unknown() -> Self {
        Self { are_incomplete: true, ..Self::default() }
    }

    pub fn may_hide_alias(&self) -> bool {
        self.has_seen_alias || !self.travelling.is_empty()
    }

    /// Whether anything changed in this folder or below it.
    pub fn reach(&self, watch: Option<WatchId>) -> bool {
        watch.is_some_and(|watch| self.folders.contains_key(&watch))
    }

    pub fn names(&self, watch: Option<WatchId>) -> impl Iterator<Item = &[u8]> {
        watch.and_then(|watch| self.folders.get(&watch)).into_iter().flat_map(HashMap::keys).map(Vec::as_slice)
    }

    pub fn has_name(&self, watch: Option<WatchId>, name: &[u8]) -> bool {
        watch.and_then(|watch| self.folders.get(&watch)).is_some_and(|names| names.contains_key(name))
    }

    fn record(&mut self, watch: WatchId, name: &[u8], flags: ReadFlags, cookie: u32) {
        let names = self.folders.entry(watch).or_default();
        let before = names.get(name).copied();
        if before.is_none() && self.name_count >= MAX_NAMES {
            self.are_incomplete = true;
            return;
        }
        let was_born = before == Some(true);
        let arrives_newborn = flags.contains(ReadFlags::MOVED_TO) && self.travelling.remove(&cookie);
        // A name stays newborn after it is renamed away, since an exchange of two names looks just the same.
        let is_born = was_born || arrives_newborn || flags.contains(ReadFlags::CREATE);
        if before != Some(is_born) {
            self.name_count += usize::from(before.is_none());
            names.insert(name.to_vec(), is_born);
        }

        let is_replaced = flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_TO);
        let comes_or_goes = is_replaced || flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_FROM);
        self.has_seen_alias |= (was_born && is_replaced) || (flags.contains(ReadFlags::ISDIR) && comes_or_goes);
        if was_born && flags.contains(ReadFlags::MOVED_FROM) {
            self.has_seen_alias |= self.travelling.len() >= MAX_NAMES;
            if !self.has_seen_alias {
                self.travelling.insert(cookie);
            }
        }
    }
}

#[derive(Default)]
struct State {
    /// Each watched folder's root and parent.
    watches: HashMap<WatchId, (Place, Option<WatchId>)>,
    changes: HashMap<Place, Changes>,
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
        let Some(&(place, _)) = self.watches.get(&watch) else { return };
        if self.is_ignoring_modes && flags.contains(ReadFlags::ATTRIB) {
            return;
        }
        let changes = self.changes.entry(place).or_default();
        let mut next = Some(watch);
        while let Some(folder) = next.filter(|folder| !changes.folders.contains_key(folder)) {
            changes.folders.insert(folder, HashMap::new());
            next = self.watches.get(&folder).and_then(|(_, parent)| *parent);
        }
        if let Some(name) = name {
            changes.record(watch, name, flags, cookie);
        }
    }

    fn lose_events(&mut self) {
        for place in [Place::Workspace, Place::Home, Place::Native] {
            self.changes.entry(place).or_default().are_incomplete = true;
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
    /// Keeps the kernel's short queue from overflowing.
    fn drain_until_stopped(&self) {
        loop {
            let mut ready = [PollFd::new(&self.inotify, PollFlags::IN), PollFd::new(&self.stop, PollFlags::IN)];
            if poll(&mut ready, None).is_err_and(|error| error != Errno::INTR) || !ready[1].revents().is_empty() {
                return;
            }
            lock(&self.state).drain(&self.inotify);
            thread::sleep(REST);
        }
    }
}

pub struct Watcher(Arc<Shared>);

impl Watcher {
    /// Fails when the host's user has used up its inotify instances.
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

    /// `None` when the host's user has used up its watches.
    pub fn add(&self, folder: BorrowedFd<'_>) -> Option<WatchId> {
        // Closing is all that shows of a write through `mmap`.
        let writes = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB;
        let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        inotify::add_watch(&self.0.inotify, procfs::path(format!("self/fd/{}", folder.as_raw_fd())), writes | names)
            .ok()
    }

    /// Says where a watched folder is. Its events count from here on.
    pub fn locate(&self, watch: WatchId, place: Place, parent: Option<WatchId>) {
        lock(&self.0.state).watches.insert(watch, (place, parent));
    }

    /// Acts as if `name` had been written.
    pub fn touch(&self, watch: WatchId, name: &[u8]) {
        lock(&self.0.state).record(watch, Some(name), ReadFlags::MODIFY, 0);
    }

    /// All that happened in a root since the last call.
    pub fn take(&self, place: Place) -> Changes {
        let mut state = lock(&self.0.state);
        state.drain(&self.0.inotify);
        state.changes.remove(&place).unwrap_or_default()
    }

    /// Runs `work`, which may lift modes and put them back without that counting as a change.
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
