//! A turn's journal: the events that its harness reports, followed by the turn's outcome.
//!
//! Harness adapters write to the journal, and the coordinator reads it by cursor. [`Outbox`] explains why that survives
//! a lost connection or a takeover. Events are built here as the public API's messages, because the coordinator passes
//! them on to clients. Long text is split into several events, and other fields are truncated, to keep each event
//! within its size limit. Events that come after the outcome are dropped.

use std::sync::OnceLock;

use cairn_shared::Failure;
use cairn_shared::limits::{EVENT_TEXT_BYTES, KIB};
use cairn_shared::proto::supervisor::v1::{Outcome, ReadEventsResponse};
use cairn_shared::proto::v1::event::Kind;
use cairn_shared::proto::v1::{Discarded, Event, Phase, Status, Text, ToolCall, ToolResult};
use cairn_shared::turn::Usage;
use prost::Message;

use crate::outbox::Outbox;

const NAME_BYTES: usize = 256;
const STATUS_BYTES: usize = 128 * KIB;

pub struct Events {
    outbox: Outbox<Event, Outcome>,
    usage: OnceLock<Usage>,
}

impl Events {
    pub fn new() -> Self {
        Self { outbox: Outbox::eager(), usage: OnceLock::new() }
    }

    pub async fn text(&self, message_id: &str, text: &str) {
        self.split(Kind::Text, message_id, text).await;
    }

    pub async fn reasoning(&self, message_id: &str, text: &str) {
        self.split(Kind::Reasoning, message_id, text).await;
    }

    /// Withdraws the text already reported for a message, because the model's response was abandoned.
    pub async fn discarded(&self, message_id: &str) {
        self.push(Kind::Discarded(Discarded { message_id: name(message_id) })).await;
    }

    pub async fn tool_call(&self, call_id: &str, tool: &str, input: &str) {
        let (input, truncated) = cut(input, EVENT_TEXT_BYTES);
        self.push(Kind::ToolCall(ToolCall { call_id: name(call_id), tool: name(tool), input, truncated })).await;
    }

    pub async fn tool_result(&self, call_id: &str, output: &str, is_error: bool) {
        let (output, truncated) = cut(output, EVENT_TEXT_BYTES);
        self.push(Kind::ToolResult(ToolResult { call_id: name(call_id), output, is_error, truncated })).await;
    }

    pub async fn status(&self, message: &str) {
        self.push(status(message)).await;
    }

    /// Records the tokens that the whole turn used, even if it goes on to fail. Only the first call counts.
    pub fn usage(&self, usage: Usage) {
        if self.usage.set(usage).is_ok() {
            self.push_now(Kind::Usage(usage.into()));
        }
    }

    /// Ends the journal with `warnings` and the outcome. It does not wait for room in the outbox, so a turn can end
    /// while no coordinator is reading.
    pub fn finish(&self, warnings: &[String], outcome: Outcome) {
        warnings.iter().for_each(|warning| self.push_now(status(warning)));
        self.outbox.finish(Outcome { usage: self.usage.get().copied().map(Into::into), ..outcome });
    }

    pub fn is_finished(&self) -> bool {
        self.outbox.end().is_some()
    }

    pub async fn read(&self, after: u64) -> Result<ReadEventsResponse, Failure> {
        let (events, outcome) = self.outbox.read(after).await?;
        Ok(ReadEventsResponse { events, outcome })
    }

    async fn split(&self, kind: fn(Text) -> Kind, message_id: &str, mut text: &str) {
        while !text.is_empty() {
            let (delta, rest) = text.split_at(text.floor_char_boundary(EVENT_TEXT_BYTES));
            self.push(kind(Text { message_id: name(message_id), delta: delta.to_owned() })).await;
            text = rest;
        }
    }

    async fn push(&self, kind: Kind) {
        let (event, bytes) = with_size(kind);
        self.outbox.push(event, bytes).await.ok();
    }

    fn push_now(&self, kind: Kind) {
        let (event, bytes) = with_size(kind);
        self.outbox.push_now(event, bytes).ok();
    }
}

/// Builds an event, and estimates the memory that it takes in the outbox.
fn with_size(kind: Kind) -> (Event, usize) {
    let event = Event { kind: Some(kind), ..Event::default() };
    let bytes = event.encoded_len() + size_of::<Event>();
    (event, bytes)
}

fn status(message: &str) -> Kind {
    Kind::Status(Status { phase: Phase::Executing.into(), message: cut(message, STATUS_BYTES).0 })
}

fn name(name: &str) -> String {
    cut(name, NAME_BYTES).0
}

/// Returns at most the first `limit` bytes of `text`, and whether anything was cut off.
pub fn cut(text: &str, limit: usize) -> (String, bool) {
    (text[..text.floor_char_boundary(limit)].to_owned(), text.len() > limit)
}
