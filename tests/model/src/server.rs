//! HTTP: routes, keys, refusals and the pace of a stream.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::header::{AUTHORIZATION, CONTENT_TYPE, UPGRADE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::script::{Action, Conversation, Ending, Event, Reply, Translate};
use crate::{INPUT_TOKENS, Request, Shared, anthropic, openai, rules};

type Response = http::Response<UnsyncBoxBody<Bytes, Infallible>>;

pub async fn serve(listener: TcpListener, state: Shared) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        // Otherwise small events wait for acknowledgements, and a benchmark measures that.
        let _ = socket.set_nodelay(true);
        let state = state.clone();
        let service = service_fn(move |request| respond(state.clone(), request));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        while connections.try_join_next().is_some() {}
    }
}

async fn respond(state: Shared, request: http::Request<Incoming>) -> hyper::Result<Response> {
    let (head, body) = request.into_parts();
    let body: Value = serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
    let path = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
    state.send_modify(|state| state.requests.push(Request { path, headers: head.headers.clone(), body: body.clone() }));

    let has_key = state.borrow().key.as_deref().is_none_or(|key| presents(&head.headers, key));
    let outcome = match (head.method, head.uri.path()) {
        _ if !has_key => Ok(refusal(StatusCode::UNAUTHORIZED, "invalid API key")),
        (Method::POST, path) if path.ends_with("/messages/count_tokens") => {
            Ok(whole(StatusCode::OK, &json!({ "input_tokens": INPUT_TOKENS })))
        }
        (Method::POST, path) if path.ends_with("/messages") => {
            perform(state, &body, &anthropic::conversation(&body), anthropic::translate, anthropic::reply)
        }
        (Method::POST, path) if path.ends_with("/responses") => {
            perform(state, &body, &openai::conversation(&body), openai::translate, openai::reply)
        }
        // Codex takes this status to mean that it should not try a WebSocket again.
        _ if head.headers.contains_key(UPGRADE) => Ok(refusal(StatusCode::UPGRADE_REQUIRED, "use plain HTTP")),
        _ => Ok(refusal(StatusCode::NOT_FOUND, "no such path")),
    };
    Ok(outcome.unwrap_or_else(|fault| refusal(StatusCode::BAD_REQUEST, &format!("the script is wrong: {fault}"))))
}

fn presents(headers: &HeaderMap, key: &str) -> bool {
    headers.get("x-api-key").is_some_and(|given| given == key)
        || headers.get(AUTHORIZATION).is_some_and(|given| *given == format!("Bearer {key}"))
}

fn perform(
    state: Shared,
    request: &Value,
    conversation: &Conversation,
    translate: Translate,
    reply: fn(&Value, Action) -> Reply,
) -> Result<Response, String> {
    if let Some(refusal) = refusal_by_rule(&state, request) {
        return Ok(refusal);
    }
    if let Some(status) = scripted_refusal(&state, conversation)? {
        return Ok(refusal(status, &format!("scripted error {}", status.as_u16())));
    }
    let pause = conversation.word("SLOW", 0)?.unwrap_or(0.0);
    let pause = Duration::try_from_secs_f64(pause).map_err(|error| error.to_string())?;
    let calls = conversation.next_calls(request, translate)?;
    let action = if calls.is_empty() {
        let is_odd = conversation.word("END", 1)?.is_some_and(|times| is_due(&state, conversation, times));
        conversation.final_answer(conversation.word("END", 0)?.filter(|_| is_odd))
    } else {
        Action::Calls(calls)
    };
    if request["stream"] != true
        && matches!(action, Action::Answer { ending: Some(Ending::Overloaded | Ending::Cut), .. })
    {
        return Ok(refusal(StatusCode::SERVICE_UNAVAILABLE, "Overloaded"));
    }
    state.send_modify(|state| state.served += 1);
    let reply = reply(request, action);
    if request["stream"] != true {
        return Ok(whole(StatusCode::OK, &reply.whole));
    }
    Ok(streamed(state, reply.events, pause, conversation.directive("HOLD")))
}

fn refusal_by_rule(state: &Shared, request: &Value) -> Option<Response> {
    let state = state.borrow();
    let tokens = || request.get("messages").unwrap_or(&request["input"]).to_string().len() / 4;
    if let Some(window) = state.window.filter(|window| tokens() > *window) {
        let message =
            format!("This model's maximum context length is {window} tokens. However, you requested {}.", tokens());
        return Some(refusal(StatusCode::BAD_REQUEST, &message));
    }
    if let Some(model) = state.retired.as_ref().filter(|model| request["model"] == **model) {
        return Some(refusal(StatusCode::NOT_FOUND, &format!("model: {model}")));
    }
    rules::broken_by(request).map(|fault| refusal(StatusCode::BAD_REQUEST, &fault))
}

fn scripted_refusal(state: &Shared, conversation: &Conversation) -> Result<Option<StatusCode>, String> {
    let is_flaky = conversation.word("FLAKY", 1)?.is_some_and(|times| is_due(state, conversation, times));
    conversation.word(if is_flaky { "FLAKY" } else { "FAIL" }, 0)
}

/// Whether this prompt has had its fault fewer than `times` times. If so, this counts as one.
fn is_due(state: &Shared, conversation: &Conversation, times: u32) -> bool {
    let mut is_due = false;
    state.send_modify(|state| {
        let refusals = state.refusals.entry(conversation.prompt().to_owned()).or_default();
        is_due = *refusals < times;
        *refusals += u32::from(is_due);
    });
    is_due
}

fn streamed(state: Shared, events: Vec<Event>, pause: Duration, hold: Option<&str>) -> Response {
    let halfway = events.iter().filter(|event| matches!(event, Event::Piece(_))).count() / 2;
    let hold = hold.map(str::to_owned);
    let mut pieces = 0..;
    let frames = stream::iter(events).then(move |event| {
        let (piece, data) = match event {
            Event::Piece(data) => (pieces.next(), data),
            Event::Other(data) => (None, data),
        };
        let (state, hold) = (state.clone(), hold.clone().filter(|_| piece == Some(halfway)));
        async move {
            if piece > Some(0) && !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            if let Some(name) = hold {
                Hold { state, name }.wait().await;
            }
            let kind = data["type"].as_str().unwrap_or_default();
            Ok(Frame::data(Bytes::from(format!("event: {kind}\ndata: {data}\n\n"))))
        }
    });
    response(StatusCode::OK, "text/event-stream", StreamBody::new(frames).boxed_unsync())
}

/// An answer that has stopped at `HOLD: name`. The server drops it early if the client closes the connection.
struct Hold {
    state: Shared,
    name: String,
}

impl Hold {
    async fn wait(self) {
        self.state.send_modify(|state| _ = state.held.insert(self.name.clone()));
        let _ = self.state.subscribe().wait_for(|state| state.released.contains(&self.name)).await;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.state
            .send_if_modified(|state| !state.released.contains(&self.name) && state.hung_up.insert(self.name.clone()));
    }
}

fn refusal(status: StatusCode, message: &str) -> Response {
    let kind = match status {
        StatusCode::BAD_REQUEST => "invalid_request_error",
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        _ => "api_error",
    };
    whole(status, &json!({ "type": "error", "error": { "type": kind, "message": message } }))
}

fn whole(status: StatusCode, body: &Value) -> Response {
    response(status, "application/json", Full::from(body.to_string()).boxed_unsync())
}

fn response(status: StatusCode, content_type: &'static str, body: UnsyncBoxBody<Bytes, Infallible>) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
