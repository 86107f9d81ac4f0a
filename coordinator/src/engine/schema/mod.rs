//! The JSON schema that a run's answer must match.
//!
//! A small schema can make a validator use any amount of time, memory or stack, and a validator cannot be interrupted.
//! So each check runs in a child process that has limits, and that dies when its future is dropped.

mod checker;

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use cairn_shared::limits::{ANSWER_BYTES, KIB};
use cairn_shared::{Failure, Reason};
pub use checker::main_if_checker;
use checker::{CPU_SECONDS, MEMORY_MIB, Question, Verdict};
use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::Semaphore;
use tokio::time::timeout;

const MAX_SCHEMA_BYTES: usize = 64 * KIB;
/// The most checker processes that run at once for submissions. Turns have as many again.
const MAX_CHECKERS: usize = 4;
/// How long a submission waits for one of them.
const SLOT_TIMEOUT: Duration = Duration::from_secs(60);
/// A wall-clock limit, for a checker that gets too little processor time to reach its CPU limit.
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);
/// An answer that came just before the turn's `timeout` still gets this long to be checked.
const MIN_CHECK_TIME: Duration = Duration::from_secs(3);

/// Runs checkers. Submissions and turns have separate slots, so that no client can keep a turn from finishing.
pub struct Schemas {
    for_submissions: Semaphore,
    for_turns: Semaphore,
}

impl Default for Schemas {
    fn default() -> Self {
        Self { for_submissions: Semaphore::new(MAX_CHECKERS), for_turns: Semaphore::new(MAX_CHECKERS) }
    }
}

/// Writes the schemas `true` and `false` as objects, which is all that the harnesses and older replicas take.
pub fn normalize(schema: String) -> String {
    match schema.trim() {
        "true" => "{}".to_owned(),
        "false" => r#"{"not":{}}"#.to_owned(),
        _ => schema,
    }
}

impl Schemas {
    /// Checks that a submitted schema is usable.
    pub async fn check(&self, schema: &str) -> Result<(), Failure> {
        let invalid = |cause: &str| Reason::SchemaInvalid.because(format!("the output schema is not usable: {cause}"));
        if schema.len() > MAX_SCHEMA_BYTES {
            return Err(invalid("it is larger than 64 KiB"));
        }
        let busy = |_| Reason::ServerBusy.because("too many schemas are waiting to be checked; try again later");
        let _slot = timeout(SLOT_TIMEOUT, self.for_submissions.acquire()).await.map_err(busy)?;
        run_checker(&Question { schema: schema.to_owned(), answer: None }).await?.map_err(|cause| invalid(&cause))
    }

    /// Checks an answer against `schema`, and returns it trimmed. `time_left` is what remains of the turn's `timeout`.
    pub async fn validate(&self, schema: &str, output: &str, time_left: Duration) -> Result<String, Failure> {
        let invalid = |cause: &str| {
            Reason::OutputInvalid.because(format!("{cause}; the turn was not kept, so ask again or loosen the schema"))
        };
        if output.trim().is_empty() {
            return Err(invalid("the agent gave no structured answer"));
        }
        if output.len() > ANSWER_BYTES {
            return Err(invalid("the structured answer is larger than 256 KiB"));
        }
        let _slot = self.for_turns.acquire().await;
        let question = Question { schema: schema.to_owned(), answer: Some(output.to_owned()) };
        let too_long = |_| {
            Reason::TurnTimeout.because(
                "the turn's time ran out while its answer was being checked; simplify the schema, or raise the agent's \
                 `timeout`",
            )
        };
        let verdict = timeout(time_left.max(MIN_CHECK_TIME), run_checker(&question)).await.map_err(too_long)??;
        verdict.map(|()| output.trim().to_owned()).map_err(|cause| invalid(&cause))
    }
}

async fn run_checker(question: &Question) -> Result<Verdict, Failure> {
    // This path is the running program even after an upgrade has replaced its file.
    let mut child = Command::new("/proc/self/exe")
        .arg0(checker::PROGRAM_NAME)
        .env_clear()
        // Otherwise the allocator maps a gibibyte before the memory limit is set.
        .env("MIMALLOC_ARENA_RESERVE", "0")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        // Its own process group: a Ctrl-C for the server would otherwise kill it, which reads as exceeding a limit.
        .process_group(0)
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| Failure::internal(format!("cannot start the schema checker: {error}")))?;
    let question = serde_json::to_vec(question).map_err(Failure::internal)?;
    let finished = async {
        if let Some(mut input) = child.stdin.take() {
            // If the child has died, its status says why.
            let _ = input.write_all(&question).await;
        }
        child.wait_with_output().await
    };
    let over = |limit: String| Ok(Err(format!("checking it takes more than the limit of {limit}")));
    let Ok(output) = timeout(CHECK_TIMEOUT, finished).await else {
        return over(format!("{} seconds", CHECK_TIMEOUT.as_secs()));
    };
    let output = output.map_err(Failure::internal)?;
    match serde_json::from_slice(&output.stdout) {
        Ok(verdict) => Ok(verdict),
        Err(_) if output.status.signal() == Some(Signal::XCPU.as_raw()) => {
            over(format!("{CPU_SECONDS} seconds of processor time"))
        }
        // Rust aborts when it runs out of memory or stack.
        Err(_) if output.status.signal().is_some() => over(format!("{MEMORY_MIB} MiB of memory and stack")),
        Err(_) => Err(Failure::internal(format!("the schema checker ended with {}", output.status))),
    }
}
