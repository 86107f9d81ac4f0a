//! What a turn can ask of a person, and how they can answer.

pub use crate::proto::v1::request::Subject;
pub use crate::proto::v1::{Approval, Choice, ClientCall, ClientTool, Host, Plan, Question};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Allow,
    /// Allows this call, and those like it for the rest of the run.
    AllowForRun,
    /// With a message for the model, which may be empty.
    Deny(String),
    /// The reply to a question, or the result of a client's tool.
    Reply(String),
}

impl Answer {
    pub fn is_yes(&self) -> bool {
        matches!(self, Self::Allow | Self::AllowForRun)
    }

    pub fn text(&self) -> &str {
        match self {
            Self::Allow | Self::AllowForRun => "",
            Self::Deny(text) | Self::Reply(text) => text,
        }
    }
}

/// The name of the MCP server through which a harness reaches the client's tools.
pub const CLIENT_SERVER: &str = "client";

/// Whether the model APIs accept this JSON schema for a tool's input. They want a plain object at the top, whose keys
/// are simple names.
pub fn is_tool_schema(schema: &serde_json::Value) -> bool {
    let is_simple = |key: &String| {
        (1..=64).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
    };
    schema["type"] == "object"
        && ["oneOf", "anyOf", "allOf"].iter().all(|keyword| schema.get(keyword).is_none())
        && schema["properties"].as_object().is_none_or(|properties| properties.keys().all(is_simple))
}
