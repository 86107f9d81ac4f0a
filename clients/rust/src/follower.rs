//! Streams a run's events, each once and in order. After a lost connection it resumes from the last event it saw.

use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::time::Instant;
use tonic::Status;

use crate::v1::stream_run_response::Item as Streamed;
use crate::v1::{Event, GetRunRequest, Run, StreamRunRequest, Submission, WatchRunRequest, event};
use crate::{Client, Error, Result, Retry, required};

/// A stream that stays open this long shows that the last outage is over, even if it brought no event.
const STABLE_AFTER: Duration = Duration::from_secs(30);

#[allow(clippy::large_enum_variant, reason = "one is held at a time")]
pub enum Item {
    /// The server has the run. It comes once, first.
    Accepted(Run),
    Event(Event),
    /// The connection is lost, and the follower is reconnecting. It comes once for each outage.
    Disconnected,
    /// The finished run. It comes once, last.
    Ended(Run),
}

pub struct Follower {
    client: Client,
    run_id: String,
    /// Sent again on each attempt until the server accepts it, and then dropped. If the session were removed after
    /// that, sending it again would start a second run.
    submission: Option<Submission>,
    accepted: bool,
    /// The sequence number of the last event that was received.
    cursor: i64,
    /// The run from the `end` event, held back until that event has been returned.
    ended: Option<Run>,
    stream: Option<BoxStream<'static, Result<Option<Streamed>, Status>>>,
    /// The retry state of the current outage. `None` while the connection works.
    outage: Option<Retry>,
}

impl Follower {
    /// Submits a prompt and follows its run. A submission without a run id is given one, so that it can be sent again.
    pub fn submitting(client: &Client, mut submission: Submission) -> Self {
        if submission.run_id.is_empty() {
            submission.run_id = new_id();
        }
        let follower = Self::watching(client, &submission.run_id, 0);
        Self { submission: Some(submission), ..follower }
    }

    /// Follows an existing run, from the event after number `cursor`.
    pub fn watching(client: &Client, run_id: &str, cursor: i64) -> Self {
        let (client, run_id) = (client.clone(), run_id.to_owned());
        Self { client, run_id, submission: None, accepted: false, cursor, ended: None, stream: None, outage: None }
    }

    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Item>> {
        stream::unfold(self, async |mut follower| Some((follower.next().await, follower)))
    }

    async fn next(&mut self) -> Result<Item> {
        loop {
            let attempted = Instant::now();
            let error = match self.receive().await {
                Err(error) if error.is_transient() => error,
                outcome => return outcome,
            };

            if self.stream.take().is_some() && attempted.elapsed() > STABLE_AFTER {
                self.outage = None;
            }
            let is_new_outage = self.accepted && self.outage.is_none();
            let retry = self.outage.get_or_insert_with(if self.accepted { Retry::patiently } else { Retry::briefly });
            if is_new_outage {
                return Ok(Item::Disconnected);
            }
            retry.wait(error).await?;
        }
    }

    async fn receive(&mut self) -> Result<Item> {
        if let Some(run) = self.ended.take() {
            return Ok(Item::Ended(run));
        }
        if !self.accepted && self.submission.is_none() {
            let run = self.fetch_run().await?;
            return Ok(self.accept(run));
        }
        loop {
            let stream = match &mut self.stream {
                Some(stream) => stream,
                None => {
                    let opened = self.open().await?;
                    self.stream.insert(opened)
                }
            };
            match stream.try_next().await? {
                Some(Some(Streamed::Run(run))) => return Ok(self.accept(run)),
                Some(Some(Streamed::Event(event))) => {
                    (self.cursor, self.outage) = (event.sequence, None);
                    if let Some(event::Kind::End(run)) = &event.kind {
                        self.ended = Some(run.clone());
                    }
                    return Ok(Item::Event(event));
                }
                // A newer server sent a kind of item that this client does not know.
                Some(None) => {}
                // The stream closed with no `end` event. That is expected if the cursor was already past it.
                None => {
                    let run = Some(self.fetch_run().await?).filter(|run| run.end_time.is_some());
                    return run.map(Item::Ended).ok_or(Error::EndedEarly);
                }
            }
        }
    }

    fn accept(&mut self, run: Run) -> Item {
        (self.accepted, self.submission, self.outage) = (true, None, None);
        Item::Accepted(run)
    }

    async fn open(&mut self) -> Result<BoxStream<'static, Result<Option<Streamed>, Status>>> {
        let (mut runs, after_sequence) = (self.client.runs(), self.cursor);
        if let Some(submission) = self.submission.clone() {
            let stream = runs.stream_run(StreamRunRequest { submission: Some(submission), after_sequence }).await?;
            return Ok(stream.into_inner().map_ok(|reply| reply.item).boxed());
        }
        let stream = runs.watch_run(WatchRunRequest { name: self.run_id.clone(), after_sequence }).await?;
        Ok(stream.into_inner().map_ok(|reply| reply.event.map(Streamed::Event)).boxed())
    }

    async fn fetch_run(&mut self) -> Result<Run> {
        required(self.client.runs().get_run(GetRunRequest { name: self.run_id.clone() }).await?.into_inner().run)
    }
}

/// A random id for a run, a steer or an answer. A call that is sent twice with the same id takes effect once.
pub fn new_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}
