//! Lets a sandbox fetch from its session's repository. Every other git request, such as a push, is refused.

mod error;
mod refs;
mod remote;

use cairn_shared::Failure;
use cairn_shared::gateway::GIT;
use cairn_shared::limits::MIB;
pub use error::{RemoteError, RemoteErrorKind};
use http::{Method, StatusCode};
pub use remote::Remote;

use super::budget::Budget;
use super::message;
use super::message::{Rejection, Request, Response};

const MAX_REQUEST_BYTES: usize = 10 * MIB;
const REQUEST_HEADERS: [&str; 5] = ["accept", "content-encoding", "content-type", "git-protocol", "user-agent"];
const RESPONSE_HEADERS: [&str; 2] = ["content-encoding", "content-type"];

/// Forwards one of the two requests of a git fetch. The upstream URL is built here, never from the sandbox's path.
pub async fn forward(remote: &Remote, request: Request, budget: &Budget) -> Result<Response, Rejection> {
    let (head, body) = request.into_parts();
    let headers = message::pass_on(&head.headers, |name, _| REQUEST_HEADERS.contains(&name));
    let path = head.uri.path().strip_prefix(GIT).unwrap_or_default();
    let path = path.strip_prefix(".git").unwrap_or(path).trim_start_matches('/');
    let answer = match (&head.method, path, head.uri.query()) {
        (&Method::GET, "info/refs", Some("service=git-upload-pack")) => remote.advertise(headers).await,
        (&Method::POST, "git-upload-pack", None) => {
            remote.upload_pack(headers, budget.read(body, MAX_REQUEST_BYTES).await?).await
        }
        _ => {
            let message = "the sandbox can fetch from the session's repository, but cannot push or do anything else";
            return Err(Rejection::new(StatusCode::FORBIDDEN, message));
        }
    };
    let answer = answer.map_err(|error| rejection(&error))?;
    let headers = message::pass_on(answer.headers(), |name, _| RESPONSE_HEADERS.contains(&name));
    Ok(message::streamed(StatusCode::OK, headers, reqwest::Body::from(answer)))
}

/// The HTTP answer for a repository error. It is never 401, which would make git ask for a password.
pub fn rejection(error: &RemoteError) -> Rejection {
    let status = if error.is_transient() { StatusCode::BAD_GATEWAY } else { StatusCode::FORBIDDEN };
    Rejection::new(status, Failure::from(error.clone()).to_string())
}
