//! The `cairn` command, run as a user runs it.

mod chat;
mod checkout;
mod commands;
mod connection;
mod doctor;
mod examples;
mod install;
mod interaction;
mod run;
mod terminal;

use std::path::{Path, PathBuf};
use std::process::Stdio;

use cairn_tests::rig::{WAIT_TIMEOUT, binary};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::time::timeout;

#[derive(Debug)]
struct Finished {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

/// A command whose output is read while it runs.
struct Running {
    child: Child,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// A program that has `home` and PATH, a way to Docker, and nothing else of our environment.
fn isolated(program: impl AsRef<Path>, home: &Path) -> Command {
    let mut command = Command::new(program.as_ref());
    let kept = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "DOCKER_HOST");
    command.env_clear().envs(kept).env("HOME", home).current_dir(home).stdin(Stdio::null()).kill_on_drop(true);
    command
}

fn cairn(home: &Path, arguments: &[&str]) -> Command {
    let mut command = isolated(binary("cairn"), home);
    command.args(arguments);
    command
}

trait Launch {
    fn launch(&mut self) -> Running;

    async fn finish(&mut self) -> Finished {
        self.launch().finish().await
    }

    async fn feed(&mut self, input: &[u8]) -> Finished;
}

impl Launch for Command {
    fn launch(&mut self) -> Running {
        let child = self.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Running { child, stdout: Vec::new(), stderr: Vec::new() }
    }

    async fn feed(&mut self, input: &[u8]) -> Finished {
        let mut running = self.stdin(Stdio::piped()).launch();
        // The command may refuse its input before it has read all of it.
        let _ = running.child.stdin.take().unwrap().write_all(input).await;
        running.finish().await
    }
}

impl Running {
    async fn until_stdout(&mut self, wanted: &str) {
        read_until(self.child.stdout.as_mut().unwrap(), &mut self.stdout, wanted).await;
    }

    async fn until_stderr(&mut self, wanted: &str) {
        read_until(self.child.stderr.as_mut().unwrap(), &mut self.stderr, wanted).await;
    }

    /// For `cairn serve`: its address, once it is ready.
    async fn address(&mut self) -> String {
        self.until_stdout("\n").await;
        String::from_utf8_lossy(&self.stdout).trim().strip_prefix("listening on ").unwrap().to_owned()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap(), signal).unwrap();
    }

    async fn finish(self) -> Finished {
        // Enough for a first build of an image.
        let rest = timeout(5 * WAIT_TIMEOUT, self.child.wait_with_output()).await.expect("the command hangs").unwrap();
        let text = |start: Vec<u8>, rest: Vec<u8>| String::from_utf8_lossy(&[start, rest].concat()).into_owned();
        Finished {
            code: rest.status.code(),
            stdout: text(self.stdout, rest.stdout),
            stderr: text(self.stderr, rest.stderr),
        }
    }
}

async fn read_until(pipe: &mut (impl AsyncRead + Unpin), seen: &mut Vec<u8>, wanted: &str) {
    while !String::from_utf8_lossy(seen).contains(wanted) {
        let read = timeout(WAIT_TIMEOUT, pipe.read_buf(seen)).await;
        assert!(matches!(read, Ok(Ok(1..))), "no {wanted:?} came after {:?}", String::from_utf8_lossy(seen));
    }
}

impl Finished {
    #[track_caller]
    fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    #[track_caller]
    fn ok(self) -> Self {
        self.exited(0)
    }

    /// Exit 1, with the reason on stderr.
    #[track_caller]
    fn failed(self, reason: &str) -> Self {
        self.exited(1).said(&format!("({reason})"))
    }

    #[track_caller]
    fn printed(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} on stdout: {self:#?}");
        self
    }

    #[track_caller]
    fn said(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} on stderr: {self:#?}");
        self
    }

    #[track_caller]
    fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{self:#?}"))).collect()
    }

    #[track_caller]
    fn json(&self) -> Value {
        let [only] = self.json_lines().try_into().unwrap_or_else(|_| panic!("not one line: {self:#?}"));
        only
    }

    /// The words of the table's row that starts with `first`.
    #[track_caller]
    fn row(&self, first: &str) -> Vec<&str> {
        let mut rows = self.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        rows.find(|row| row.first() == Some(&first)).unwrap_or_else(|| panic!("no row {first:?}: {self:#?}"))
    }
}
