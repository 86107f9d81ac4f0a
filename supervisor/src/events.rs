//! A turn's journal: the typed events that every harness gives, kept within their size limits.

use std::sync::OnceLock;

use cairn_shared::Failure;
use cairn_shared::limits::{EVENT_TEXT_BYTES, KIB};
use cairn_shared::proto::supervisor::v1::{Outcome, ReadEventsResponse};
use cairn_shared::proto::v1::event::Kind;
use cairn_shared::proto::v1::{Discarded, Event, Phase, Status, Text, ToolCall, ToolResult, Usage};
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

    /// Says what the whole turn used, whether or not it completes.
    pub fn usage(&self, usage: Usage) {
        if self.usage.set(usage).is_ok() {
            self.push_now(Kind::Usage(usage));
        }
    }

    /// Ends the journal. It never waits, so a turn can end while no coordinator is reading.
    pub fn finish(&self, warnings: &[String], outcome: Outcome) {
        warnings.iter().for_each(|warning| self.push_now(status(warning)));
        self.outbox.finish(Outcome { usage: self.usage.get().copied(), ..outcome });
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
        let (event, bytes) = weighed(kind);
        self.outbox.push(event, bytes).await.ok();
    }

    fn push_now(&self, kind: Kind) {
        let (event, bytes) = weighed(kind);
        self.outbox.push_now(event, bytes).ok();
    }
}

/// An event and the memory that it takes.
fn weighed(kind: Kind) -> (Event, usize) {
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

/// The start of `text`, and whether there was more.
pub fn cut(text: &str, limit: usize) -> (String, bool) {
    (text[..text.floor_char_boundary(limit)].to_owned(), text.len() > limit)
}
