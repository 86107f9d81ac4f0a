//! Shows a run until it ends, and on a terminal lets a person answer its requests and stop it.

use std::pin::pin;

use cairn_client::v1::Run;
use cairn_client::{Client, Follower, Item, Retry};
use cairn_shared::{Failure, Reason};
use console::{Style, Term};
use futures::StreamExt;
use futures::future::OptionFuture;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::control;
use super::keyboard::Keyboard;
use super::screen::Screen;
use super::tools::paint;
use crate::error::{Error, Result};
use crate::recent;
use crate::requests::{self, OpenRequests, describe};

/// How the person who runs the command stands to the run.
pub enum Role {
    /// Ctrl-C leaves the run going.
    Watcher,
    /// Ctrl-C cancels the run.
    Script,
    /// They answer its requests, and Ctrl-C asks whether to keep the work.
    Person(Keyboard),
}

#[derive(Clone, Copy)]
enum Stop {
    Interrupt,
    Cancel,
}

/// Only a completed run is a success.
pub async fn to_end(client: &Client, follower: Follower, mut screen: Screen, role: Role) -> Result {
    let id = follower.run_id().to_owned();
    let keyboard = if let Role::Person(keyboard) = &role { Some(keyboard) } else { None };
    screen.answers_in_place = keyboard.is_some();
    let mut ctrl_c = signal(SignalKind::interrupt()).map_err(Failure::internal)?;
    let (mut items, mut open) = (pin!(follower.into_stream()), OpenRequests::default());
    // The call waits until the server has accepted the run. An earlier one would find no run, and the run would go on.
    let (mut accepted, mut is_stopping, mut stop_call) = (false, false, None);
    loop {
        let asking = keyboard.zip(open.first().filter(|_| !is_stopping).cloned());
        if let Some((keyboard, request)) = &asking {
            keyboard.prompt(&describe::prompt(request));
        }
        tokio::select! {
            Some(item) = items.next() => {
                if asking.is_some() {
                    let _ = Term::stderr().clear_line();
                }
                match item.map_err(|error| follow_error(&id, error))? {
                    Item::Accepted(run) => {
                        accepted = true;
                        if !matches!(role, Role::Watcher) {
                            recent::remember(&run.session);
                        }
                        screen.introduce(&run);
                        screen.begin(&run);
                    }
                    Item::Event(event) => {
                        if let (true, Some(keyboard)) = (open.follow(&event), keyboard) {
                            keyboard.forget_typing();
                        }
                        match screen.show(&event) {
                            // `cairn run` carries on after stdout is closed, so that its exit code tells how the turn ended.
                            Err(Error::PipeClosed) if !matches!(role, Role::Watcher) => {}
                            shown => shown?,
                        }
                    }
                    Item::Disconnected => screen.warn("lost the connection; the run goes on, reconnecting"),
                    Item::Ended(run) => return screen.end(&run),
                }
            }
            Some(line) = OptionFuture::from(asking.as_ref().map(|(keyboard, _)| keyboard.line())) => {
                let Some((_, request)) = &asking else { continue };
                let Some(line) = line else {
                    open.remove(&request.name);
                    screen.warn(&format!("\nleft open; {}", describe::command(request)));
                    continue;
                };
                let Some(answer) = requests::read_answer(request, &line) else { continue };
                tokio::select! {
                    sent = requests::send(client, &request.name, answer, Retry::patiently()) => match sent {
                        Err(error) if !error.is(Reason::RequestResolved) => return Err(error),
                        _ => open.remove(&request.name),
                    },
                    _ = ctrl_c.recv() => return leave(&mut screen, &id),
                }
            }
            _ = ctrl_c.recv() => {
                let stop = match &role {
                    Role::Person(keyboard) if !is_stopping => offer_to_keep(keyboard, &mut screen, &mut ctrl_c).await,
                    Role::Script if !is_stopping => Some(Stop::Cancel),
                    _ => return leave(&mut screen, &id),
                };
                let Some(stop) = stop else { continue };
                let doing = if let Stop::Cancel = stop { "cancelling" } else { "stopping" };
                screen.warn(&format!("{doing}; press Ctrl-C again to stop waiting"));
                (is_stopping, stop_call) = (true, Some(Box::pin(stop.send(client, &id))));
            }
            Some(outcome) = OptionFuture::from(stop_call.as_mut()), if accepted => {
                stop_call = None;
                outcome.inspect_err(|_| screen.warn(&format!("the run was not stopped; try `cairn cancel {id}`")))?;
            }
        }
    }
}

impl Stop {
    async fn send(self, client: &Client, run: &str) -> Result<Run> {
        match self {
            Self::Interrupt => control::interrupt(client, run, Retry::briefly()).await,
            Self::Cancel => control::cancel(client, run, Retry::briefly()).await,
        }
    }
}

/// A second Ctrl-C keeps the work, so that only a deliberate choice discards it.
async fn offer_to_keep(keyboard: &Keyboard, screen: &mut Screen, ctrl_c: &mut Signal) -> Option<Stop> {
    screen.warn("");
    loop {
        keyboard.prompt(&paint(Style::new().bold(), "Stop and [K]eep the work so far, [d]iscard it, or [c]ontinue?"));
        let line = tokio::select! {
            line = keyboard.line() => line,
            _ = ctrl_c.recv() => None,
        };
        match line.as_deref().map(str::to_lowercase).as_deref() {
            None => screen.warn(""),
            Some("" | "k" | "keep" | "y" | "yes") => {}
            Some("d" | "discard") => return Some(Stop::Cancel),
            Some("c" | "continue") => return None,
            Some(_) => continue,
        }
        return Some(Stop::Interrupt);
    }
}

fn leave(screen: &mut Screen, run: &str) -> Result {
    screen.warn(&format!("the run may still be going; see `cairn watch {run}` and `cairn cancel {run}`"));
    Err(Error::Reported)
}

/// Converts the error that ended the following of a run. If the server stayed unreachable, it may still be working on
/// the run, so the message says that.
pub fn follow_error(run: &str, error: cairn_client::Error) -> Error {
    if !error.is_transient() {
        return error.into();
    }
    Error::from(error).with_remedy(&format!("the run may still be going, so see `cairn watch {run}`"))
}
