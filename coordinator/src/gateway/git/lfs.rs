//! Git LFS for the session's repository.
//!
//! A host answers a batch request with a link and headers for each object, and those often hold the token. So the sandbox
//! never sees them. Its batch request is answered here, with links to the gateway, and the host is asked about each
//! object when that link is used. Nothing is kept in between, so any replica can serve a link.

use cairn_shared::gateway::GIT;
use cairn_shared::limits::MIB;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HOST, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use http_body_util::BodyExt;
use reqwest::RequestBuilder;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::remote::basic_authorization;
use super::{Remote, RemoteError, RemoteErrorKind, only_fetches, pass_back, rejection};
use crate::gateway::budget::Budget;
use crate::gateway::message::{self, Rejection, Request, Response};
use crate::support::error::ErrorKind;

const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";
const MAX_BATCH_BYTES: usize = MIB / 4;
const MAX_REDIRECTS: usize = 3;

#[derive(Deserialize)]
struct Batch {
    operation: String,
    objects: Vec<Object>,
}

#[derive(Serialize, Deserialize)]
struct Object {
    oid: String,
    size: u64,
}

/// `path` is what follows `info/lfs/`.
pub async fn serve(
    remote: &Remote,
    may_upload: bool,
    path: &str,
    request: Request,
    budget: &Budget,
) -> Result<Response, Rejection> {
    let unknown = || Rejection::new(StatusCode::NOT_FOUND, "the gateway serves only the objects of Git LFS");
    if (request.method(), path) == (&Method::POST, "objects/batch") {
        return answer_batch(may_upload, request, budget).await;
    }
    let (oid, size) = path.strip_prefix("objects/").and_then(|rest| rest.split_once('/')).ok_or_else(unknown)?;
    let object = Object { oid: oid.to_owned(), size: size.parse().map_err(|_| unknown())? };
    match *request.method() {
        _ if !object.is_valid() => Err(unknown()),
        Method::GET => pass_back(download(remote, &object).await),
        Method::PUT if may_upload => {
            upload(remote, &object, request).await.map_err(|error| rejection(&error))?;
            Ok(message::empty(StatusCode::OK))
        }
        _ => Err(only_fetches()),
    }
}

impl Object {
    fn is_valid(&self) -> bool {
        self.oid.len() == 64 && self.oid.bytes().all(|digit| digit.is_ascii_hexdigit())
    }
}

async fn answer_batch(may_upload: bool, request: Request, budget: &Budget) -> Result<Response, Rejection> {
    let gateway =
        format!("http://{:.64}", request.headers().get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default());
    let batch = serde_json::from_slice::<Batch>(&budget.read(request.into_body(), MAX_BATCH_BYTES).await?).ok();
    let Some(Batch { operation, objects }) = batch.filter(|batch| batch.objects.iter().all(Object::is_valid)) else {
        return Err(Rejection::new(StatusCode::BAD_REQUEST, "this is not a batch request of Git LFS"));
    };
    if operation != "download" && !(operation == "upload" && may_upload) {
        return Ok(message::whole(
            StatusCode::FORBIDDEN,
            MEDIA_TYPE,
            json!({ "message": only_fetches().message }).to_string(),
        ));
    }
    let link = |Object { oid, size }| {
        let href = format!("{gateway}{GIT}/info/lfs/objects/{oid}/{size}");
        json!({ "oid": oid, "size": size, "authenticated": true, "actions": { &operation: { "href": href } } })
    };
    let answer = json!({ "transfer": "basic", "objects": objects.into_iter().map(link).collect::<Vec<_>>() });
    Ok(message::whole(StatusCode::OK, MEDIA_TYPE, answer.to_string()))
}

async fn download(remote: &Remote, object: &Object) -> Result<reqwest::Response, RemoteError> {
    let actions = ask(remote, "download", object).await?;
    let mut answer = send(remote, act(remote, Method::GET, &actions["download"]).await?).await?;
    for _ in 0..MAX_REDIRECTS {
        let location = answer.headers().get(LOCATION).filter(|_| answer.status().is_redirection());
        let Some(next) = location.and_then(|location| answer.url().join(location.to_str().ok()?).ok()) else { break };
        answer = send(remote, act(remote, Method::GET, &json!({ "href": next.as_str() })).await?).await?;
    }
    require_success(remote, answer)
}

async fn upload(remote: &Remote, object: &Object, request: Request) -> Result<(), RemoteError> {
    let (actions, mut body) = (ask(remote, "upload", object).await?, request.into_body());
    if actions["upload"].is_null() {
        // The host has it already.
        while let Some(Ok(_)) = body.frame().await {}
        return Ok(());
    }
    let mut put = act(remote, Method::PUT, &actions["upload"]).await?;
    if actions["upload"]["header"]["Transfer-Encoding"] != "chunked" {
        put = put.header(CONTENT_LENGTH, object.size);
    }
    require_success(remote, send(remote, put.body(reqwest::Body::wrap_stream(body.into_data_stream()))).await?)?;
    if !actions["verify"].is_null() {
        let verify = with_json(act(remote, Method::POST, &actions["verify"]).await?, &json!(object));
        require_success(remote, send(remote, verify).await?)?;
    }
    Ok(())
}

/// Asks the host how to transfer one object, and returns its actions.
async fn ask(remote: &Remote, operation: &str, object: &Object) -> Result<Value, RemoteError> {
    let url = format!("{}/{}.git/info/lfs/objects/batch", remote.location.origin(), remote.location.path());
    let batch = json!({ "operation": operation, "transfers": ["basic"], "objects": [object] });
    let answer = remote.send(|| with_json(remote.client.post(&url), &batch)).await?;
    let read = message::read_start(reqwest::Body::from(answer), MAX_BATCH_BYTES).await;
    let (bytes, _) = read.map_err(|error| remote.unreachable(error.without_url()))?;
    let answer: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    let found = &answer["objects"][0];
    if found.is_null() || !found["error"].is_null() {
        let code = found["error"]["code"].as_u64().map(|code| format!(" ({code})")).unwrap_or_default();
        return Err(RemoteErrorKind::Invalid
            .because(format!("{} refused to {operation} the LFS object {}{code}", remote.location, object.oid)));
    }
    Ok(found["actions"].clone())
}

/// The request that an action describes. The token goes only to the repository's own host.
async fn act(remote: &Remote, method: Method, action: &Value) -> Result<RequestBuilder, RemoteError> {
    let url = Url::parse(action["href"].as_str().unwrap_or_default()).ok();
    let url = url.filter(|url| url.scheme() == "https" || remote.location.is_loopback());
    let url = url.ok_or_else(|| {
        RemoteErrorKind::Invalid.because(format!("{} gave no HTTPS link for an LFS object", remote.location))
    })?;
    let header = |(name, value): (&String, &Value)| {
        Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value.as_str()?).ok()?))
    };
    let given: HeaderMap = action["header"].as_object().into_iter().flatten().filter_map(header).collect();
    let mut headers = message::pass_on(&given, |name, _| !["content-length", "content-type", "accept"].contains(&name));
    if method == Method::PUT {
        headers.insert(
            CONTENT_TYPE,
            given.get(CONTENT_TYPE).cloned().unwrap_or(HeaderValue::from_static("application/octet-stream")),
        );
    }
    if !headers.contains_key(AUTHORIZATION) && url.origin().ascii_serialization() == remote.location.origin() {
        headers
            .extend(remote.token().await?.and_then(|token| Some((AUTHORIZATION, token.header(basic_authorization)?))));
    }
    Ok(remote.client.request(method, url).headers(headers))
}

fn with_json(request: RequestBuilder, body: &Value) -> RequestBuilder {
    // Some hosts route by the name of the client.
    request
        .header(USER_AGENT, "git-lfs/cairn")
        .header(ACCEPT, MEDIA_TYPE)
        .header(CONTENT_TYPE, MEDIA_TYPE)
        .body(body.to_string())
}

async fn send(remote: &Remote, request: RequestBuilder) -> Result<reqwest::Response, RemoteError> {
    request.send().await.map_err(|error| remote.unreachable(error.without_url()))
}

fn require_success(remote: &Remote, answer: reqwest::Response) -> Result<reqwest::Response, RemoteError> {
    match answer.status() {
        status if status.is_success() => Ok(answer),
        status => Err(remote.unreachable(format!("its LFS storage answered {status}"))),
    }
}
