//! Forwards a harness's inference requests to its model, adding the credential and retrying transient errors.

mod api;
mod overflow;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cairn_shared::failure::chain;
use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::KIB;
use cairn_shared::{Failure, Reason};
use http::header::RETRY_AFTER;
use http::{HeaderMap, Method, StatusCode};
use http_body_util::Full;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::{Client, RequestBuilder};
use tokio::time::Instant;

use self::api::{Api, COUNT_TOKENS};
use super::budget::{Budget, RUN_BYTES};
use super::clients::Clients;
use super::message;
use super::message::{Rejection, Request, Response};
use super::notice::Notices;
use crate::config::Models;
use crate::model::AccessPolicy;
use crate::model::repository::is_loopback;
use crate::support::backoff::Backoff;
use crate::support::secret::Secrets;
use crate::support::units::Span;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(20);
const MAX_ERROR_BYTES: usize = 64 * KIB;

/// Request headers that are not forwarded, so that a sandbox cannot choose the credential, the billed account or the
/// endpoint. Without `accept-encoding`, responses are uncompressed and errors can be read and redacted.
const DROPPED_HEADERS: [&str; 13] = [
    "accept-encoding",
    "api-key",
    "authorization",
    "content-length",
    "cookie",
    "host",
    "openai-organization",
    "openai-project",
    "x-api-key",
    "x-forwarded-host",
    "x-http-method-override",
    "x-original-url",
    "x-rewrite-url",
];

pub struct Model {
    api: Api,
    client: Client,
    notices: Arc<Notices>,
}

/// Why an attempt produced no response to pass to the harness.
enum AttemptError {
    Transient { cause: String, retry_after: Option<Duration> },
    Permanent(Failure),
}

impl Model {
    /// The model API that an agent's harness uses, or `None` if it needs none from the gateway.
    pub fn for_agent(
        access: &AccessPolicy,
        models: &Models,
        secrets: &Secrets,
        clients: &Clients,
        notices: Arc<Notices>,
    ) -> Result<Option<Self>, Failure> {
        let api = match access.model_of {
            Some(HarnessKind::Claude) => Api::anthropic(&models.anthropic, secrets)?,
            Some(HarnessKind::Codex) => Api::openai(&models.openai, secrets)?,
            _ => return Ok(None),
        };
        Ok(Some(Self { client: clients.choose(is_loopback(&api.base_url)), api, notices }))
    }

    pub fn serves(&self, request: &Request) -> bool {
        let path = request.uri().path().strip_prefix(self.api.prefix);
        request.method() == Method::POST && path.is_some_and(|path| self.api.paths.contains(&path))
    }

    pub async fn forward(&self, request: Request, budget: &Budget) -> Result<Response, Rejection> {
        let (head, body) = request.into_parts();
        let body = budget.read(body, RUN_BYTES).await?;
        let path = head.uri.path().strip_prefix(self.api.prefix).unwrap_or_default();
        let url = self.api.url(path, head.uri.query());
        let mut headers = message::pass_on(&head.headers, |name, _| !DROPPED_HEADERS.contains(&name));
        self.api.credential.add_to(&mut headers);
        let request = || self.client.post(url.clone()).headers(headers.clone()).body(Bytes::clone(&body));

        if path == COUNT_TOKENS {
            // No retries, and no failing the run: a turn can do without a count, and some servers cannot give one.
            let uncounted = |_| Rejection::new(StatusCode::BAD_GATEWAY, "the model's server did not count the tokens");
            return self.attempt(request()).await.map_err(uncounted);
        }
        match self.send_with_retries(request).await {
            Ok(response) => Ok(response),
            Err(failure) => {
                // A status that neither harness retries.
                let rejection = Rejection::new(StatusCode::BAD_REQUEST, failure.to_string());
                self.notices.fatal(failure).await;
                Err(rejection)
            }
        }
    }

    async fn send_with_retries(&self, request: impl Fn() -> RequestBuilder) -> Result<Response, Failure> {
        let (mut deadline, mut backoff) = (None, Backoff::new(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY));
        loop {
            let (cause, retry_after) = match self.attempt(request()).await {
                Ok(response) => return Ok(response),
                Err(AttemptError::Permanent(failure)) => return Err(failure),
                Err(AttemptError::Transient { cause, retry_after }) => (cause, retry_after),
            };
            let now = Instant::now();
            let left = deadline.get_or_insert(now + self.api.retry_for).saturating_duration_since(now);
            if left.is_zero() || retry_after.is_some_and(|asked| asked > left) {
                return Err(self.unavailable(&cause, retry_after));
            }

            let wait = backoff.next_pause().max(retry_after.unwrap_or_default()).min(left);
            let seconds = wait.as_secs_f64();
            self.notices.status(format!("the model's server {cause}; trying again in {seconds:.1}s")).await;
            tokio::time::sleep(wait).await;
        }
    }

    async fn attempt(&self, request: RequestBuilder) -> Result<Response, AttemptError> {
        let secret = &self.api.credential.secret;
        let answer = request.send().await.map_err(|error| AttemptError::Transient {
            cause: format!("could not be reached ({})", chain(&error.without_url())),
            retry_after: None,
        })?;
        let status = answer.status();
        let headers = message::pass_on(answer.headers(), |name, value| {
            !["content-length", "set-cookie"].contains(&name) && !secret.is_in(value.as_bytes())
        });
        let body = reqwest::Body::from(answer);
        if status.is_success() {
            return Ok(message::streamed(status, headers, body));
        }
        let text = match message::read_start(body, MAX_ERROR_BYTES).await {
            Ok((bytes, false)) => secret.redact(&String::from_utf8_lossy(&bytes)),
            // A truncated body is dropped, since it could end in a part of the key that redaction would miss.
            _ => String::new(),
        };
        match self.classify(status, &headers, &text) {
            Some(error) => Err(error),
            None if overflow::is_reported(status, &text) => Ok(overflow::in_makers_words(text)),
            None => Ok(message::streamed(status, headers, Full::new(text.into()))),
        }
    }

    /// Decides whether an error response is retried or fails the run. `None` passes it to the harness, which handles
    /// errors such as a conversation that has grown too long.
    fn classify(&self, status: StatusCode, headers: &HeaderMap, text: &str) -> Option<AttemptError> {
        let body = serde_json::from_str::<serde_json::Value>(text).unwrap_or_default();
        let detail = body["error"]["message"].as_str().map(|message| format!(" ({message:.300})"));
        let (code, origin) = (status.as_u16(), self.api.origin());
        let cause = format!("answered {code}{}", detail.unwrap_or_default());
        let variable = &self.api.credential.secret.variable;
        let rejected = |cause: &str| {
            Reason::ModelKeyRejected.because(format!(
                "{origin} rejected the key: it {cause}; set {variable} to a valid one in the server's environment, \
                 and restart the server"
            ))
        };
        Some(AttemptError::Permanent(match code {
            // A 401's message often quotes part of the key, so it is left out.
            401 => rejected("answered 401"),
            403 => rejected(&cause),
            429 if body["error"]["code"] == "insufficient_quota" => Reason::ModelUnavailable
                .because(format!("{origin} {cause}; add credit to the account that {variable} belongs to")),
            408 | 429 | 500.. => return Some(AttemptError::Transient { cause, retry_after: retry_after(headers) }),
            300..=399 => Reason::ModelError.because(format!(
                "{origin} answered with a redirect, which the key may not follow; correct {}.base_url",
                self.api.table
            )),
            _ => return None,
        }))
    }

    fn unavailable(&self, cause: &str, retry_after: Option<Duration>) -> Failure {
        let (origin, table, retry_for) = (self.api.origin(), self.api.table, Span(self.api.retry_for));
        let asked = retry_after.map(|wait| format!(" and asks for a wait of {}", Span::seconds(wait.as_secs())));
        Reason::ModelUnavailable.because(format!(
            "{origin} {cause}{}, and {table}.retry_for allows only {retry_for} of retries; \
             send the prompt again later, or check {table}.base_url",
            asked.unwrap_or_default()
        ))
    }
}

/// Parses `Retry-After`, which holds either seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => DateTimeParser::new().parse_timestamp(text).ok()?.duration_since(Timestamp::now()).try_into().ok(),
    }
}
