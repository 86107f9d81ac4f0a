//! Forwards a harness's inference requests to its model: adds the credential, retries transient errors, and meters.

mod bedrock;
mod meter;
mod overflow;
mod probe;
mod refusal;
mod scanner;
mod server;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use cairn_shared::failure::chain;
use cairn_shared::limits::KIB;
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use http::{HeaderMap, Method, StatusCode};
use http_body_util::{BodyExt, Full};
use serde::Deserialize;
use tokio::time::Instant;

pub use self::meter::{Charge, Ledger, Reading};
use self::meter::{LastInput, Meter};
pub use self::probe::probe;
use self::refusal::AttemptError;
use self::server::Endpoint;
pub use self::server::Server;
use super::budget::{Budget, RUN_BYTES};
use super::message::{self, Rejection, Request, Response};
use super::notice::Notices;
use super::upstreams::CurrentUpstreams;
use crate::support::backoff::Backoff;
use crate::support::tls;
use crate::support::units::Span;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(20);
/// A failure this long after the last retry was due begins a new outage.
const OUTAGE_GAP: Duration = Duration::from_secs(60);
const MAX_ERROR_BYTES: usize = 64 * KIB;

/// Request headers that are not forwarded, so that a sandbox cannot choose the credential, the billed account or the
/// endpoint. Without `accept-encoding`, responses are uncompressed, and so can be metered and redacted.
const DROPPED_HEADERS: [&str; 14] = [
    "accept-encoding",
    "anthropic-workspace-id",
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
/// The same for AWS's and LiteLLM's own headers.
const DROPPED_PREFIXES: [&str; 2] = ["x-amz", "x-litellm-"];
/// Codex sends this with every request but its main agent's.
const SUB_AGENT_HEADER: &str = "x-openai-subagent";

/// One run's way to its model server.
pub struct Model {
    name: String,
    /// The server as it was when the run began.
    first: Arc<Server>,
    upstreams: CurrentUpstreams,
    ledger: Arc<dyn Ledger>,
    notices: Arc<Notices>,
    last_input: LastInput,
    /// It belongs to the run and not to a request, since a harness may give a request up and send it again.
    outage: Mutex<Option<Outage>>,
}

#[derive(Clone, Copy)]
struct Outage {
    began: Instant,
    next_retry: Instant,
}

/// A request from the sandbox, held whole so that it can be sent again.
struct Inference {
    endpoint: Endpoint,
    query: Option<String>,
    headers: HeaderMap,
    body: Bytes,
    estimate: Reading,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Asked {
    model: String,
    /// OpenAI then answers at once and works on, so the reply has nothing to meter.
    background: Option<bool>,
}

impl Model {
    pub fn new(
        name: &str,
        upstreams: CurrentUpstreams,
        ledger: Arc<dyn Ledger>,
        notices: Arc<Notices>,
    ) -> Result<Self, Failure> {
        let (name, first) = (name.to_owned(), upstreams.load().model_server(name)?);
        Ok(Self { name, first, upstreams, ledger, notices, last_input: LastInput::default(), outage: Mutex::default() })
    }

    /// What the request is for, if it is one that the model's server gets.
    pub fn endpoint(&self, request: &Request) -> Option<Endpoint> {
        self.first.endpoint(request.uri().path()).filter(|_| request.method() == Method::POST)
    }

    /// The server with its newest key. The harness cannot change its API during a turn.
    fn server(&self) -> Arc<Server> {
        let newest = self.upstreams.load().model_server(&self.name).ok();
        newest.filter(|server| server.api == self.first.api).unwrap_or_else(|| self.first.clone())
    }

    pub async fn forward(&self, endpoint: Endpoint, request: Request, budget: &Budget) -> Result<Response, Rejection> {
        let (head, body) = request.into_parts();
        let body = budget.read(body, RUN_BYTES).await?;
        let text = body.clone();
        let asked = match tokio::task::spawn_blocking(move || serde_json::from_slice::<Asked>(&text)).await {
            Ok(Ok(asked)) if asked.background != Some(true) => asked,
            // The server has its own words for what is not JSON.
            Ok(Err(error)) if !error.is_data() => Asked::default(),
            _ => {
                return Err(Rejection::new(
                    StatusCode::BAD_REQUEST,
                    "a request must name one model, and not set `background`",
                ));
            }
        };
        let model = endpoint.model.clone().unwrap_or(asked.model);
        let is_step = !head.headers.contains_key(SUB_AGENT_HEADER) && !endpoint.path.ends_with("/compact");
        let inference = Inference {
            estimate: Reading::estimate(&model, body.len(), is_step, &self.last_input),
            query: head.uri.query().map(str::to_owned),
            headers: message::pass_on(&head.headers, |name, _| {
                !DROPPED_HEADERS.contains(&name) && !DROPPED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            }),
            endpoint,
            body,
        };

        if inference.endpoint.only_counts {
            // No retries, and no failing the run: a turn can do without a count, and some servers cannot give one.
            let uncounted = |_| Rejection::new(StatusCode::BAD_GATEWAY, "the model's server did not count the tokens");
            return inference.attempt(&self.server(), None).await.map_err(uncounted);
        }
        match self.send_with_retries(&inference).await {
            Ok(response) => Ok(response),
            Err(failure) => {
                // A status that neither harness retries.
                let rejection = Rejection::new(StatusCode::BAD_REQUEST, failure.to_string());
                self.notices.fatal(failure).await;
                Err(rejection)
            }
        }
    }

    async fn send_with_retries(&self, inference: &Inference) -> Result<Response, Failure> {
        let mut backoff = Backoff::new(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY);
        let mut began = None;
        loop {
            let (charge, server) = (self.ledger.open(&inference.estimate).await?, self.server());
            let (cause, retry_after) = match inference.attempt(&server, Some((charge, self.last_input.clone()))).await {
                Ok(response) => {
                    *lock(&self.outage) = None;
                    return Ok(response);
                }
                Err(AttemptError::Permanent(failure)) => return Err(failure),
                Err(AttemptError::Transient { cause, retry_after }) => (cause, retry_after),
            };
            let now = Instant::now();
            let earlier = lock(&self.outage).filter(|outage| now < outage.next_retry + OUTAGE_GAP);
            let began = *began.get_or_insert(earlier.map_or(now, |outage| outage.began));
            let left = (began + server.retry_for).saturating_duration_since(now);
            if left.is_zero() || retry_after.is_some_and(|asked| asked > left) {
                return Err(unavailable(&server, &cause, retry_after));
            }

            let wait = backoff.next_pause().max(retry_after.unwrap_or_default()).min(left);
            *lock(&self.outage) = Some(Outage { began, next_retry: now + wait });
            let seconds = wait.as_secs_f64();
            self.notices.status(format!("the model's server {cause}; trying again in {seconds:.1}s")).await;
            tokio::time::sleep(wait).await;
        }
    }
}

impl Inference {
    async fn attempt(&self, server: &Server, metering: Option<(Charge, LastInput)>) -> Result<Response, AttemptError> {
        let target = (&*self.endpoint.path, self.query.as_deref());
        let prepared = server.request(target, self.headers.clone(), self.body.clone()).await;
        let (request, secrets) = prepared.map_err(AttemptError::Permanent)?;
        // A request that is given up before its reply begins is still billed. One that is refused is not.
        let charge = |is_billed: bool| {
            if let Some((charge, _)) = &metering {
                charge.send_replace(is_billed.then(|| self.estimate.clone()));
            }
        };
        charge(true);
        let answer = request.send().await.map_err(|error| {
            charge(error.is_timeout() && !error.is_connect());
            let error = error.without_url();
            let cause = format!("could not be reached ({})", chain(&error));
            if tls::is_untrusted(&error) {
                let message = format!("{} {cause}; {}", server.origin(), tls::UNTRUSTED_REMEDY);
                return AttemptError::Permanent(Reason::ModelUnavailable.because(message));
            }
            AttemptError::Transient { cause, retry_after: None }
        })?;
        let status = answer.status();
        let headers = message::pass_on(answer.headers(), |name, value| {
            // A local server's key may be as short as `x`, which is in `text/event-stream` too.
            let quotes_key = name != "content-type" && secrets.iter().any(|it| it.is_in(value.as_bytes()));
            !["content-length", "set-cookie"].contains(&name) && !quotes_key
        });
        let body = reqwest::Body::from(answer);
        if status.is_success() {
            let mut meter = metering.map(|(charge, last)| Meter::new(charge, self.estimate.clone(), &headers, last));
            let metered = body.map_frame(move |frame| {
                meter.as_mut().zip(frame.data_ref()).into_iter().for_each(|(meter, bytes)| meter.read(bytes));
                frame
            });
            return Ok(message::streamed(status, headers, metered));
        }
        charge(false);
        let text = match message::read_start(body, MAX_ERROR_BYTES).await {
            Ok((bytes, false)) => {
                secrets.iter().fold(String::from_utf8_lossy(&bytes).into_owned(), |text, secret| secret.redact(&text))
            }
            // A truncated body is dropped, since it could end in a part of the key that redaction would miss.
            _ => String::new(),
        };
        match refusal::classify(server, &self.estimate.model, status, &headers, &text) {
            Some(error) => Err(error),
            None if overflow::is_reported(status, &text) => Ok(overflow::in_makers_words(text)),
            None => Ok(message::streamed(status, headers, Full::new(text.into()))),
        }
    }
}

fn unavailable(server: &Server, cause: &str, retry_after: Option<Duration>) -> Failure {
    let (origin, table, retry_for) = (server.origin(), &server.table, Span(server.retry_for));
    let asked = retry_after.map(|wait| format!(" and asks for a wait of {}", Span::seconds(wait.as_secs())));
    Reason::ModelUnavailable.because(format!(
        "{origin} {cause}{}, and {table}.retry_for allows only {retry_for} of retries; \
         send the prompt again later, or check {table}.base_url",
        asked.unwrap_or_default()
    ))
}
