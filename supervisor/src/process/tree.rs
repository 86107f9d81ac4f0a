//! All of the agent's processes at once. These functions block.
//!
//! As PID 1, they are every process that the supervisor may signal. Anywhere else they are its descendants, which
//! include all orphans since it is a subreaper.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use cairn_shared::limits::LISTED_ITEM_BYTES;
use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group, test_kill_process};

use crate::events::cut;
use crate::procfs;

const PATIENCE: Duration = Duration::from_secs(20);
/// How long a thread must sleep uninterruptibly to be taken for the parent in a `vfork`.
const VFORK_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: Pid,
    parent: Option<Pid>,
    pub session: Option<Pid>,
}

/// Stops every process, and returns them once none of their threads can run.
pub fn freeze() -> io::Result<Vec<Process>> {
    let began = Instant::now();
    let mut stopped_before = Vec::new();
    settle("stop", || {
        let processes = signal_all(Signal::STOP)?;
        // A parent cannot stop during `vfork`, but neither can it run until its stopped child does.
        let is_in_vfork = |process: &Process| {
            began.elapsed() > VFORK_PATIENCE && processes.iter().any(|child| child.parent == Some(process.pid))
        };
        let is_stopped = |process: &Process| {
            process.thread_states().all(|state| b"TtZX".contains(&state) || (state == b'D' && is_in_vfork(process)))
        };
        let all_stopped = processes.iter().all(is_stopped);
        // Signalled one by one, a process may have forked since the list was made. So the list must hold still.
        let is_frozen = all_stopped && (is_init() || processes == stopped_before);
        stopped_before = if all_stopped { processes.clone() } else { Vec::new() };
        Ok(is_frozen.then(|| processes.into_iter().filter(Process::is_alive).collect()))
    })
}

pub fn thaw() -> io::Result<()> {
    signal_all(Signal::CONT).map(drop)
}

pub fn kill_all() -> io::Result<()> {
    settle("die", || Ok((!signal_all(Signal::KILL)?.iter().any(Process::is_alive)).then_some(())))
}

/// Kills a frozen harness, its helpers and any tool that it was still running. Orphans live on.
pub fn kill_session(leader: Pid) -> io::Result<()> {
    let mut doomed = list()?;
    let family = family(leader, &doomed);
    doomed.retain(|process| process.session == Some(leader) || family.contains(&process.pid));
    doomed.iter().for_each(|process| _ = kill_process(process.pid, Signal::KILL));
    settle("die", || Ok((!doomed.iter().any(Process::is_alive)).then_some(())))
}

/// Repeats `attempt` until it has a result. Signals take microseconds, and nothing reports a grandchild's state.
fn settle<T>(verb: &str, mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<T> {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        if let Some(result) = attempt()? {
            return Ok(result);
        }
        thread::sleep((began.elapsed() / 8).min(Duration::from_millis(20)));
    }
    Err(io::Error::other(format!("one of the agent's processes does not {verb}")))
}

fn is_init() -> bool {
    getpid().is_init()
}

/// A process that has gone meanwhile is no error.
fn signal_all(signal: Signal) -> io::Result<Vec<Process>> {
    if is_init() {
        // This is kill(-1), which no fork can outrun.
        kill_process_group(Pid::INIT, signal).ok();
        return list();
    }
    let processes = list()?;
    processes.iter().for_each(|process| _ = kill_process(process.pid, signal));
    Ok(processes)
}

fn list() -> io::Result<Vec<Process>> {
    let me = getpid();
    let pids = fs::read_dir(procfs::path(""))?.filter_map(|entry| parse_pid(entry.ok()?.file_name().to_str()?));
    let mut processes: Vec<_> =
        pids.filter(|pid| *pid != me && test_kill_process(*pid).is_ok()).filter_map(Process::read).collect();
    if !is_init() {
        let family = family(me, &processes);
        processes.retain(|process| family.contains(&process.pid));
    }
    Ok(processes)
}

/// `ancestor` and its descendants.
fn family(ancestor: Pid, processes: &[Process]) -> HashSet<Pid> {
    let (mut family, mut known) = (HashSet::from([ancestor]), 0);
    while family.len() > known {
        known = family.len();
        for process in processes {
            if process.parent.is_some_and(|parent| family.contains(&parent)) {
                family.insert(process.pid);
            }
        }
    }
    family
}

impl Process {
    fn read(pid: Pid) -> Option<Self> {
        let stat = read_stat(&procfs::path(format!("{pid}/stat")))?;
        let mut fields = stat.split(' ');
        Some(Self { pid, parent: parse_pid(fields.nth(1)?), session: parse_pid(fields.nth(1)?) })
    }

    fn thread_states(&self) -> impl Iterator<Item = u8> {
        let threads = fs::read_dir(procfs::path(format!("{}/task", self.pid))).into_iter().flatten().flatten();
        threads.filter_map(|thread| read_stat(&thread.path().join("stat"))?.bytes().next())
    }

    fn is_alive(&self) -> bool {
        self.thread_states().any(|state| !b"ZX".contains(&state))
    }

    pub fn command(&self) -> String {
        let mut arguments = Vec::new();
        let file = fs::File::open(procfs::path(format!("{}/cmdline", self.pid)));
        file.and_then(|file| file.take(LISTED_ITEM_BYTES as u64).read_to_end(&mut arguments)).ok();
        cut(String::from_utf8_lossy(&arguments).replace('\0', " ").trim_end(), LISTED_ITEM_BYTES).0
    }
}

/// The fields that follow the name, which may itself hold any byte.
fn read_stat(path: &Path) -> Option<String> {
    let stat = fs::read(path).ok()?;
    Some(String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.to_owned())
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|pid| *pid > 0)?)
}
