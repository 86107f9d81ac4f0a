//! The agent's processes: starting, reaping, freezing and killing them.

mod harden;
mod launch;
mod links;
mod output;
mod seccomp;
pub mod terminal;
pub mod tree;

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use cairn_shared::proto::v1::TerminalSize;
use cairn_shared::sync::lock;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
pub use harden::harden;
pub use launch::{LAUNCH_MODE, launch};
pub use links::LinkCounter;
pub use output::{Output, Tail};
use rustix::process::{Pid, WaitOptions, WaitStatus};
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::layout;

pub type Environment = BTreeMap<String, String>;

/// Starts child processes, and reaps them and any orphaned descendants. No other code in the supervisor may wait for a
/// child, because the reaper collects every exit status.
#[derive(Clone)]
pub struct Reaper {
    watched: Arc<Mutex<HashMap<Pid, oneshot::Sender<Exit>>>>,
}

/// A child process, which is the leader of its own Unix session.
pub struct Child {
    pub pid: Pid,
    pub exit: Exited,
    pub stdin: pipe::Sender,
    pub stdout: Output,
    pub stderr: Output,
}

/// A future that resolves when a child has exited. Any number of tasks can wait on clones of it.
pub type Exited = Shared<BoxFuture<'static, Exit>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Reaper {
    pub fn start() -> io::Result<Self> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let mut changes = signal(SignalKind::child())?;
        let reaper = Self { watched: Arc::default() };
        let background = reaper.clone();
        tokio::spawn(async move {
            while changes.recv().await.is_some() {
                background.reap();
            }
        });
        Ok(reaper)
    }

    fn reap(&self) {
        let mut watched = lock(&self.watched);
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if let Some(watcher) = watched.remove(&pid) {
                watcher.send(status.into()).ok();
            }
        }
    }

    /// Runs `command` in the workspace, with exactly this environment.
    pub fn spawn(&self, command: &[impl AsRef<OsStr>], environment: &Environment) -> io::Result<Child> {
        let ((child_stdin, stdin), (stdout, child_stdout)) = (io::pipe()?, io::pipe()?);
        let (stderr, child_stderr) = io::pipe()?;
        let childs_ends = [child_stdin.into(), child_stdout.into(), child_stderr.into()];
        self.start_child(command, environment, childs_ends, [stdin.into(), stdout.into(), stderr.into()])
    }

    /// Like `spawn`, on a new terminal. The child's `stdin` and `stdout` are the terminal, and its `stderr` is empty.
    pub fn spawn_on_terminal(
        &self,
        command: &[impl AsRef<OsStr>],
        environment: &Environment,
        size: TerminalSize,
    ) -> io::Result<Child> {
        let (ours, childs) = terminal::open(size)?;
        let childs_ends = [childs.try_clone()?, childs.try_clone()?, childs];
        self.start_child(command, environment, childs_ends, [ours.try_clone()?, ours, io::pipe()?.0.into()])
    }

    fn start_child(
        &self,
        command: &[impl AsRef<OsStr>],
        environment: &Environment,
        [child_stdin, child_stdout, child_stderr]: [OwnedFd; 3],
        [stdin, stdout, stderr]: [OwnedFd; 3],
    ) -> io::Result<Child> {
        let mut launcher = Command::new("/proc/self/exe");
        launcher.args([LAUNCH_MODE, layout::WORKSPACE]).args(command).env_clear().envs(environment);
        launcher.stdin(child_stdin).stdout(child_stdout).stderr(child_stderr);
        rustix::io::ioctl_fionbio(&stdin, true)?;

        // Lock before spawning, so that `reap` cannot collect the child's status before it is registered here.
        let mut watched = lock(&self.watched);
        let pid = Pid::from_child(&launcher.spawn()?);
        let (watcher, exit) = oneshot::channel();
        watched.insert(pid, watcher);
        let exit = exit.map(|exit| exit.unwrap_or(Exit::Code(-1))).boxed().shared();
        Ok(Child {
            pid,
            stdin: pipe::Sender::from_owned_fd_unchecked(stdin)?,
            stdout: Output::new(stdout, exit.clone())?,
            stderr: Output::new(stderr, exit.clone())?,
            exit,
        })
    }
}

impl Exit {
    pub fn is_success(self) -> bool {
        self == Self::Code(0)
    }

    /// The status as a shell reports it.
    pub fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

impl From<WaitStatus> for Exit {
    fn from(status: WaitStatus) -> Self {
        status.terminating_signal().map_or_else(|| Self::Code(status.exit_status().unwrap_or(-1)), Self::Signal)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(formatter, "exited with status {code}"),
            Self::Signal(signal) => write!(formatter, "was killed by signal {signal}"),
        }
    }
}
