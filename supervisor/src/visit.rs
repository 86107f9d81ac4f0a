//! A visit: one command of a person's, in a sandbox that was just restored.
//!
//! Like a turn, it runs in a task of its own, and every call can be repeated on a new connection. Its input is
//! numbered, and its output is read by cursor. When the command exits, all that it left running is killed, so the files
//! can be captured.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::format::Roots;
use cairn_shared::harness::HarnessKind;
use cairn_shared::proto::supervisor::v1::write_visit_request::Input;
use cairn_shared::proto::supervisor::v1::{ReadVisitResponse, StartVisitRequest, VisitOutput};
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::capture::Captures;
use crate::job::{Job, blocking, catch_panic};
use crate::outbox::Outbox;
use crate::process::{Child, Output, terminal, tree};
use crate::turn::SandboxState;
use crate::{environment, layout, start_script};

const QUEUED_INPUTS: usize = 4;
/// How long a write waits for the command to read earlier input, before the coordinator is told to send it again.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// What Ctrl-D sends. A terminal has no other way to end its input.
const END_OF_FILE: u8 = 4;

pub struct Visit {
    pub captures: Captures,
    start: Job,
    /// The command's output, and then its exit code.
    output: Outbox<VisitOutput, Result<i32, Failure>>,
    input: mpsc::Sender<Input>,
    /// The number of the last input that was accepted.
    last_input: Mutex<u64>,
    stop: CancellationToken,
}

impl Visit {
    pub fn begin(state: Arc<SandboxState>, request: StartVisitRequest) -> Arc<Self> {
        let ((report_started, start), (input, inputs)) = (Job::pending(), mpsc::channel(QUEUED_INPUTS));
        let visit = Arc::new(Self {
            captures: Captures::new(state.disk.clone()),
            start,
            output: Outbox::eager(),
            input,
            last_input: Mutex::new(0),
            stop: CancellationToken::new(),
        });
        let running = visit.clone();
        tokio::spawn(async move {
            let has_terminal = request.terminal.is_some();
            match catch_panic(running.start_command(&state, request)).await {
                Ok((child, harness)) => {
                    report_started(Ok(()));
                    running.output.finish(running.follow(child, harness, inputs, has_terminal).await);
                }
                Err(failure) => report_started(Err(failure)),
            }
        });
        visit
    }

    pub async fn started(&self) -> Result<(), Failure> {
        self.start.result().await
    }

    /// Returns false if there is no room for the input yet.
    pub async fn write(&self, number: u64, input: Input) -> bool {
        if let Input::Stop(_) = input {
            self.stop.cancel();
            return true;
        }
        let mut last_input = self.last_input.lock().await;
        // Sending fails only once the command has exited, and then its input does not matter.
        if number > *last_input && timeout(WRITE_TIMEOUT, self.input.send(input)).await.is_ok() {
            *last_input = number;
        }
        number <= *last_input
    }

    pub async fn read(&self, after: u64) -> Result<ReadVisitResponse, Failure> {
        let (pieces, end) = self.output.read(after).await?;
        Ok(ReadVisitResponse { pieces, exit_code: end.transpose()? })
    }

    async fn start_command(
        &self,
        state: &SandboxState,
        request: StartVisitRequest,
    ) -> Result<(Child, HarnessKind), Failure> {
        let StartVisitRequest { base, exclude, settings, command, terminal, .. } = request;
        let settings = settings.ok_or_else(|| Failure::internal("the visit has no settings"))?;
        let (harness, disk) = (settings.harness.parse()?, state.disk.clone());
        let base = base.map(Roots::try_from).transpose()?;
        blocking(move || {
            lock(&disk).begin_turn(base.as_ref(), &exclude)?;
            layout::make_ready(harness).map_err(Failure::internal)
        })
        .await?;

        let mut environment = environment::for_agent(&settings, state.gateway.url()).await?;
        if let Some(notice) = start_script::run_once(state, &settings.start, &environment).await {
            let data = format!("cairn: {notice}\n").into_bytes();
            self.output.push(VisitOutput { data, is_error: true }, notice.len()).await.ok();
        }
        let child = match terminal {
            Some(terminal) => {
                environment.insert("TERM".to_owned(), terminal.r#type);
                // Otherwise a shell's history, and any secret typed there, would be among the files that are kept.
                environment.insert("HISTFILE".to_owned(), "/tmp/history".to_owned());
                state.reaper.spawn_on_terminal(&command, &environment, terminal.size.unwrap_or_default())
            }
            None => state.reaper.spawn(&command, &environment),
        };
        let cannot_start =
            |error: io::Error| Reason::HarnessFailed.because(format!("cannot start the command: {error}"));
        Ok((child.map_err(cannot_start)?, harness))
    }

    async fn follow(
        &self,
        child: Child,
        harness: HarnessKind,
        inputs: mpsc::Receiver<Input>,
        has_terminal: bool,
    ) -> Result<i32, Failure> {
        let kill_all = || blocking(|| tree::kill_all().map_err(Failure::internal));
        let drive = async {
            let stopped = async {
                self.stop.cancelled().await;
                kill_all().await.ok();
            };
            tokio::join!(feed(child.stdin, inputs, has_terminal), stopped);
            std::future::pending().await
        };
        let finish = async { tokio::join!(child.exit, self.copy(child.stdout, false), self.copy(child.stderr, true)) };
        let (exit, (), ()) = tokio::select! {
            finished = finish => finished,
            never = drive => never,
        };
        kill_all().await?;
        self.captures.allow(layout::native_root(harness), Vec::new());
        Ok(exit.code())
    }

    async fn copy(&self, mut output: Output, is_error: bool) {
        while let Some(data) = output.read().await {
            let size = data.len() + size_of::<VisitOutput>();
            self.output.push(VisitOutput { data: data.to_vec(), is_error }, size).await.ok();
        }
    }
}

/// Passes inputs to the command. Errors are ignored, since a command is free not to read its input.
async fn feed(stdin: pipe::Sender, mut inputs: mpsc::Receiver<Input>, has_terminal: bool) {
    let mut stdin = Some(stdin);
    while let Some(input) = inputs.recv().await {
        let Some(open) = &mut stdin else { continue };
        match input {
            Input::Data(data) => _ = open.write_all(&data).await,
            Input::Close(_) if has_terminal => _ = open.write_all(&[END_OF_FILE]).await,
            Input::Close(_) => stdin = None,
            Input::Resize(size) => _ = terminal::resize(&*open, size),
            Input::Stop(_) => {}
        }
    }
}
