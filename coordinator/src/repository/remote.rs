//! One repository on its server. The two requests that a fetch consists of are the only ones that get the token.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use cairn_shared::failure::chain;
use cairn_shared::proto::format::v1::RepositoryPin;
use cairn_shared::{Failure, Reason};
use futures::TryStreamExt;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use reqwest::{Client, RequestBuilder, Response};
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;

use super::refs::{self, Search};
use super::{Location, parse_branch, permit};
use crate::config::Agent;
use crate::secret::{Secret, Secrets};

const DEFAULT_TOKEN_ENV: &str = "GITHUB_READ_TOKEN";
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Remote {
    client: Client,
    location: Location,
    /// The one that the server is known to answer to.
    spelling: OnceLock<Location>,
    token_env: String,
    token: Option<Secret>,
}

impl Remote {
    /// Fails unless the agent may use this repository. `client` must follow no redirects.
    pub fn new(client: Client, location: Location, agent: &Agent, secrets: &Secrets) -> Result<Self, Failure> {
        permit(agent, &location)?;
        let token_env = agent.repository.as_ref().and_then(|settings| settings.token_env.clone());
        let token_env = token_env.unwrap_or_else(|| DEFAULT_TOKEN_ENV.to_owned());
        Ok(Self { client, location, spelling: OnceLock::new(), token: secrets.get(&token_env), token_env })
    }

    pub async fn advertise(&self, headers: HeaderMap) -> Result<Response, Failure> {
        self.ask(|url| self.client.get(format!("{url}/info/refs?service=git-upload-pack")).headers(headers.clone()))
            .await
    }

    pub async fn upload_pack(&self, headers: HeaderMap, body: Bytes) -> Result<Response, Failure> {
        self.ask(|url| self.client.post(format!("{url}/git-upload-pack")).headers(headers.clone()).body(body.clone()))
            .await
    }

    /// Fills in the branch and the commit. The pin has the spelling of the URL that the server answers to.
    pub async fn resolve(&self, wanted: &RepositoryPin) -> Result<RepositoryPin, Failure> {
        let outcome = tokio::time::timeout(PATIENCE, self.pin(wanted)).await;
        outcome.unwrap_or_else(|_| Err(self.unreachable("it did not answer within a minute")))
    }

    async fn pin(&self, wanted: &RepositoryPin) -> Result<RepositoryPin, Failure> {
        let mut advertisement = reader(self.advertise(HeaderMap::new()).await?);
        let search =
            refs::find_branch(&mut advertisement, &wanted.branch).await.map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => {
                    self.invalid("is not a repository served by git's smart HTTP; check the URL")
                }
                _ => self.unreachable(&chain(&error)),
            })?;
        let url = self.spelling.get().unwrap_or(&self.location).to_string();
        match search {
            Search::Found { branch, commit } if wanted.commit.is_empty() => {
                Ok(RepositoryPin { url, branch: parse_branch(&branch)?.unwrap_or_default(), commit })
            }
            Search::Missing { others } if wanted.commit.is_empty() || !wanted.branch.is_empty() => {
                Err(self.no_branch(&wanted.branch, &others))
            }
            _ => self.find_commit(&wanted.commit).await.map(|()| RepositoryPin { url, ..wanted.clone() }),
        }
    }

    /// A server that is too old to understand the question passes here, and the checkout finds out.
    async fn find_commit(&self, commit: &str) -> Result<(), Failure> {
        let headers = HeaderMap::from_iter([
            (CONTENT_TYPE, HeaderValue::from_static("application/x-git-upload-pack-request")),
            (HeaderName::from_static("git-protocol"), HeaderValue::from_static("version=2")),
        ]);
        let Ok(answer) = self.upload_pack(headers, refs::empty_fetch(commit).into()).await else { return Ok(()) };
        if refs::is_refusal(&mut reader(answer)).await {
            let message = format!("{} has no commit {commit}; check the id, and that it was pushed", self.location);
            return Err(Reason::CommitNotFound.because(message));
        }
        Ok(())
    }

    /// Tries the URL with and without `.git`, until the server has answered to one of them.
    async fn ask(&self, request: impl Fn(&Location) -> RequestBuilder) -> Result<Response, Failure> {
        if let Some(spelling) = self.spelling.get() {
            return self.send(request(spelling)).await;
        }
        let (spelling, response) = match self.send(request(&self.location)).await {
            Err(first) if first.reason == Reason::RepositoryInvalid => {
                let other = self.location.respelt();
                let second = self.send(request(&other)).await;
                (other, second.map_err(|second| if second.reason == first.reason { first } else { second })?)
            }
            first => (self.location.clone(), first?),
        };
        self.spelling.get_or_init(|| spelling);
        Ok(response)
    }

    /// Nothing of a refusal is passed on but its status, since a server may quote what it was sent.
    async fn send(&self, mut request: RequestBuilder) -> Result<Response, Failure> {
        if let Some(authorization) = self.token.as_ref().and_then(|token| token.header(basic_authorization)) {
            request = request.header(AUTHORIZATION, authorization);
        }
        let response = request.send().await.map_err(|error| self.unreachable(&chain(&error.without_url())))?;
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
            status => Err(self.unreachable(&format!("it answered {status}"))),
        }
    }

    fn no_branch(&self, wanted: &str, others: &[String]) -> Failure {
        let missing = if wanted.is_empty() { "default branch".to_owned() } else { format!("branch {wanted:?}") };
        let remedy = match others {
            [] => "it is empty, so push a commit first".to_owned(),
            _ => format!("choose one that it has, such as {}", others.join(", ")),
        };
        Reason::BranchNotFound.because(format!("{} has no {missing}; {remedy}", self.location))
    }

    fn denied(&self) -> Failure {
        let cause = if self.token.is_some() { "rejected the token" } else { "needs a token" };
        Reason::RepositoryDenied.because(format!("{} {cause}; {}", self.location, self.token_remedy()))
    }

    fn token_remedy(&self) -> String {
        match self.token_env.as_str() {
            "" => "name a variable in the agent's repository.token_env".to_owned(),
            variable => format!("set {variable}, where `cairn serve` runs, to a token that can read it"),
        }
    }

    fn invalid(&self, fault: &str) -> Failure {
        Reason::RepositoryInvalid.because(format!("{} {fault}", self.location))
    }

    fn unreachable(&self, cause: &str) -> Failure {
        Reason::RepositoryUnreachable
            .because(format!("cannot reach {} ({cause}); check the URL and the coordinator's network", self.location))
    }
}

/// Most servers ignore the user's name. For the others, the variable can hold `user:token`.
fn basic_authorization(token: &str) -> String {
    let user = if token.contains(':') { "" } else { "x-access-token:" };
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}{token}")))
}

fn reader(response: Response) -> impl AsyncRead + Unpin {
    StreamReader::new(Box::pin(response.bytes_stream().map_err(|error| io::Error::other(error.without_url()))))
}
