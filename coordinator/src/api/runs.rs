//! `RunService`. A turn starts here, and `engine/mod.rs` says where it goes next.

use cairn_shared::proto::v1::run_service_server::RunService;
use cairn_shared::proto::v1::stream_run_response::Item;
use cairn_shared::proto::v1::*;
use cairn_shared::{Failure, Reason};
use prost::Message;
use tonic::Request;

use super::paging::{PAGE_BYTES, Page};
use super::{Api, Reply, ReplyStream, author, open, reply};
use crate::db::{Database, EVENTS_PER_READ, Signal, retry_while_down};
use crate::engine::{input, submission};
use crate::model::{CheckpointRef, EventNumber, Excerpt, Name, Run, RunStatus, Work};
use crate::storage::require_room;
use crate::support::reply::{ReplySender, SMALL_MESSAGE_BYTES};

#[tonic::async_trait]
impl RunService for Api {
    type StreamRunStream = ReplyStream<StreamRunResponse>;
    type WatchRunStream = ReplyStream<WatchRunResponse>;

    async fn stream_run(&self, request: Request<StreamRunRequest>) -> Reply<Self::StreamRunStream> {
        let (owner, request) = open(request)?;
        let after = cursor(request.after_sequence)?;
        let run =
            submission::submit(&self.coordinator, &owner, request.submission.unwrap_or_default().try_into()?).await?;
        let db = self.coordinator.db.clone();
        self.stream(owner, |replies| async move {
            replies.send(StreamRunResponse { item: Some(Item::Run((&run).into())) }).await?;
            stream_events(&db, &run, after, replies, |event| StreamRunResponse { item: Some(Item::Event(event)) }).await
        })
    }

    async fn create_run(&self, request: Request<CreateRunRequest>) -> Reply<CreateRunResponse> {
        let (owner, request) = open(request)?;
        let run =
            submission::submit(&self.coordinator, &owner, request.submission.unwrap_or_default().try_into()?).await?;
        reply(CreateRunResponse { run: Some((&run).into()) })
    }

    async fn watch_run(&self, request: Request<WatchRunRequest>) -> Reply<Self::WatchRunStream> {
        let (owner, request) = open(request)?;
        let (after, db) = (cursor(request.after_sequence)?, self.coordinator.db.clone());
        let run = db.run(&owner, &Name::parse("runs", &request.name)?).await?;
        self.stream(owner, |replies| async move {
            stream_events(&db, &run, after, replies, |event| WatchRunResponse { event: Some(event) }).await
        })
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<GetRunResponse> {
        let (owner, request) = open(request)?;
        let mut run = self.coordinator.db.run(&owner, &Name::parse("runs", &request.name)?).await?;
        if run.prompt.is_truncated {
            run.prompt = Excerpt { text: self.coordinator.db.prompt(&run).await?, is_truncated: false };
        }
        self.coordinator.db.mark_expired(std::slice::from_mut(&mut run)).await?;
        self.coordinator.db.mark_waiting(std::slice::from_mut(&mut run)).await?;
        reply(GetRunResponse { run: Some((&run).into()) })
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        let (owner, request) = open(request)?;
        let (db, page) = (&self.coordinator.db, Page::new(request.page_size, &request.page_token)?);
        let session = db.session(&owner, &Name::parse("sessions", &request.parent)?).await?;
        let mut runs = db.runs(session.id, page.before_number()?, page.limit(), PAGE_BYTES).await?;
        db.mark_expired(&mut runs).await?;
        db.mark_waiting(&mut runs).await?;
        let (runs, next_page_token) = page.fill(runs.iter().map(|run| (run.position.to_string(), run.into())));
        reply(ListRunsResponse { runs, next_page_token })
    }

    async fn cancel_run(&self, request: Request<CancelRunRequest>) -> Reply<CancelRunResponse> {
        let (owner, request) = open(request)?;
        let db = &self.coordinator.db;
        let (run, was_cancelled_now) = db.cancel(&db.run(&owner, &Name::parse("runs", &request.name)?).await?).await?;
        if was_cancelled_now {
            self.count_cancel(&run);
        }
        reply(CancelRunResponse { run: Some((&run).into()) })
    }

    async fn steer_run(&self, request: Request<SteerRunRequest>) -> Reply<SteerRunResponse> {
        let (author, (owner, request)) = (author(&request)?, open(request)?);
        let run = self.coordinator.db.run(&owner, &Name::parse("runs", &request.name)?).await?;
        let id = Name::parse_optional("steers", &request.steer_id)?.unwrap_or_else(Name::random);
        reply(SteerRunResponse { delivered: input::steer(&self.coordinator, &run, &id, author, request.text).await? })
    }

    async fn interrupt_run(&self, request: Request<InterruptRunRequest>) -> Reply<InterruptRunResponse> {
        let (author, (owner, request)) = (author(&request)?, open(request)?);
        let run = self.coordinator.db.run(&owner, &Name::parse("runs", &request.name)?).await?;
        let (run, was_cancelled_now) = input::interrupt(&self.coordinator, &run, author).await?;
        if was_cancelled_now {
            self.count_cancel(&run);
        }
        reply(InterruptRunResponse { run: Some((&run).into()) })
    }

    async fn recover_run(&self, request: Request<RecoverRunRequest>) -> Reply<RecoverRunResponse> {
        let (owner, request) = open(request)?;
        let run = self.coordinator.db.run(&owner, &Name::parse("runs", &request.name)?).await?;
        let agent = self.coordinator.config.agent(&run.agent).ok();
        let salvage = CheckpointRef::Salvage(run.name.clone());
        // A turn on a layer can outgrow its sizes. If the salvage cannot be opened, recovering it says why.
        if let Ok((salvage, reader)) = self.coordinator.storage.open_checkpoint(&owner, &salvage).await {
            require_room(&reader, &salvage.manifest, None, agent.and_then(|agent| agent.provider.capacity())).await?;
        }
        // If the agent has left the configuration, nothing says how many checkpoints to keep, so all are.
        let keep_checkpoints = agent.map_or(u32::MAX, |agent| agent.keep_checkpoints);
        let recovered = self.coordinator.db.recover(&run, keep_checkpoints).await?;
        reply(RecoverRunResponse { checkpoint: Some((&recovered).into()) })
    }
}

impl Api {
    fn count_cancel(&self, run: &Run) {
        tracing::info!(run = %run.name, "cancelled");
        let phases = run.state.work().into_iter().flat_map(Work::phase_times);
        self.coordinator.metrics.count_run(RunStatus::Cancelled.name(), phases);
    }
}

fn cursor(after_sequence: i64) -> Result<EventNumber, Failure> {
    let negative = || Reason::InvalidArgument.because("after_sequence cannot be negative; 0 streams every event");
    Some(after_sequence).filter(|after| *after >= 0).map(EventNumber).ok_or_else(negative)
}

/// Streams a run's events, from the cursor `after` to the run's end. They are read from the database, so any replica
/// can serve the stream, and a slow client never holds up the turn.
async fn stream_events<T>(
    db: &Database,
    run: &Run,
    mut after: EventNumber,
    mut replies: ReplySender<T>,
    wrap: fn(Event) -> T,
) -> Result<(), Failure> {
    let mut appended = db.subscribe(Signal::Run(run.id));
    loop {
        let events = retry_while_down(|| db.events(run.id, after)).await?;
        // Holding a large batch needs a download slot. If none is free, drop the batch, wait for one and read again.
        let is_large = events.iter().map(Message::encoded_len).sum::<usize>() > SMALL_MESSAGE_BYTES;
        if is_large && !replies.try_take_slot() {
            drop(events);
            replies.take_slot().await?;
            continue;
        }
        if events.is_empty() {
            replies.slot = None;
            let current = retry_while_down(|| db.refresh(run)).await?;
            if current.last_event <= after {
                if current.state.is_finished() {
                    return Ok(());
                }
                appended.wait_for_events(after).await;
            }
        }
        let has_caught_up = !is_large && (1..EVENTS_PER_READ).contains(&events.len());
        for event in events {
            let is_last = matches!(event.kind, Some(event::Kind::End(_)));
            after = EventNumber(event.sequence);
            replies.send(wrap(event)).await?;
            if is_last {
                return Ok(());
            }
        }
        replies.slot = None;
        if has_caught_up {
            appended.wait_for_events(after).await;
        }
    }
}
