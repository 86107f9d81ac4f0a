//! Runs Claude Code or Codex as a child process that exchanges one JSON object per line on standard input and output.

use std::collections::VecDeque;
use std::mem;

use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::{HARNESS_LINE_BYTES, KIB};
use cairn_shared::{Failure, Reason};
use futures::FutureExt;
use rustix::process::Pid;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::json_line;
use crate::layout::PROGRAMS;
use crate::process::{Environment, Exited, Output, Reaper, Tail};

const QUEUED_MESSAGES: usize = 16;
/// A line longer than this is parsed on a blocking thread, so that it does not stall the runtime's only thread.
const INLINE_PARSE_BYTES: usize = 256 * KIB;

pub struct Cli {
    kind: HarnessKind,
    pid: Pid,
    exit: Exited,
    input: mpsc::Sender<String>,
    output: Output,
    errors: JoinHandle<Tail>,
    lines: VecDeque<Vec<u8>>,
    unfinished_line: Vec<u8>,
    /// A long line that is being parsed. It is kept here so that a cancelled `receive` does not lose it.
    parsing: Option<JoinHandle<Option<Value>>>,
}

impl Cli {
    pub fn spawn(
        kind: HarnessKind,
        reaper: &Reaper,
        arguments: Vec<String>,
        environment: &Environment,
    ) -> Result<Self, Failure> {
        let command = [vec![format!("{PROGRAMS}/{kind}")], arguments].concat();
        let child = reaper.spawn(&command, environment).map_err(|error| cannot_start(kind, error))?;
        // Write from a separate task. Otherwise a CLI that prints while it reads a long prompt would deadlock with us.
        let (input, mut queued) = mpsc::channel::<String>(QUEUED_MESSAGES);
        let mut stdin = child.stdin;
        tokio::spawn(async move {
            while let Some(line) = queued.recv().await {
                stdin.write_all(line.as_bytes()).await.ok();
            }
        });
        Ok(Self {
            kind,
            pid: child.pid,
            exit: child.exit,
            input,
            output: child.stdout,
            errors: tokio::spawn(child.stderr.tail()),
            lines: VecDeque::new(),
            unfinished_line: Vec::new(),
            parsing: None,
        })
    }

    pub fn unix_session(&self) -> Pid {
        self.pid
    }

    pub fn is_alive(&self) -> bool {
        self.exit.clone().now_or_never().is_none()
    }

    /// Queues a message. If the CLI has died, the next `receive` reports it.
    pub async fn send(&self, message: Value) {
        self.input.send(format!("{message}\n")).await.ok();
    }

    /// The next message. Lines that are not JSON are passed over. It is cancel safe.
    pub async fn receive(&mut self) -> Result<Value, Failure> {
        loop {
            let mut message = None;
            if let Some(parsing) = &mut self.parsing {
                message = parsing.await?;
                self.parsing = None;
            } else {
                match self.lines.pop_front() {
                    Some(line) if line.len() <= INLINE_PARSE_BYTES => message = json_line::parse(line),
                    Some(line) => self.parsing = Some(tokio::task::spawn_blocking(|| json_line::parse(line))),
                    None => self.read_more().await?,
                }
            }
            if let Some(message) = message {
                return Ok(message);
            }
        }
    }

    async fn read_more(&mut self) -> Result<(), Failure> {
        let Some(mut bytes) = self.output.read().await else {
            let (exit, errors) = (self.exit.clone().await, (&mut self.errors).await?);
            let message = format!("{} {exit} (run the turn again){}", self.kind, errors.as_suffix());
            return Err(Reason::HarnessCrashed.because(message));
        };
        while let Some(newline) = memchr::memchr(b'\n', bytes) {
            self.unfinished_line.extend_from_slice(&bytes[..newline]);
            self.lines.push_back(mem::take(&mut self.unfinished_line));
            bytes = &bytes[newline + 1..];
        }
        self.unfinished_line.extend_from_slice(bytes);
        if self.unfinished_line.len() > HARNESS_LINE_BYTES {
            let message = "printed a line of more than 128 MiB; have its tools write large results to files";
            return Err(Reason::OutputTooLarge.because(format!("{} {message}", self.kind)));
        }
        Ok(())
    }
}

pub fn cannot_start(kind: HarnessKind, cause: impl std::fmt::Display) -> Failure {
    Reason::HarnessFailed.because(format!("cannot start {kind}: {cause}; check the image and the agent's settings"))
}

/// The value as a string, or "" if it is not one. Messages are read leniently, since both CLIs add and drop fields
/// between versions.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn count(value: &Value) -> i64 {
    value.as_i64().unwrap_or(0)
}

/// A tool's result, which is a string or a list of blocks, as text.
pub fn flatten(content: &Value) -> std::borrow::Cow<'_, str> {
    let describe =
        |block: &Value| block["text"].as_str().map_or_else(|| format!("[{}]", text(&block["type"])), Into::into);
    match content {
        Value::String(text) => text.into(),
        Value::Array(blocks) if blocks.len() == 1 && blocks[0]["text"].is_string() => text(&blocks[0]["text"]).into(),
        blocks => list(blocks).iter().map(describe).collect::<Vec<_>>().join("\n").into(),
    }
}

/// Whether retrying a model request that got this HTTP status could help. `None` means that the connection was lost.
pub fn is_transient(status: Option<i64>) -> bool {
    matches!(status, None | Some(408 | 409 | 429 | 500..))
}

pub fn model_failure(status: Option<i64>, cause: &str) -> Failure {
    let cause = crate::events::cut(cause, KIB).0;
    match status {
        Some(401) => Reason::ModelKeyRejected.because(format!("the model's key was rejected: {cause}; check the key")),
        Some(_) if is_transient(status) => {
            Reason::ModelUnavailable.because(format!("the model is unavailable: {cause}; run the turn again later"))
        }
        _ => Reason::ModelError.because(format!(
            "the model request failed: {cause}; check the prompt and the agent's model, \
                 and if the session's history is the cause, start a new conversation on its files"
        )),
    }
}

/// The failure for a request that does not fit the model even after compaction.
pub fn context_exceeded() -> Failure {
    Reason::ModelError.because(
        "the request does not fit in the model's context window, even with the conversation compacted; \
         put long text in a file, use a larger model, or start a new conversation on the session's files",
    )
}
