//! An HTTP client for one git repository. It sends the token only with the two requests that make up a fetch.

use std::error::Error;
use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::TryStreamExt;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use reqwest::{Client, RequestBuilder, Response};
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;

use super::refs;
use super::refs::Search;
use crate::gateway::clients::Clients;
use crate::gateway::{RemoteError, RemoteErrorKind};
use crate::model::repository::{RepositoryPolicy, RepositoryUrl, Revision, parse_branch};
use crate::support::error::ErrorKind;
use crate::support::secret::{Secret, Secrets};

const DEFAULT_TOKEN_ENV: &str = "GITHUB_READ_TOKEN";
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Remote {
    client: Client,
    location: RepositoryUrl,
    /// The form of `location`, with or without `.git`, that the server has answered to.
    spelling: OnceLock<RepositoryUrl>,
    token_env: String,
    token: Option<Secret>,
}

impl Remote {
    /// Fails unless `policy` allows this repository.
    pub fn new(
        url: &str,
        policy: &RepositoryPolicy,
        clients: &Clients,
        secrets: &Secrets,
    ) -> Result<Self, RemoteError> {
        let location =
            RepositoryUrl::parse(url).map_err(|failure| RemoteErrorKind::Invalid.because(failure.message))?;
        policy.permit(&location).map_err(|failure| RemoteErrorKind::NotAllowed.because(failure.message))?;
        let token_env = policy.token_env.clone().unwrap_or_else(|| DEFAULT_TOKEN_ENV.to_owned());
        let (client, token) = (clients.choose(location.is_loopback()), secrets.get(&token_env));
        Ok(Self { client, location, spelling: OnceLock::new(), token, token_env })
    }

    pub async fn advertise(&self, headers: HeaderMap) -> Result<Response, RemoteError> {
        self.send_to_either_url(|url| {
            self.client.get(format!("{url}/info/refs?service=git-upload-pack")).headers(headers.clone())
        })
        .await
    }

    pub async fn upload_pack(&self, headers: HeaderMap, body: Bytes) -> Result<Response, RemoteError> {
        self.send_to_either_url(|url| {
            self.client.post(format!("{url}/git-upload-pack")).headers(headers.clone()).body(body.clone())
        })
        .await
    }

    /// Fills in the branch and the commit. The result has the spelling of the URL that the server answers to.
    pub async fn resolve(&self, wanted: &Revision) -> Result<Revision, RemoteError> {
        let outcome = tokio::time::timeout(RESOLVE_TIMEOUT, self.look_up(wanted)).await;
        outcome.unwrap_or_else(|_| Err(self.unreachable("it did not answer within a minute")))
    }

    async fn look_up(&self, wanted: &Revision) -> Result<Revision, RemoteError> {
        let mut advertisement = reader(self.advertise(HeaderMap::new()).await?);
        let search =
            refs::find_branch(&mut advertisement, &wanted.branch).await.map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => {
                    self.invalid("is not a repository served by git's smart HTTP; check the URL")
                }
                _ => self.unreachable(error),
            })?;
        let url = self.spelling.get().unwrap_or(&self.location).to_string();
        match search {
            Search::Found { branch, commit } if wanted.commit.is_empty() => {
                let branch =
                    parse_branch(&branch).map_err(|failure| RemoteErrorKind::Invalid.because(failure.message))?;
                Ok(Revision { url, branch: branch.unwrap_or_default(), commit })
            }
            Search::Missing { others } if wanted.commit.is_empty() || !wanted.branch.is_empty() => {
                Err(self.no_branch(&wanted.branch, &others))
            }
            _ => self.find_commit(&wanted.commit).await.map(|()| Revision { url, ..wanted.clone() }),
        }
    }

    /// Checks that the commit exists. A server without protocol v2 passes, and a missing commit then fails the
    /// checkout.
    async fn find_commit(&self, commit: &str) -> Result<(), RemoteError> {
        let headers = HeaderMap::from_iter([
            (CONTENT_TYPE, HeaderValue::from_static("application/x-git-upload-pack-request")),
            (HeaderName::from_static("git-protocol"), HeaderValue::from_static("version=2")),
        ]);
        let Ok(answer) = self.upload_pack(headers, refs::empty_fetch(commit).into()).await else { return Ok(()) };
        if refs::is_refusal(&mut reader(answer)).await {
            let message = format!("{} has no commit {commit}; check the id, and that it was pushed", self.location);
            return Err(RemoteErrorKind::CommitNotFound.because(message));
        }
        Ok(())
    }

    /// Tries the URL with and without `.git`, until the server has answered to one of them.
    async fn send_to_either_url(
        &self,
        request: impl Fn(&RepositoryUrl) -> RequestBuilder,
    ) -> Result<Response, RemoteError> {
        if let Some(spelling) = self.spelling.get() {
            return self.send(request(spelling)).await;
        }
        let (spelling, response) = match self.send(request(&self.location)).await {
            Err(first) if first.kind == RemoteErrorKind::Invalid => {
                let other = self.location.with_other_suffix();
                let second = self.send(request(&other)).await;
                (other, second.map_err(|second| if second.kind == first.kind { first } else { second })?)
            }
            first => (self.location.clone(), first?),
        };
        self.spelling.get_or_init(|| spelling);
        Ok(response)
    }

    /// Sends a request with the token. An error's body is never passed on, since it could quote the token.
    async fn send(&self, mut request: RequestBuilder) -> Result<Response, RemoteError> {
        if let Some(authorization) = self.token.as_ref().and_then(|token| token.header(basic_authorization)) {
            request = request.header(AUTHORIZATION, authorization);
        }
        let response = request.send().await.map_err(|error| self.unreachable(error.without_url()))?;
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(self.denied()),
            StatusCode::NOT_FOUND => {
                Err(self
                    .invalid(&format!("was not found; check the URL, and if it is private, {}", self.token_remedy())))
            }
            status if status.is_redirection() => {
                Err(self.invalid("redirects elsewhere, where the token may not follow; use the repository's new URL"))
            }
            status => Err(self.unreachable(format!("it answered {status}"))),
        }
    }

    fn no_branch(&self, wanted: &str, others: &[String]) -> RemoteError {
        let missing = if wanted.is_empty() { "default branch".to_owned() } else { format!("branch {wanted:?}") };
        let remedy = match others {
            [] => "it is empty, so push a commit first".to_owned(),
            _ => format!("choose one that it has, such as {}", others.join(", ")),
        };
        RemoteErrorKind::BranchNotFound.because(format!("{} has no {missing}; {remedy}", self.location))
    }

    fn denied(&self) -> RemoteError {
        let cause = if self.token.is_some() { "rejected the token" } else { "needs a token" };
        RemoteErrorKind::Denied.because(format!("{} {cause}; {}", self.location, self.token_remedy()))
    }

    fn token_remedy(&self) -> String {
        match self.token_env.as_str() {
            "" => "name a variable in the agent's repository.token_env".to_owned(),
            variable => format!("set {variable} in the server's environment to a token that can read it"),
        }
    }

    fn invalid(&self, fault: &str) -> RemoteError {
        RemoteErrorKind::Invalid.because(format!("{} {fault}", self.location))
    }

    fn unreachable(&self, cause: impl Into<Box<dyn Error + Send + Sync>>) -> RemoteError {
        RemoteErrorKind::Unreachable
            .because(format!("cannot reach {}", self.location))
            .caused_by(cause)
            .with_remedy("check the URL and the coordinator's network")
    }
}

/// The `Authorization` value for a token. Most servers ignore the user name. For others, `token` can be `user:token`.
fn basic_authorization(token: &str) -> String {
    let user = if token.contains(':') { "" } else { "x-access-token:" };
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}{token}")))
}

fn reader(response: Response) -> impl AsyncRead + Unpin {
    StreamReader::new(Box::pin(response.bytes_stream().map_err(|error| io::Error::other(error.without_url()))))
}
