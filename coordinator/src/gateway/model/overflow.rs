//! Errors that say a request does not fit in the model's context window.
//!
//! A harness compacts its conversation when it meets one, but knows it only in the words of its own maker's API. Other
//! servers, such as vLLM and llama.cpp, have their own.

use http::StatusCode;
use serde_json::json;

use crate::gateway::message::{self, Response};

/// What Anthropic's and OpenAI's own errors hold.
const ANTHROPICS_WORDS: &str = "prompt is too long";
const OPENAIS_CODE: &str = "context_length_exceeded";
const OTHERS_WORDS: [&str; 4] =
    ["maximum context length", "available context size", "context window", "maximum model length"];

/// Whether an error is about the context window, in words that the harnesses do not know.
pub fn is_reported(status: StatusCode, body: &str) -> bool {
    let body = body.to_lowercase();
    status == StatusCode::BAD_REQUEST
        && !body.contains(ANTHROPICS_WORDS)
        && OTHERS_WORDS.iter().any(|words| body.contains(words))
}

/// An error that both harnesses recognise.
pub fn in_makers_words(original: String) -> Response {
    let error = json!({
        "type": "invalid_request_error", "code": OPENAIS_CODE, "message": format!("{ANTHROPICS_WORDS}: {original:.500}"),
    });
    message::whole(StatusCode::BAD_REQUEST, "application/json", json!({ "type": "error", "error": error }).to_string())
}
