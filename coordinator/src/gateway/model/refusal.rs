//! Decides what a model server's error means: wait and try again, fail the run, or let the harness deal with it.
//!
//! Servers use the same status for different causes, such as 429 for a busy minute and for a spent month.

use std::time::Duration;

use cairn_shared::{Failure, Reason};
use http::header::RETRY_AFTER;
use http::{HeaderMap, StatusCode};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use serde_json::Value;

use super::server::Server;
use crate::config::ModelApi;

/// What Anthropic, OpenAI and LiteLLM say when the account's own limit on spending is reached, in lower case.
const SPENT_WORDS: [&str; 6] = [
    "spend_limit_reached",
    "spend_limit_exceeded",
    "usage_limit_exceeded",
    "reached your specified",
    "budget_exceeded",
    "budget has been exceeded",
];
const NO_CREDIT_WORDS: [&str; 3] = ["credit balance is too low", "credit_balance_exhausted", "insufficient_quota"];
const SCOPE_WORDS: [&str; 3] = ["missing scopes", "missing_scope", "scope requirement"];
const MODEL_WORDS: [&str; 2] = ["model", "inference-profile"];

/// Why an attempt produced no response to pass to the harness.
pub enum AttemptError {
    Transient { cause: String, retry_after: Option<Duration> },
    Permanent(Failure),
}

/// `None` passes the error to the harness, which handles some, such as a conversation that has grown too long.
pub fn classify(
    server: &Server,
    model: &str,
    status: StatusCode,
    headers: &HeaderMap,
    text: &str,
) -> Option<AttemptError> {
    let (body, lower) = (serde_json::from_str::<Value>(text).unwrap_or_default(), text.to_lowercase());
    let says = |words: &[&str]| words.iter().any(|words| lower.contains(words));
    let messages = [&body["error"]["message"], &body["error"], &body["message"], &body["Message"], &body["detail"]];
    let message = messages.into_iter().find_map(Value::as_str).unwrap_or_default();
    let (code, origin, key) = (status.as_u16(), server.origin(), server.credential_name());
    let cause =
        format!("answered {code}{}", if message.is_empty() { String::new() } else { format!(" ({message:.300})") });
    let is_aws_quota = headers.get("x-amzn-errortype").is_some_and(|it| it.as_bytes().starts_with(b"ServiceQuota"));
    let fail = |reason: Reason, remedy: String| reason.because(format!("{origin} {cause}; {remedy}"));
    let rejected = |cause: &str| {
        let remedy = match server.api {
            ModelApi::Bedrock => format!("renew {key}, and check {}.region", server.table),
            _ => {
                format!("set {key} to a valid one, and check {}.auth; then restart or reload the server", server.table)
            }
        };
        Reason::ModelKeyRejected.because(format!("{origin} rejected the key: it {cause}; {remedy}"))
    };
    Some(AttemptError::Permanent(match code {
        400 | 402 | 403 | 429 if says(&SPENT_WORDS) => fail(
            Reason::ModelUnavailable,
            format!("the account of {key} has reached its own limit on spending; raise that, or wait until it resets"),
        ),
        400 | 402 | 403 | 429 if code == 402 || says(&NO_CREDIT_WORDS) => fail(
            Reason::ModelUnavailable,
            format!("add credit to the account that {key} belongs to, or mend its billing"),
        ),
        401 | 403 if says(&SCOPE_WORDS) => fail(
            Reason::ModelKeyRejected,
            format!("{key} is valid, but lacks a scope; give it that one, or use another key"),
        ),
        401 | 403 if (code == 403 || says(&["model_access_denied"])) && says(&MODEL_WORDS) && !says(&["signature"]) => {
            fail(
                Reason::ModelKeyRejected,
                format!("{key} may not use the model {model}; choose another model, or have access to it granted"),
            )
        }
        // A 401's message often quotes part of the key, so it is left out.
        401 => rejected("answered 401"),
        403 => rejected(&cause),
        408 | 429 | 500.. => return Some(AttemptError::Transient { cause, retry_after: retry_after(headers) }),
        400 if is_aws_quota => return Some(AttemptError::Transient { cause, retry_after: None }),
        300..=399 => Reason::ModelError.because(format!(
            "{origin} answered with a redirect, which the key may not follow; correct {}.base_url",
            server.table
        )),
        _ => return None,
    }))
}

/// Parses `Retry-After`, which holds either seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => DateTimeParser::new().parse_timestamp(text).ok()?.duration_since(Timestamp::now()).try_into().ok(),
    }
}
