//! An HTTP client for one git repository, which adds the credential.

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

use super::credential::{Credential, Rights};
use super::refs;
use super::refs::{Branches, Search};
use crate::gateway::{Gateway, RemoteError, RemoteErrorKind};
use crate::model::repository::{RepositoryPolicy, RepositoryUrl, Revision, parse_branch};
use crate::support::error::ErrorKind;
use crate::support::secret::Secret;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Remote {
    pub(in crate::gateway) client: Client,
    pub(in crate::gateway) location: RepositoryUrl,
    /// The form of `location`, with or without `.git`, that the server has answered to.
    spelling: OnceLock<RepositoryUrl>,
    credential: Credential,
}

impl Remote {
    /// Fails unless `policy` allows this repository.
    pub(in crate::gateway) fn new(
        url: &str,
        policy: &RepositoryPolicy,
        rights: Rights,
        gateway: &Gateway,
    ) -> Result<Self, RemoteError> {
        let location =
            RepositoryUrl::parse(url).map_err(|failure| RemoteErrorKind::Invalid.because(failure.message))?;
        policy.permit(&location).map_err(|failure| RemoteErrorKind::NotAllowed.because(failure.message))?;
        let credential = Credential::new(&location, policy, rights, gateway)?;
        Ok(Self {
            client: gateway.clients.choose(location.is_loopback()),
            location,
            spelling: OnceLock::new(),
            credential,
        })
    }

    pub(super) async fn advertise(&self, service: &str, headers: HeaderMap) -> Result<Response, RemoteError> {
        self.send_to_either_url(|url| {
            self.client.get(format!("{url}/info/refs?service={service}")).headers(headers.clone())
        })
        .await
    }

    /// The body streams, so it is sent once, to the spelling that an earlier request found.
    pub(super) async fn receive_pack(&self, body: reqwest::Body) -> Result<Response, RemoteError> {
        let url = format!("{}/git-receive-pack", self.spelling.get().unwrap_or(&self.location));
        let request = self.client.post(url).header(CONTENT_TYPE, "application/x-git-receive-pack-request").body(body);
        self.send_with(request, self.token().await?).await
    }

    /// The default branch, and the commits of those among `wanted` that exist.
    pub async fn branches(&self, wanted: &[&str]) -> Result<Branches, RemoteError> {
        let list = async {
            let mut advertisement = reader(self.advertise("git-upload-pack", HeaderMap::new()).await?);
            refs::list_branches(&mut advertisement, wanted).await.map_err(|error| self.unreadable(error))
        };
        let listed = tokio::time::timeout(RESOLVE_TIMEOUT, list).await;
        listed.unwrap_or_else(|_| Err(self.unreachable("it did not answer within a minute")))
    }

    pub(in crate::gateway) async fn token(&self) -> Result<Option<Secret>, RemoteError> {
        self.credential.token(&self.client, &self.location).await
    }

    pub(super) async fn upload_pack(&self, headers: HeaderMap, body: Bytes) -> Result<Response, RemoteError> {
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
        let mut advertisement = reader(self.advertise("git-upload-pack", HeaderMap::new()).await?);
        let search =
            refs::find_branch(&mut advertisement, &wanted.branch).await.map_err(|error| self.unreadable(error))?;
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
            return self.send(|| request(spelling)).await;
        }
        let (spelling, response) = match self.send(|| request(&self.location)).await {
            Err(first) if first.kind == RemoteErrorKind::Invalid => {
                let other = self.location.with_other_suffix();
                let second = self.send(|| request(&other)).await;
                (other, second.map_err(|second| if second.kind == first.kind { first } else { second })?)
            }
            first => (self.location.clone(), first?),
        };
        self.spelling.get_or_init(|| spelling);
        Ok(response)
    }

    /// Sends a request, and again with the token if that was held back and the server wants one.
    pub(super) async fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<Response, RemoteError> {
        let token = self.token().await?;
        let had_token = token.is_some();
        match self.send_with(request(), token).await {
            Err(error) if !had_token && !error.is_transient() && self.credential.release() => {
                self.send_with(request(), self.token().await?).await
            }
            sent => sent,
        }
    }

    /// An error's body is never passed on, since it could quote the token.
    async fn send_with(&self, mut request: RequestBuilder, token: Option<Secret>) -> Result<Response, RemoteError> {
        if let Some(authorization) = token.as_ref().and_then(|token| token.header(basic_authorization)) {
            request = request.header(AUTHORIZATION, authorization);
        }
        let response = request.send().await.map_err(|error| self.unreachable(error.without_url()))?;
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(self.denied(token.is_some())),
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

    fn denied(&self, had_token: bool) -> RemoteError {
        let cause = if had_token { "rejected the token" } else { "needs a token" };
        RemoteErrorKind::Denied.because(format!("{} {cause}; {}", self.location, self.token_remedy()))
    }

    pub(in crate::gateway) fn token_remedy(&self) -> String {
        self.credential.remedy()
    }

    fn unreadable(&self, error: io::Error) -> RemoteError {
        match error.kind() {
            io::ErrorKind::InvalidData => self.invalid("is not a repository served by git's smart HTTP; check the URL"),
            _ => self.unreachable(error),
        }
    }

    fn invalid(&self, fault: &str) -> RemoteError {
        RemoteErrorKind::Invalid.because(format!("{} {fault}", self.location))
    }

    pub(super) fn unreachable(&self, cause: impl Into<Box<dyn Error + Send + Sync>>) -> RemoteError {
        RemoteError::unreachable(&self.location, cause.into())
    }
}

/// The `Authorization` value for a token. Most servers ignore the user name. For others, `token` can be `user:token`.
pub(super) fn basic_authorization(token: &str) -> String {
    let user = if token.contains(':') { "" } else { "x-access-token:" };
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}{token}")))
}

fn reader(response: Response) -> impl AsyncRead + Unpin {
    StreamReader::new(Box::pin(response.bytes_stream().map_err(|error| io::Error::other(error.without_url()))))
}
