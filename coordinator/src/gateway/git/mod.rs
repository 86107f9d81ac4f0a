//! Lets a sandbox fetch from its session's repository. Only a visit that publishes can push, and only what its permit says.

mod credential;
mod error;
mod github_app;
mod lfs;
mod push;
mod refs;
mod remote;

use cairn_shared::Failure;
use cairn_shared::gateway::GIT;
use cairn_shared::limits::MIB;
pub use credential::Rights;
pub use error::{RemoteError, RemoteErrorKind};
pub use github_app::AppTokens;
use http::{HeaderMap, Method, StatusCode};
pub use push::PushPermit;
pub use refs::Branches;
pub use remote::Remote;

use super::budget::Budget;
use super::message;
use super::message::{Rejection, Request, Response};

const MAX_REQUEST_BYTES: usize = 10 * MIB;
const REQUEST_HEADERS: [&str; 5] = ["accept", "content-encoding", "content-type", "git-protocol", "user-agent"];
const RESPONSE_HEADERS: [&str; 3] = ["content-encoding", "content-length", "content-type"];

/// Forwards one request of a fetch or a push. The upstream URL is built here, never from the sandbox's path.
pub async fn forward(
    remote: &Remote,
    permit: Option<&PushPermit>,
    request: Request,
    budget: &Budget,
) -> Result<Response, Rejection> {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let headers = message::pass_on(request.headers(), |name, _| REQUEST_HEADERS.contains(&name));
    let path = uri.path().strip_prefix(GIT).unwrap_or_default();
    let path = path.strip_prefix(".git").unwrap_or(path).trim_start_matches('/');
    if let Some(rest) = path.strip_prefix("info/lfs/") {
        return lfs::serve(remote, permit.is_some(), rest, request, budget).await;
    }
    let answer = match (method, path, uri.query(), permit) {
        (Method::GET, "info/refs", Some("service=git-upload-pack"), _) => {
            remote.advertise("git-upload-pack", headers).await
        }
        (Method::POST, "git-upload-pack", None, _) => {
            remote.upload_pack(headers, budget.read(request.into_body(), MAX_REQUEST_BYTES).await?).await
        }
        (Method::GET, "info/refs", Some("service=git-receive-pack"), Some(_)) => {
            remote.advertise("git-receive-pack", HeaderMap::new()).await
        }
        (Method::POST, "git-receive-pack", None, Some(permit)) => return push::forward(remote, permit, request).await,
        _ => return Err(only_fetches()),
    };
    pass_back(answer)
}

fn pass_back(answer: Result<reqwest::Response, RemoteError>) -> Result<Response, Rejection> {
    let answer = answer.map_err(|error| rejection(&error))?;
    let headers = message::pass_on(answer.headers(), |name, _| RESPONSE_HEADERS.contains(&name));
    Ok(message::streamed(StatusCode::OK, headers, reqwest::Body::from(answer)))
}

fn only_fetches() -> Rejection {
    let message = "the sandbox can fetch from the session's repository, but cannot push or do anything else; \
                   leave the work in the workspace, and a person will publish it";
    Rejection::new(StatusCode::FORBIDDEN, message)
}

/// The HTTP answer for a repository error. It is never 401, which would make git ask for a password.
pub fn rejection(error: &RemoteError) -> Rejection {
    let status = if error.is_transient() { StatusCode::BAD_GATEWAY } else { StatusCode::FORBIDDEN };
    Rejection::new(status, Failure::from(error.clone()).to_string())
}
