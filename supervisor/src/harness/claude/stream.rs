//! Turns Claude Code's messages into events.

use std::collections::{BTreeSet, HashMap};

use cairn_shared::Failure;
use cairn_shared::limits::ANSWER_BYTES;
use serde_json::Value;

use super::permission::patch_of;
use crate::events::Events;
use crate::harness::REPLY_CUT;
use crate::harness::cli::{flatten, is_transient, list, model_failure, text};

/// The model name on the errors and notices that Claude Code formats as assistant messages.
const SYNTHETIC: &str = "<synthetic>";
const BROKE_OFF: &str = "the model's response broke off; asking again";

/// The state of one turn's stream. Each content block of a model response gets its own message id, because a retry may
/// keep some blocks and discard others.
pub struct Stream {
    events: Events,
    /// The id of the current or most recent model response.
    response: String,
    /// Whether that response has begun, and has not said why it ended.
    is_streaming: bool,
    /// The indexes of that response's blocks for which text has been reported.
    blocks: BTreeSet<u64>,
    /// The block that is still streaming, if any.
    open_block: Option<u64>,
    /// The events of each running sub-agent, by Claude Code's id for it.
    sub_agents: HashMap<String, Events>,
    /// Which sub-agent made each call that may start another.
    callers: HashMap<String, Events>,
    last_text: String,
    /// Whether `last_text` is from the current response.
    response_has_text: bool,
    /// The earlier parts of a reply that was cut at its limit on length, and then continued.
    cut_text: String,
    pub version: Option<String>,
    /// The id of the main agent's last message in the transcript, or of the last compaction.
    pub last_record: Option<String>,
}

impl Stream {
    pub fn new(events: Events) -> Self {
        Self {
            events,
            response: String::new(),
            is_streaming: false,
            blocks: BTreeSet::new(),
            open_block: None,
            sub_agents: HashMap::new(),
            callers: HashMap::new(),
            last_text: String::new(),
            response_has_text: false,
            cut_text: String::new(),
            version: None,
            last_record: None,
        }
    }

    /// The turn's whole answer. `final_text` is what its result gives, which is only the last part of a continued reply.
    pub fn answer(&self, final_text: Option<&str>) -> String {
        format!("{}{}", self.cut_text, final_text.unwrap_or(&self.last_text))
    }

    /// Empty if no sub-agent has this id.
    pub fn sub_agent_name(&self, id: &str) -> String {
        self.sub_agents.get(id).map(|events| events.sub_agent_name().to_owned()).unwrap_or_default()
    }

    pub async fn follow(&mut self, message: &Value) -> Result<(), Failure> {
        if !message["parent_tool_use_id"].is_null() {
            self.nested(message).await;
            return Ok(());
        }
        match text(&message["type"]) {
            "system" => self.system(message).await?,
            "stream_event" => self.partial(message).await,
            "assistant" if message["message"]["model"] != SYNTHETIC => self.assistant(message).await,
            "assistant" if message["api_error"] == "media_removed" => {
                self.events.status("the model's server refused an image or a document, so it was left out").await;
            }
            "user" => report_results(&self.events, message).await,
            _ => {}
        }
        Ok(())
    }

    /// Handles a message of a sub-agent. Those come whole, without deltas.
    async fn nested(&mut self, message: &Value) {
        let Some(events) = self.sub_agents.get(text(&message["agent_id"])) else { return };
        match text(&message["type"]) {
            "assistant" => {
                for block in list(&message["message"]["content"]) {
                    report_text(events, text(&message["uuid"]), block).await;
                    report_call(events, block).await;
                    if block["name"] == "Agent" {
                        self.callers.insert(text(&block["id"]).to_owned(), events.clone());
                    }
                }
            }
            "user" => report_results(events, message).await,
            _ => {}
        }
    }

    async fn system(&mut self, message: &Value) -> Result<(), Failure> {
        match text(&message["subtype"]) {
            "init" => {
                self.version = message["claude_code_version"].as_str().map(str::to_owned);
                self.cut_text.clear();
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
                self.is_streaming = false;
                self.events.status(BROKE_OFF).await;
            }
            "compact_boundary" => {
                self.last_record = message["uuid"].as_str().map(str::to_owned);
                self.events.status("the conversation was compacted").await;
            }
            "task_started" if message["task_type"] == "local_agent" => {
                let (id, caller) = (text(&message["task_id"]), self.callers.remove(text(&message["tool_use_id"])));
                let events = caller.as_ref().unwrap_or(&self.events).of_sub_agent(id, text(&message["description"]));
                events.sub_agent_started().await;
                self.sub_agents.insert(id.to_owned(), events);
            }
            "task_notification" => {
                if let Some(events) = self.sub_agents.remove(text(&message["task_id"])) {
                    events.sub_agent_ended(text(&message["status"])).await;
                }
            }
            // Claude Code's own words for a change of model, or for a reply that a filter stopped.
            subtype if subtype == "informational" || subtype.ends_with("_fallback") => {
                self.events.status(text(&message["content"])).await;
            }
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
                if std::mem::replace(&mut self.is_streaming, true) {
                    self.events.status(BROKE_OFF).await;
                }
                self.response_has_text = false;
                text(&event["message"]["id"]).clone_into(&mut self.response);
            }
            "content_block_delta" => {
                let index = event["index"].as_u64().unwrap_or(0);
                if report_text(&self.events, &format!("{}/{index}", self.response), &event["delta"]).await {
                    self.blocks.insert(index);
                    self.open_block = Some(index);
                }
            }
            "message_delta" => self.response_ended(text(&event["delta"]["stop_reason"])).await,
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
            if std::mem::take(&mut self.is_streaming) {
                self.events.status(BROKE_OFF).await;
            }
        }
        self.open_block = None;
        self.last_record = message["uuid"].as_str().map(str::to_owned);
        for block in list(&message["message"]["content"]) {
            if !was_streamed {
                report_text(&self.events, text(&message["uuid"]), block).await;
            }
            report_call(&self.events, block).await;
            match text(&block["type"]) {
                "text" => (self.last_text, self.response_has_text) = (text(&block["text"]).to_owned(), true),
                "tool_use" => self.cut_text.clear(),
                _ => {}
            }
        }
        if !was_streamed && self.response_has_text {
            self.response_ended(text(&message["message"]["stop_reason"])).await;
        }
    }

    /// Says so if a response ended in any but the ordinary ways.
    async fn response_ended(&mut self, stop_reason: &str) {
        let has_text = std::mem::take(&mut self.response_has_text);
        self.is_streaming &= stop_reason.is_empty();
        match stop_reason {
            "" | "end_turn" | "tool_use" => {}
            "max_tokens" | "model_context_window_exceeded" => {
                if has_text && self.cut_text.len() <= ANSWER_BYTES {
                    self.cut_text += &std::mem::take(&mut self.last_text);
                }
                self.events.status(REPLY_CUT).await;
            }
            other => self.events.status(&format!("the model's reply ended early, with the reason {other}")).await,
        }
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

/// Reports the text and reasoning in a block or a delta, and returns whether there was any.
async fn report_text(events: &Events, id: &str, block: &Value) -> bool {
    let (words, thoughts) = (text(&block["text"]), text(&block["thinking"]));
    events.reasoning(id, thoughts).await;
    events.text(id, words).await;
    !(words.is_empty() && thoughts.is_empty())
}

/// Reports the block if it is a tool call.
async fn report_call(events: &Events, block: &Value) {
    if block["type"] != "tool_use" {
        return;
    }
    let (tool, input) = (text(&block["name"]), &block["input"]);
    events.tool_call(text(&block["id"]), tool, &input.to_string(), &patch_of(tool, input)).await;
    if tool == "TodoWrite" {
        let items = list(&input["todos"]).iter().map(|item| (text(&item["content"]), text(&item["status"])));
        events.checklist(items.collect()).await;
    }
}

async fn report_results(events: &Events, message: &Value) {
    for block in list(&message["message"]["content"]).iter().filter(|block| block["type"] == "tool_result") {
        events.tool_result(text(&block["tool_use_id"]), &flatten(&block["content"]), block["is_error"] == true).await;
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
        let mut stream = Stream::new(events.clone());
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
