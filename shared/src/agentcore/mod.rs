//! What crosses Amazon Bedrock AgentCore: a claim in an invocation, and then byte pipes in WebSockets.

pub mod websocket;

use prost::Message;
use serde::{Deserialize, Serialize};

/// Far more than a claim or its reply needs.
pub const INVOCATION_BYTES: usize = 64 * 1024;

/// AgentCore documents only JSON bodies.
#[derive(Serialize, Deserialize)]
struct Envelope {
    /// A protocol buffer, in hexadecimal.
    cairn: String,
}

/// The body of an invocation or of its response.
pub fn encode(message: &impl Message) -> Vec<u8> {
    serde_json::to_vec(&Envelope { cairn: hex::encode(message.encode_to_vec()) }).unwrap_or_default()
}

pub fn decode<M: Message + Default>(body: &[u8]) -> Option<M> {
    let envelope: Envelope = serde_json::from_slice(body).ok()?;
    M::decode(&*hex::decode(envelope.cairn).ok()?).ok()
}
