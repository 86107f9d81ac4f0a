//! The turn that a chat is following, and what the person sends to it.

use std::collections::VecDeque;
use std::pin::Pin;
use std::time::Duration;

use cairn_client::v1::{Request, Run, SteerRunRequest};
use cairn_client::{Client, Follower, Item, Retry, new_id};
use cairn_shared::Reason;
use futures::future::{LocalBoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use futures::{Stream, StreamExt};

use super::pane::Pane;
use crate::error::{Error, Result};
use crate::output::Output;
use crate::requests::{self, OpenRequests};
use crate::run::{Printer, Screen, control, follow_error};

/// How often a steer is repeated while its run is queued or being taken over.
const STEER_INTERVAL: Duration = Duration::from_millis(500);

pub struct Turn {
    client: Client,
    pub id: String,
    items: Pin<Box<dyn Stream<Item = cairn_client::Result<Item>>>>,
    screen: Screen,
    pane: Pane,
    open: OpenRequests,
    /// Set once the server has the run. Nothing is sent to it before that.
    pub run: Option<Run>,
    /// What is still to be sent as steers, in order. The first is in `steering`.
    steers: VecDeque<String>,
    steering: Option<LocalBoxFuture<'static, Result>>,
    /// Whether a steer was refused. Those after it wait with it for the next turn, so that they stay in order.
    is_past_steering: bool,
    /// Each call in progress gives back the request that it answers, if it is an answer.
    calls: FuturesUnordered<LocalBoxFuture<'static, (Option<Request>, Result)>>,
    pub is_stopping: bool,
}

impl Turn {
    pub fn new(client: &Client, follower: Follower, mut screen: Screen, mut pane: Pane) -> Self {
        screen.answers_in_place = true;
        pane.activity(Some("sending"));
        Self {
            client: client.clone(),
            id: follower.run_id().to_owned(),
            items: Box::pin(follower.into_stream()),
            screen,
            pane,
            open: OpenRequests::default(),
            run: None,
            steers: VecDeque::new(),
            steering: None,
            is_past_steering: false,
            calls: FuturesUnordered::new(),
            is_stopping: false,
        }
    }

    /// Takes a line as the answer to the request that it was typed for, or else as a steer.
    pub fn take(&mut self, line: String) {
        let Some(name) = self.pane.typed_for() else { return self.steers.push_back(line) };
        let Some(request) = self.open.first().filter(|request| request.name == name).cloned() else {
            return self.screen.warn("that request ended while you were typing, so your answer was not sent");
        };
        let Some(answer) = requests::read_answer(&request, &line) else { return };
        self.open.remove(&name);
        self.pane.ask(self.open.first());
        self.call(Some(request), async move |client, _| {
            requests::send(client, &name, answer, Retry::patiently()).await.map(drop)
        });
    }

    pub fn interrupt(&mut self) {
        self.stop("stopping");
        self.call(None, async |client, run| control::interrupt(client, run, Retry::patiently()).await.map(drop));
    }

    pub fn cancel(&mut self) {
        self.stop("cancelling");
        self.call(None, async |client, run| control::cancel(client, run, Retry::patiently()).await.map(drop));
    }

    fn stop(&mut self, activity: &str) {
        self.is_stopping = true;
        self.pane.ask(None);
        self.pane.activity(Some(activity));
    }

    fn call(&mut self, request: Option<Request>, call: impl AsyncFnOnce(&Client, &str) -> Result + 'static) {
        let (client, run) = (self.client.clone(), self.id.clone());
        self.calls.push(Box::pin(async move { (request, call(&client, &run).await) }));
    }

    /// Waits for one thing to happen, and shows it. Returns whether the turn is over. It is safe to drop.
    pub async fn advance(&mut self, output: Output) -> Result<bool> {
        let has_ended = self.run.as_ref().is_some_and(|run| run.end_time.is_some());
        let can_steer = self.run.is_some() && !has_ended && !self.is_past_steering && !self.is_stopping;
        if let (Some(text), None, true) = (self.steers.front(), &self.steering, can_steer) {
            let request = SteerRunRequest { name: self.id.clone(), text: text.clone(), steer_id: new_id() };
            self.steering = Some(Box::pin(steer(self.client.clone(), request)));
        }
        tokio::select! {
            Some(item) = self.items.next(), if !has_ended => self.show(item.map_err(|error| follow_error(&self.id, error))?)?,
            Some(outcome) = OptionFuture::from(self.steering.as_mut()) => {
                (self.steering, self.is_past_steering) = (None, outcome.is_err());
                match outcome {
                    Ok(()) => drop(self.steers.pop_front()),
                    Err(_) if has_ended => {}
                    Err(_) => self.screen.warn("the agent cannot take that now, so it will be the next prompt"),
                }
            }
            Some((request, outcome)) = self.calls.next(), if self.run.is_some() && !has_ended => {
                if let Err(Error::Failed(error)) = outcome {
                    match request {
                        Some(_) if error.reason == Reason::RequestResolved.name() => {}
                        Some(request) => self.open.put_back(request),
                        None => self.is_stopping = false,
                    }
                    self.pane.ask(self.open.first().filter(|_| !self.is_stopping));
                    self.pane.note(&output.describe_error(&error));
                }
            }
            else => return Ok(true),
        }
        Ok(false)
    }

    fn show(&mut self, item: Item) -> Result {
        match item {
            Item::Accepted(run) => {
                crate::recent::remember(&run.session);
                self.screen.begin(&run);
                self.run = Some(Run { end_time: None, ..run });
            }
            Item::Event(event) => {
                self.screen.show(&event)?;
                if self.open.follow(&event) && !self.is_stopping {
                    self.pane.ask(self.open.first());
                }
            }
            Item::Disconnected => self.pane.activity(Some("reconnecting")),
            Item::Ended(run) => {
                // How it ended is on the screen, and the chat goes on either way.
                let _ = self.screen.end(&run);
                (self.run, self.open) = (Some(run), OpenRequests::default());
            }
        }
        Ok(())
    }

    /// Clears the turn from the pane. Returns what the person typed and the agent never got.
    pub fn finish(mut self) -> Vec<String> {
        self.pane.ask(None);
        self.pane.activity(None);
        self.steers.into()
    }
}

/// Ends once the harness has the steer, or never will.
async fn steer(client: Client, request: SteerRunRequest) -> Result {
    while !control::steer(&client, &request, Retry::patiently()).await?.delivered {
        tokio::time::sleep(STEER_INTERVAL).await;
    }
    Ok(())
}
