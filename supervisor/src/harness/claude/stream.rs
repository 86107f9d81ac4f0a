//! Turns Claude Code's messages into events.

use std::collections::BTreeSet;

use cairn_shared::Failure;
use serde_json::Value;

use crate::events::Events;
use crate::harness::cli::{flatten, is_transient, list, model_failure, text};

/// The model name on the errors and notices that Claude Code formats as assistant messages.
const SYNTHETIC: &str = "<synthetic>";

/// The state of one turn's stream. Each content block of a model response gets its own message id, because a retry may
/// keep some blocks and discard others.
pub struct Stream<'a> {
    events: &'a Events,
    /// The id of the current or most recent model response.
    response: String,
    /// The indexes of that response's blocks for which text has been reported.
    blocks: BTreeSet<u64>,
    /// The block that is still streaming, if any.
    open_block: Option<u64>,
    pub version: Option<String>,
    pub last_text: String,
    /// The id of the model's last message in the transcript.
    pub last_record: Option<String>,
}

impl<'a> Stream<'a> {
    pub fn new(events: &'a Events) -> Self {
        let (response, last_text) = (String::new(), String::new());
        Self {
            events,
            response,
            blocks: BTreeSet::new(),
            open_block: None,
            version: None,
            last_text,
            last_record: None,
        }
    }

    pub async fn follow(&mut self, message: &Value) -> Result<(), Failure> {
        match text(&message["type"]) {
            "system" => self.system(message).await?,
            "stream_event" => self.partial(message).await,
            "assistant" if message["message"]["model"] != SYNTHETIC => self.assistant(message).await,
            "user" => {
                for block in list(&message["message"]["content"]).iter().filter(|block| block["type"] == "tool_result")
                {
                    let (call, is_error) = (text(&block["tool_use_id"]), block["is_error"] == true);
                    self.events.tool_result(call, &flatten(&block["content"]), is_error).await;
                }
            }
            _ => {}
        }
        Ok(())
    }

    async fn system(&mut self, message: &Value) -> Result<(), Failure> {
        match text(&message["subtype"]) {
            "init" => {
                self.version = message["claude_code_version"].as_str().map(str::to_owned);
                for server in list(&message["mcp_servers"]).iter().filter(|server| server["status"] == "failed") {
                    let name = text(&server["name"]);
                    self.events.status(&format!("the MCP server {name} did not start; check mcp_servers")).await;
                }
            }
            "api_retry" => {
                let status = message["error_status"].as_i64();
                if !is_transient(status) {
                    return Err(model_failure(status, text(&message["error"])));
                }
                self.discard_from(self.open_block).await;
                self.events.status("the model's response broke off; asking again").await;
            }
            "compact_boundary" => self.events.status("the conversation was compacted").await,
            _ => {}
        }
        Ok(())
    }

    async fn partial(&mut self, message: &Value) {
        let event = &message["event"];
        match text(&event["type"]) {
            "message_start" => {
                self.discard_from(self.open_block).await;
                self.blocks.clear();
                text(&event["message"]["id"]).clone_into(&mut self.response);
            }
            "content_block_delta" => {
                let index = event["index"].as_u64().unwrap_or(0);
                if self.emit_text(&format!("{}/{index}", self.response), &event["delta"]).await {
                    self.blocks.insert(index);
                    self.open_block = Some(index);
                }
            }
            "message_stop" => self.discard_from(message["abandoned_blocks"]["from_block_index"].as_u64()).await,
            _ => {}
        }
    }

    /// Handles a completed block. Its text has already been reported from the deltas, unless Claude Code fell back to a
    /// request without streaming.
    async fn assistant(&mut self, message: &Value) {
        let was_streamed = message["message"]["id"] == self.response.as_str();
        if !was_streamed {
            self.discard_from(self.open_block).await;
        }
        self.open_block = None;
        self.last_record = message["uuid"].as_str().map(str::to_owned);
        for block in list(&message["message"]["content"]) {
            if !was_streamed {
                self.emit_text(text(&message["uuid"]), block).await;
            }
            match text(&block["type"]) {
                "text" => text(&block["text"]).clone_into(&mut self.last_text),
                "tool_use" => {
                    self.events.tool_call(text(&block["id"]), text(&block["name"]), &block["input"].to_string()).await;
                }
                _ => {}
            }
        }
    }

    /// Reports the text and reasoning in a block or a delta, and returns whether there was any.
    async fn emit_text(&self, id: &str, block: &Value) -> bool {
        let (words, thoughts) = (text(&block["text"]), text(&block["thinking"]));
        self.events.reasoning(id, thoughts).await;
        self.events.text(id, words).await;
        !(words.is_empty() && thoughts.is_empty())
    }

    /// Withdraws the text of the current response's blocks, from index `first` onward.
    async fn discard_from(&mut self, first: Option<u64>) {
        let Some(first) = first else { return };
        self.open_block = None;
        for index in self.blocks.split_off(&first) {
            self.events.discarded(&format!("{}/{index}", self.response)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use cairn_shared::proto::v1::event::Kind;
    use serde_json::json;

    use super::*;

    /// Streams a whole first block and half of a second, then `rest`. Returns the text and discard events that follow.
    async fn after_a_cut(rest: &[Value]) -> Vec<String> {
        let partial = |event: Value| json!({ "type": "stream_event", "event": event });
        let delta =
            |index: u64| partial(json!({ "type": "content_block_delta", "index": index, "delta": { "text": "a" } }));
        let start = partial(json!({ "type": "message_start", "message": { "id": "cut" } }));
        let events = Events::new();
        let mut stream = Stream::new(&events);
        for message in [start, delta(0), whole("cut", "a"), delta(1)].iter().chain(rest) {
            stream.follow(message).await.unwrap();
        }
        events.finish(&[], Default::default());
        let describe = |kind| match kind {
            Kind::Text(text) => Some(text.delta),
            Kind::Discarded(discarded) => Some(format!("discard {}", discarded.message_id)),
            _ => None,
        };
        events.read(2).await.unwrap().events.into_iter().filter_map(|event| describe(event.kind?)).collect()
    }

    fn whole(response: &str, text: &str) -> Value {
        json!({ "type": "assistant", "message": { "id": response, "content": [{ "type": "text", "text": text }] } })
    }

    #[tokio::test]
    async fn exactly_the_abandoned_blocks_are_discarded() {
        let abandon = |first: u64| {
            let blocks = json!({ "from_block_index": first });
            json!({ "type": "stream_event", "event": { "type": "message_stop" }, "abandoned_blocks": blocks })
        };
        let retry = json!({ "type": "system", "subtype": "api_retry" });
        assert_eq!(after_a_cut(&[abandon(0), retry.clone()]).await, ["discard cut/0", "discard cut/1"]);
        assert_eq!(after_a_cut(&[abandon(1)]).await, ["discard cut/1"]);
        assert_eq!(after_a_cut(&[retry]).await, ["discard cut/1"]);
        assert_eq!(after_a_cut(&[whole("cut", "a")]).await, [""; 0]);
        assert_eq!(after_a_cut(&[whole("not streamed", "again")]).await, ["discard cut/1", "again"]);
    }
}
