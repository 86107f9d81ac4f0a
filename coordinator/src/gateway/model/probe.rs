//! Tries a model with one tiny request, for `cairn doctor`.

use cairn_shared::gateway::{ANTHROPIC, BEDROCK, OPENAI};
use cairn_shared::{Failure, Reason};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::json;

use super::meter::{LastInput, Reading};
use super::refusal::AttemptError;
use super::{Inference, MAX_ERROR_BYTES, Server};
use crate::config::ModelApi;
use crate::gateway::message;

/// The least that OpenAI accepts.
const MAX_OUTPUT_TOKENS: u32 = 16;

/// Returns the name of the model that answered. `model` is the agent's, which may be unset or one of Claude Code's aliases.
pub async fn probe(server: &Server, model: Option<&str>) -> Result<String, Failure> {
    let model = servers_name(server, model.unwrap_or("default").trim_end_matches("[1m]"));
    let messages = json!([{ "role": "user", "content": "Say OK." }]);
    let (path, body) = match server.api {
        ModelApi::Anthropic => (
            format!("{ANTHROPIC}/v1/messages"),
            json!({ "model": model, "messages": messages, "max_tokens": MAX_OUTPUT_TOKENS }),
        ),
        ModelApi::OpenAi => (
            format!("{OPENAI}/responses"),
            json!({ "model": model, "input": messages, "max_output_tokens": MAX_OUTPUT_TOKENS, "store": false }),
        ),
        ModelApi::Bedrock => (
            format!("{BEDROCK}/model/{model}/invoke"),
            json!({ "anthropic_version": "bedrock-2023-05-31", "messages": messages, "max_tokens": MAX_OUTPUT_TOKENS }),
        ),
    };
    let refused = |cause: String| {
        let (origin, table) = (server.origin(), &server.table);
        Reason::ModelError.because(format!("{origin} {cause}; check the model's name, {model}, and {table}.base_url"))
    };
    let inference = Inference {
        endpoint: server.endpoint(&path).ok_or_else(|| refused("has no such model".to_owned()))?,
        query: None,
        headers: HeaderMap::from_iter([
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (HeaderName::from_static("anthropic-version"), HeaderValue::from_static("2023-06-01")),
        ]),
        body: body.to_string().into(),
        estimate: Reading::estimate(&model, 0, false, &LastInput::default()),
    };
    let (head, body) = match inference.attempt(server, None).await {
        Ok(response) => response.into_parts(),
        Err(AttemptError::Permanent(failure)) => return Err(failure),
        Err(AttemptError::Transient { cause, .. }) => {
            let advice = format!("try again later, or check {}.base_url", server.table);
            return Err(Reason::ModelUnavailable.because(format!("{} {cause}; {advice}", server.origin())));
        }
    };
    let (bytes, _) = message::read_start(body, MAX_ERROR_BYTES).await.map_err(|error| refused(error.to_string()))?;
    let reply = serde_json::from_slice::<serde_json::Value>(&bytes).unwrap_or_default();
    match head.status.is_success() {
        true if reply["content"].is_array() || reply["output"].is_array() => Ok(model),
        true => Err(refused("answered, but not as a model does".to_owned())),
        false => Err(refused(format!("answered {} ({:.300})", head.status.as_u16(), String::from_utf8_lossy(&bytes)))),
    }
}

/// The model that the pinned CLIs ask for, given this setting.
fn servers_name(server: &Server, model: &str) -> String {
    let region = server.region.as_deref().unwrap_or_default();
    let on_bedrock = |name: &str| {
        let prefix = [("us-gov-", "us-gov"), ("us-", "us"), ("eu-", "eu"), ("ap-", "apac")]
            .into_iter()
            .find(|(start, _)| region.starts_with(start))
            .map_or("global", |(_, prefix)| prefix);
        format!("{prefix}.anthropic.{name}")
    };
    match (server.api, model) {
        (ModelApi::OpenAi, "default") => "gpt-6.1-sol".to_owned(),
        (ModelApi::Anthropic, "default" | "opus") => "claude-opus-5-6".to_owned(),
        (ModelApi::Anthropic, "sonnet") => "claude-sonnet-5-6".to_owned(),
        (ModelApi::Anthropic, "haiku") => "claude-haiku-5-5".to_owned(),
        (ModelApi::Bedrock, "default" | "opus") if region.starts_with("eu-") => on_bedrock("claude-opus-5-5"),
        (ModelApi::Bedrock, "default" | "opus") => on_bedrock("claude-opus-5-6"),
        (ModelApi::Bedrock, "sonnet") => on_bedrock("claude-sonnet-4-5-20250929-v1:0"),
        (ModelApi::Bedrock, "haiku") => on_bedrock("claude-haiku-4-5-20251001-v1:0"),
        _ => model.to_owned(),
    }
}
