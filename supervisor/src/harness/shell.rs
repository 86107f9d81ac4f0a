//! The shell harness, which runs each prompt as a bash script. The script's standard output is the answer, and its
//! standard error is reported as status events.

use std::io::Write;
use std::time::Duration;

use async_trait::async_trait;
use cairn_shared::format::Conversation;
use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::{ANSWER_BYTES, KIB};
use cairn_shared::proto::supervisor::v1::Setup;
use cairn_shared::turn::StopReason;
use cairn_shared::{Failure, Reason};
use rustix::fs::OFlags;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;
use uuid::Uuid;

use super::{Answer, Harness, Launch, Prompt, setup, transcript};
use crate::events::Events;
use crate::interaction::Channels;
use crate::job::blocking;
use crate::layout;
use crate::process::{Environment, Exited, Output, Reaper, Tail, tree};

const KIND: HarnessKind = HarnessKind::Shell;
pub(super) const MESSAGE_ID: &str = "stdout";
/// Standard error is reported in whole lines, unless one is longer than this.
const LINE_BYTES: usize = 16 * KIB;
/// How long an interrupted script has to clean up after SIGTERM.
const TERMINATION_TIMEOUT: Duration = Duration::from_millis(300);

pub struct Shell {
    reaper: Reaper,
    environment: Environment,
    conversation: Conversation,
    setup: Option<Setup>,
}

impl Shell {
    pub async fn start(launch: Launch<'_>) -> Result<Self, Failure> {
        let is_new = launch.conversation.is_none();
        let mut conversation = launch.conversation.unwrap_or_else(|| {
            let native_id = Uuid::new_v4().to_string();
            let transcript = format!("{native_id}.jsonl");
            Conversation { harness: KIND.name().to_owned(), native_id, transcript, ..Conversation::default() }
        });
        conversation.harness_version = env!("CARGO_PKG_VERSION").to_owned();
        if is_new {
            append(&conversation, OFlags::CREATE, json!({ "conversation": conversation.native_id })).await?;
        }
        let setup = launch.settings.setup.clone();
        Ok(Self { reaper: launch.reaper.clone(), environment: launch.environment, conversation, setup })
    }
}

#[async_trait]
impl Harness for Shell {
    async fn take_turn(&mut self, prompt: &Prompt, channels: &Channels) -> Result<Answer, Failure> {
        let Channels { events, inputs, .. } = channels;
        if let Some(settings) = &self.setup {
            setup::run(&self.reaper, &self.environment, &prompt.text, settings, events).await?;
            return Ok(Answer::new(StopReason::EndTurn, ""));
        }
        let mut environment = self.environment.clone();
        if let Some(folder) = prompt.attachments.first().and_then(|file| file.path.parent()) {
            environment.insert("CAIRN_ATTACHMENTS".to_owned(), folder.display().to_string());
        }
        // Pass the script as a file. Linux limits one argument to 128 KiB, and the script's own commands may read
        // standard input.
        let script = layout::generate("prompt.sh", prompt.text.as_str()).await;
        let child =
            script
                .and_then(|script| self.reaper.spawn(&["bash".as_ref(), script.as_os_str()], &environment))
                .map_err(|error| Reason::HarnessFailed.because(format!("cannot start bash: {error}; run it again")))?;
        drop(child.stdin);

        let (output, errors) = (stream_output(child.stdout, events), stream_errors(child.stderr, events));
        let end = async {
            tokio::select! {
                _ = child.exit.clone() => Ok(()),
                () = inputs.interrupted() => stop(child.pid, child.exit.clone()).await,
            }
        };
        let (stopped, output, errors) = tokio::join!(end, output, errors);
        stopped?;
        inputs.close();
        let exit = child.exit.await;
        let stop_reason = if inputs.is_interrupted() { StopReason::Interrupted } else { StopReason::EndTurn };
        if !exit.is_success() && stop_reason == StopReason::EndTurn {
            return Err(Reason::ScriptFailed.because(format!("the script {exit}{}", errors.as_suffix())));
        }
        let answer = Answer::new(stop_reason, &output);
        append(&self.conversation, OFlags::empty(), json!({ "prompt": prompt.text, "answer": answer.text })).await?;
        let is_structured = !prompt.output_schema.is_empty() && stop_reason == StopReason::EndTurn;
        if is_structured { answer.with_structured_output(&output) } else { Ok(answer) }
    }

    /// The transcript lists only the scripts that ran to their end or were interrupted.
    fn salvage_marker(&self) -> Option<String> {
        None
    }

    fn can_take(&self, _: &Prompt) -> bool {
        true
    }

    fn conversation(&self) -> Conversation {
        self.conversation.clone()
    }

    fn unix_session(&self) -> Option<Pid> {
        None
    }
}

/// Asks a script to end, and then kills it with all that has not detached from it.
async fn stop(script: Pid, exit: Exited) -> Result<(), Failure> {
    let mut sessions = tree::sessions_below(script);
    sessions.push(script);
    kill_process_group(script, Signal::TERM).ok();
    tokio::time::timeout(TERMINATION_TIMEOUT, exit).await.ok();
    blocking(move || tree::kill_sessions(&sessions).map_err(Failure::internal)).await
}

async fn append(conversation: &Conversation, flags: OFlags, record: serde_json::Value) -> Result<(), Failure> {
    let path = transcript::path(KIND, conversation);
    blocking(move || {
        let file = transcript::open(&path, flags | OFlags::WRONLY | OFlags::APPEND);
        let written = file.and_then(|mut file| file.write_all(format!("{record}\n").as_bytes()));
        written.map_err(|error| transcript::lost(KIND, error))
    })
    .await
}

/// Reports standard output as text events. It returns the start of the output: more than an answer can hold if there is
/// that much, so that the caller can tell that the answer is truncated.
async fn stream_output(mut stdout: Output, events: &Events) -> String {
    let (mut kept, mut pending) = (String::new(), Vec::new());
    loop {
        let is_last = stdout.read().await.map(|bytes| pending.extend_from_slice(bytes)).is_none();
        let whole = if is_last { pending.len() } else { whole_characters(&pending) };
        let text = String::from_utf8_lossy(&pending[..whole]);
        events.text(MESSAGE_ID, &text).await;
        if kept.len() <= ANSWER_BYTES {
            kept.push_str(&text);
        }
        if is_last {
            return kept;
        }
        pending.drain(..whole);
    }
}

async fn stream_errors(mut stderr: Output, events: &Events) -> Tail {
    let (mut tail, mut pending) = (Tail::default(), Vec::new());
    loop {
        let is_last = stderr.read().await.map(|bytes| pending.extend_from_slice(bytes)).is_none();
        let whole = match memchr::memrchr(b'\n', &pending) {
            _ if is_last => pending.len(),
            Some(newline) => newline + 1,
            None if pending.len() > LINE_BYTES => whole_characters(&pending),
            None => 0,
        };
        let lines = String::from_utf8_lossy(pending[..whole].trim_ascii_end());
        if !lines.is_empty() {
            events.status(&lines).await;
        }
        tail.push(pending.drain(..whole).as_slice());
        if is_last {
            return tail;
        }
    }
}

/// The length of `bytes` without an incomplete UTF-8 character at the end, which the next read may complete.
pub(super) fn whole_characters(bytes: &[u8]) -> usize {
    bytes.len() - bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len())
}
