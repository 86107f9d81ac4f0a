//! `cairn run`, `watch`, `cancel` and `show`.

mod choice;
mod screen;
mod show;
mod submission;

use std::pin::pin;

use cairn_client::v1::{CancelRunRequest, CreateRunRequest, GetRunRequest, Run, RunState};
use cairn_client::{Client, Follower, Item, Retry, required};
use cairn_shared::Failure;
use futures::StreamExt;
use tokio::signal::unix::{SignalKind, signal};

use self::choice::Choice;
use self::screen::{Detail, Screen};
pub use self::show::state;
use self::submission::Turn;
pub use self::submission::read_prompt;
use super::text;
use crate::connect::Connector;
use crate::error::{Error, Result};
use crate::output::Output;

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one in a process")]
pub enum Command {
    /// Send a prompt to an agent and stream its turn
    ///
    /// The agent's text goes to stdout, and all else to stderr. Ctrl-C cancels the run; a lost connection does not.
    Run {
        #[command(flatten)]
        turn: Turn,
        /// Print the run's id and return as soon as it is queued
        #[arg(long, short)]
        detach: bool,
        #[command(flatten)]
        detail: Detail,
    },
    /// Stream a run, live or finished
    Watch {
        #[command(flatten)]
        run: Choice,
        /// Skip the events up to this number
        #[arg(long, default_value_t = 0, value_name = "N", value_parser = clap::value_parser!(i64).range(0..))]
        after: i64,
        #[command(flatten)]
        detail: Detail,
    },
    /// Cancel a run, and discard its edits
    Cancel {
        #[command(flatten)]
        run: Choice,
    },
    /// Show a run's prompt, outcome, usage and timing
    Show {
        #[command(flatten)]
        run: Choice,
    },
}

/// What Ctrl-C does: cancel the run, or leave it running and exit.
#[derive(Clone, Copy, PartialEq)]
enum OnInterrupt {
    Cancel,
    Leave,
}

impl Command {
    pub async fn run(self, connector: &Connector, output: Output) -> Result {
        let client = &connector.open().await?;
        match self {
            Self::Run { turn, detach: true, .. } => {
                let request = CreateRunRequest { submission: Some(turn.prepare(client, output).await?) };
                let reply = Retry::briefly().call(async || client.runs().create_run(request.clone()).await).await?;
                print_queued(&required(reply.run)?, output)
            }
            Self::Run { turn, detach: false, detail } => {
                let submission = turn.prepare(client, output).await?;
                let mut screen = Screen::new(output, detail);
                if !submission.output_schema.is_empty() {
                    screen.print_only_the_answer();
                }
                follow_to_end(client, Follower::submitting(client, submission), screen, OnInterrupt::Cancel).await
            }
            Self::Watch { run, after, detail } => {
                let follower = Follower::watching(client, &run.id(client).await?, after);
                follow_to_end(client, follower, Screen::new(output, detail), OnInterrupt::Leave).await
            }
            Self::Cancel { run } => {
                let run = cancel(client, &run.id(client).await?).await?;
                let outcome = match run.state() {
                    RunState::Cancelled => "is cancelled".to_owned(),
                    _ => format!("had already {}", state(run.state())),
                };
                let sentence = format!("run {} {outcome}; {}", text::id(&run.name), show::continuation(&run));
                output.done(&run, sentence)
            }
            Self::Show { run } => {
                let reply = client.runs().get_run(GetRunRequest { name: run.id(client).await? }).await?;
                show::print(&required(reply.into_inner().run)?, output)
            }
        }
    }
}

fn print_queued(run: &Run, output: Output) -> Result {
    if output.json {
        return output.message(run);
    }
    let (id, session) = (text::id(&run.name), text::id(&run.session));
    output.note(format_args!("submitted to session {session}; follow it with `cairn watch {id}`"));
    output.line(id)
}

async fn cancel(client: &Client, run: &str) -> Result<Run> {
    let request = CancelRunRequest { name: run.to_owned() };
    Ok(required(Retry::briefly().call(async || client.runs().cancel_run(request.clone()).await).await?.run)?)
}

/// Shows a run until it ends. Only a completed run is a success.
async fn follow_to_end(client: &Client, follower: Follower, mut screen: Screen, on_interrupt: OnInterrupt) -> Result {
    let id = follower.run_id().to_owned();
    let mut interrupts = signal(SignalKind::interrupt()).map_err(Failure::internal)?;
    let mut items = pin!(follower.into_stream());
    let mut cancellation = pin!(cancel(client, &id));
    // Cancel only once the server has accepted the run. An earlier cancel would find no run, and the run would go on.
    let (mut accepted, mut interrupted, mut cancelled) = (false, false, false);
    loop {
        tokio::select! {
            Some(item) = items.next() => match item.map_err(|error| follow_error(&id, error))? {
                Item::Accepted(run) => {
                    accepted = true;
                    screen.begin(&run);
                }
                Item::Event(event) => match screen.show(&event) {
                    // `cairn run` carries on after stdout is closed, so that its exit code tells how the turn ended.
                    Err(Error::PipeClosed) if on_interrupt == OnInterrupt::Cancel => {}
                    shown => shown?,
                },
                Item::Disconnected => screen.warn("lost the connection; the run goes on, reconnecting"),
                Item::Ended(run) => return screen.end(&run),
            },
            _ = interrupts.recv() => {
                if interrupted || on_interrupt == OnInterrupt::Leave {
                    screen.warn(&format!("the run may still be going; see `cairn watch {id}` and `cairn cancel {id}`"));
                    return Err(Error::Reported);
                }
                interrupted = true;
                screen.warn("cancelling; press Ctrl-C again to stop waiting");
            }
            outcome = &mut cancellation, if accepted && interrupted && !cancelled => {
                cancelled = true;
                if outcome.is_err() {
                    screen.warn(&format!("the run was not cancelled; try `cairn cancel {id}`"));
                }
                outcome?;
            }
        }
    }
}

/// Converts the error that ended the following of a run. If the server stayed unreachable, it may still be working on
/// the run, so the message says that.
fn follow_error(run: &str, error: cairn_client::Error) -> Error {
    if !error.is_transient() {
        return error.into();
    }
    Error::from(error).with_remedy(&format!("the run may still be going, so see `cairn watch {run}`"))
}
