//! Freezes, thaws and kills all of the agent's processes. These functions block.
//!
//! When the supervisor is PID 1, the agent's processes are all those that it may signal. Otherwise they are its
//! descendants, which include orphans because it is a subreaper. Only the current turn freezes and thaws them: it
//! freezes them with SIGSTOP when the harness has answered, and the next turn thaws them with SIGCONT. Freezing is
//! separate from the provider's pausing of the whole sandbox, which comes after the commit.
//!
//! A capture needs the files to hold still, so [`freeze`] has to allow for these races:
//!
//! - A signal takes effect some time after it is sent. So `freeze` polls `/proc` until every thread is stopped or dead.
//! - A process that is still running can send SIGCONT to a stopped one. So each poll sends SIGSTOP again.
//! - A process can fork while the others are being signalled. As PID 1 the supervisor uses `kill(-1)`, which the kernel
//!   makes atomic with respect to `fork`. Otherwise it waits for two polls in a row to find the same stopped processes.
//! - A parent inside `vfork` never shows as stopped. It cannot run until its stopped child does, so it counts as
//!   frozen.
//! - A process can exit at any point. That is never an error.
//!
//! One case is not covered: a process that has set a timer to send itself SIGCONT resumes when the timer fires.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use cairn_shared::limits::{LISTED_ITEM_BYTES, truncate};
use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group, test_kill_process};

use crate::procfs;

/// How long the processes get to stop, or to exit after SIGKILL.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(20);
/// Once a freeze has taken this long, a thread in uninterruptible sleep whose process has a child is assumed to be
/// waiting in `vfork`.
const VFORK_THRESHOLD: Duration = Duration::from_millis(250);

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
    poll_until("stop", || {
        let processes = signal_all(Signal::STOP)?;
        // The states below are stopped (T), stopped by a tracer (t), zombie (Z), dead (X) and uninterruptible sleep
        // (D).
        let is_in_vfork = |process: &Process| {
            began.elapsed() > VFORK_THRESHOLD && processes.iter().any(|child| child.parent == Some(process.pid))
        };
        let is_stopped = |process: &Process| {
            process.thread_states().all(|state| b"TtZX".contains(&state) || (state == b'D' && is_in_vfork(process)))
        };
        let all_stopped = processes.iter().all(is_stopped);
        // Without `kill(-1)`, a process may have forked after the list was made, so the same list must be seen twice.
        let is_frozen = all_stopped && (is_init() || processes == stopped_before);
        stopped_before = if all_stopped { processes.clone() } else { Vec::new() };
        Ok(is_frozen.then(|| processes.into_iter().filter(Process::is_alive).collect()))
    })
}

pub fn thaw() -> io::Result<()> {
    signal_all(Signal::CONT).map(drop)
}

pub fn kill_all() -> io::Result<()> {
    poll_until("exit", || Ok((!signal_all(Signal::KILL)?.iter().any(Process::is_alive)).then_some(())))
}

/// Kills a frozen harness: the processes in its Unix session, and its descendants, such as a tool that is still
/// running. Background processes that have detached from it are left alive.
pub fn kill_session(leader: Pid) -> io::Result<()> {
    let mut targets = list()?;
    let family = family(leader, &targets);
    targets.retain(|process| process.session == Some(leader) || family.contains(&process.pid));
    targets.iter().for_each(|process| _ = kill_process(process.pid, Signal::KILL));
    poll_until("exit", || Ok((!targets.iter().any(Process::is_alive)).then_some(())))
}

/// The Unix sessions of a harness's descendants, apart from its own: those of the commands that it is running.
pub fn sessions_below(leader: Pid) -> Vec<Pid> {
    let processes = list().unwrap_or_default();
    let family = family(leader, &processes);
    let sessions =
        processes.iter().filter(|process| family.contains(&process.pid)).filter_map(|process| process.session);
    sessions.filter(|session| *session != leader).collect()
}

/// Kills every process in these Unix sessions, including any that they fork meanwhile.
pub fn kill_sessions(sessions: &[Pid]) -> io::Result<()> {
    poll_until("exit", || {
        let mut targets = list()?;
        targets.retain(|process| process.session.is_some_and(|it| sessions.contains(&it)) && process.is_alive());
        targets.iter().for_each(|process| _ = kill_process(process.pid, Signal::KILL));
        Ok(targets.is_empty().then_some(()))
    })
}

/// Repeats `attempt` until it returns a value. Polling is needed because the kernel reports state changes only for
/// direct children. The delay starts near zero, since a signal usually takes effect within microseconds.
fn poll_until<T>(verb: &str, mut attempt: impl FnMut() -> io::Result<Option<T>>) -> io::Result<T> {
    let began = Instant::now();
    while began.elapsed() < SIGNAL_TIMEOUT {
        if let Some(result) = attempt()? {
            return Ok(result);
        }
        thread::sleep((began.elapsed() / 8).min(Duration::from_millis(20)));
    }
    Err(io::Error::other(format!("one of the agent's processes did not {verb} within {SIGNAL_TIMEOUT:?}")))
}

fn is_init() -> bool {
    getpid().is_init()
}

/// Signals all of the agent's processes, and returns them. It is not an error if one has exited meanwhile.
fn signal_all(signal: Signal) -> io::Result<Vec<Process>> {
    if is_init() {
        // Signalling process group 1 is `kill(-1)`: every process that we may signal, with no gap for a `fork`.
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

    /// The process's command line, truncated for display.
    pub fn command(&self) -> String {
        let mut arguments = Vec::new();
        let file = fs::File::open(procfs::path(format!("{}/cmdline", self.pid)));
        file.and_then(|file| file.take(LISTED_ITEM_BYTES as u64).read_to_end(&mut arguments)).ok();
        let mut command = String::from_utf8_lossy(&arguments).replace('\0', " ").trim_end().to_owned();
        truncate(&mut command, LISTED_ITEM_BYTES);
        command
    }
}

/// The fields of a `stat` file that follow the process's name. The name may itself contain spaces and parentheses.
fn read_stat(path: &Path) -> Option<String> {
    let stat = fs::read(path).ok()?;
    Some(String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.to_owned())
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|pid| *pid > 0)?)
}
