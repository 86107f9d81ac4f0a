//! A run's events, each once and in order, over as many connections as it takes.

use std::time::Duration;

use cairn_shared::Reason;
use cairn_shared::proto::v1::stream_run_response::Item as Streamed;
use cairn_shared::proto::v1::{Event, GetRunRequest, Run, StreamRunRequest, Submission, WatchRunRequest, event};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::time::{Instant, sleep};
use tonic::{Response, Status};

use crate::cli::client::{Client, required};
use crate::cli::error::{Error, Result};

const STEADY: Duration = Duration::from_secs(30);

#[allow(clippy::large_enum_variant, reason = "one is held at a time")]
pub enum Item {
    /// The server has the run. It comes once, first.
    Accepted(Run),
    Event(Event),
    /// Once for each outage.
    Disconnected,
    /// It comes once, last.
    Ended(Run),
}

pub struct Follower {
    client: Client,
    run_id: String,
    /// Until the server accepts it. Sending it after that could start the run again in a session that was removed.
    submission: Option<Submission>,
    accepted: bool,
    cursor: i64,
    ended: Option<Run>,
    stream: Option<BoxStream<'static, Result<Option<Streamed>, Status>>>,
    outage: Option<Retry>,
}

impl Follower {
    pub fn submitting(client: &Client, submission: Submission) -> Self {
        let follower = Self::watching(client, &submission.run_id, 0);
        Self { submission: Some(submission), ..follower }
    }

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
            // A stream that held for a while ended the last outage, even if the turn was quiet all along.
            if self.stream.take().is_some() && attempted.elapsed() > STEADY {
                self.outage = None;
            }
            let is_news = self.accepted && self.outage.is_none();
            let retry = self.outage.get_or_insert_with(if self.accepted { Retry::patiently } else { Retry::briefly });
            if is_news {
                return Ok(Item::Disconnected);
            }
            retry.wait(error).await.map_err(|mut error| {
                if let Error::Failed(failure) = &mut error {
                    failure.message += &format!(". The run may still be going; see `cairn watch {}`", self.run_id);
                }
                error
            })?;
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
                // Something that only a newer client knows.
                Some(None) => {}
                // The cursor was past the last event.
                None => {
                    let run = Some(self.fetch_run().await?).filter(|run| run.end_time.is_some());
                    let early = || Reason::ServerUnreachable.because("the server ended the stream early").into();
                    return run.map(Item::Ended).ok_or_else(early);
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

/// Waits out a server that is restarting, for a bounded time.
pub struct Retry {
    deadline: Instant,
    pause: Duration,
}

impl Retry {
    const FIRST_PAUSE: Duration = Duration::from_millis(100);
    const LONGEST_PAUSE: Duration = Duration::from_secs(2);

    /// For a request whose sender is waiting to hear whether it was taken.
    pub fn briefly() -> Self {
        Self::lasting(Duration::from_secs(5))
    }

    fn patiently() -> Self {
        Self::lasting(Duration::from_secs(600))
    }

    fn lasting(time: Duration) -> Self {
        Self { deadline: Instant::now() + time, pause: Self::FIRST_PAUSE }
    }

    /// Repeats a call that is safe to repeat.
    pub async fn call<T>(mut self, call: impl AsyncFn() -> Result<Response<T>, Status>) -> Result<T> {
        loop {
            match call().await.map_err(Error::from) {
                Err(error) if error.is_transient() => self.wait(error).await?,
                outcome => return outcome.map(Response::into_inner),
            }
        }
    }

    /// Gives the error back once time is up.
    async fn wait(&mut self, error: Error) -> Result {
        if Instant::now() >= self.deadline {
            return Err(error);
        }
        sleep(self.pause).await;
        self.pause = Self::LONGEST_PAUSE.min(self.pause * 2);
        Ok(())
    }
}
