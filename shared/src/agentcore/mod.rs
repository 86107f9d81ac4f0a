//! How a coordinator and a supervisor talk through Amazon Bedrock AgentCore. The claim travels in the body of an
//! invocation, and each byte pipe after that is a WebSocket.

pub mod websocket;

use prost::Message;
use serde::{Deserialize, Serialize};

/// The largest body of an invocation or its response. It is far more than a claim or its reply needs.
pub const INVOCATION_BYTES: usize = 64 * 1024;

/// Wraps a protobuf message in JSON, the only kind of body that AgentCore documents.
#[derive(Serialize, Deserialize)]
struct Envelope {
    /// A protocol buffer, in hexadecimal.
    cairn: String,
}

/// Encodes a message as the body of an invocation or of its response.
pub fn encode(message: &impl Message) -> Vec<u8> {
    serde_json::to_vec(&Envelope { cairn: hex::encode(message.encode_to_vec()) }).unwrap_or_default()
}

pub fn decode<M: Message + Default>(body: &[u8]) -> Option<M> {
    let envelope: Envelope = serde_json::from_slice(body).ok()?;
    M::decode(&*hex::decode(envelope.cairn).ok()?).ok()
}
