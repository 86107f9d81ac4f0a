//! JSON-RPC with Codex's app server, in both directions.

use cairn_shared::Failure;
use serde_json::{Value, json};

use crate::harness::cli::Cli;

const METHOD_NOT_FOUND: i32 = -32601;

pub struct Rpc {
    pub cli: Cli,
    last_id: u64,
}

pub enum Message {
    /// The result of our request with this id, or Codex's error message.
    Reply(u64, Result<Value, String>),
    Notification(String, Value),
    /// A request of Codex's: its id, its method and its parameters.
    Request(Value, String, Value),
}

impl Rpc {
    pub fn new(cli: Cli) -> Self {
        Self { cli, last_id: 0 }
    }

    /// Sends a request, and returns the id that its reply will have.
    pub async fn request(&mut self, method: &str, parameters: Value) -> u64 {
        self.last_id += 1;
        self.cli.send(json!({ "id": self.last_id, "method": method, "params": parameters })).await;
        self.last_id
    }

    /// Sends a request outside a turn, and waits for its reply. Notifications that arrive before that are dropped.
    pub async fn call(&mut self, method: &str, parameters: Value) -> Result<Result<Value, String>, Failure> {
        let wanted = self.request(method, parameters).await;
        loop {
            match self.receive().await? {
                Message::Reply(id, reply) if id == wanted => return Ok(reply),
                Message::Request(id, ..) => self.respond(id, None).await,
                _ => {}
            }
        }
    }

    /// Answers a request of Codex's. `None` says that Cairn does not know its method.
    pub async fn respond(&mut self, id: Value, result: Option<Value>) {
        let unknown =
            || json!({ "id": id, "error": { "code": METHOD_NOT_FOUND, "message": "nobody is there to ask" } });
        self.cli.send(result.map_or_else(unknown, |result| json!({ "id": id, "result": result }))).await;
    }

    /// It is cancel safe.
    pub async fn receive(&mut self) -> Result<Message, Failure> {
        loop {
            let Value::Object(mut message) = self.cli.receive().await? else { continue };
            let mut take = |field: &str| message.remove(field).unwrap_or_default();
            match (take("id"), take("method"), take("params")) {
                (Value::Null, Value::String(method), parameters @ Value::Object(_)) => {
                    return Ok(Message::Notification(method, parameters));
                }
                (Value::Null, ..) => {}
                (id, Value::String(method), parameters) => return Ok(Message::Request(id, method, parameters)),
                (id, ..) => {
                    let error_text = take("error")["message"].as_str().map(str::to_owned);
                    let reply = error_text.map_or_else(|| Ok(take("result")), Err);
                    return Ok(Message::Reply(id.as_u64().unwrap_or(0), reply));
                }
            }
        }
    }
}
