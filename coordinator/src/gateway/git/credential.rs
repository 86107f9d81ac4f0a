//! Chooses the credential for what is asked of a repository.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use reqwest::Client;

use super::{AppTokens, RemoteError, RemoteErrorKind};
use crate::gateway::Gateway;
use crate::model::repository::{DEFAULT_TOKEN_ENV, GITHUB, RepositoryPolicy, RepositoryUrl};
use crate::support::error::ErrorKind;
use crate::support::secret::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rights {
    Fetch,
    Push,
    OpenPullRequests,
    ReadReviews,
}

pub struct Credential {
    source: Source,
    rights: Rights,
    /// The default token is meant for GitHub. Another host gets it only after refusing a request that had none.
    is_held_back: AtomicBool,
}

enum Source {
    /// `variable` is empty if the agent wants no token.
    Token {
        variable: String,
        token: Option<Secret>,
    },
    App {
        id: u64,
        key: Secret,
        tokens: Arc<AppTokens>,
    },
}

impl Credential {
    pub fn new(
        location: &RepositoryUrl,
        policy: &RepositoryPolicy,
        rights: Rights,
        gateway: &Gateway,
    ) -> Result<Self, RemoteError> {
        let required = |variable: &str| {
            let message = format!("{variable} is not set; give it to the server, for {location}");
            gateway.secrets().get(variable).ok_or_else(|| RemoteErrorKind::Denied.because(message))
        };
        let source = match (&policy.github_app, policy.write_token_env.as_deref().filter(|name| !name.is_empty())) {
            (Some(app), _) => {
                Source::App { id: app.id, key: required(&app.key_env)?, tokens: gateway.app_tokens.clone() }
            }
            _ if rights == Rights::Fetch => {
                let variable = policy.token_env.clone().unwrap_or_else(|| DEFAULT_TOKEN_ENV.to_owned());
                Source::Token { token: gateway.secrets().get(&variable), variable }
            }
            (None, Some(variable)) => Source::Token { variable: variable.to_owned(), token: Some(required(variable)?) },
            (None, None) => {
                return Err(RemoteErrorKind::Denied.because(format!(
                    "this agent cannot publish to {location}; set its repository.write_token_env or repository.github_app"
                )));
            }
        };
        let is_default = matches!(source, Source::Token { token: Some(_), .. })
            && rights == Rights::Fetch
            && policy.token_env.is_none();
        Ok(Self { source, rights, is_held_back: (is_default && location.origin() != GITHUB).into() })
    }

    pub async fn token(&self, client: &Client, location: &RepositoryUrl) -> Result<Option<Secret>, RemoteError> {
        match &self.source {
            Source::Token { token, .. } => Ok(token.clone().filter(|_| !self.is_held_back.load(Ordering::Relaxed))),
            Source::App { id, key, tokens } => tokens.get(client, *id, key, location, self.rights).await.map(Some),
        }
    }

    /// Stops holding the token back. Returns whether there is one to send.
    pub fn release(&self) -> bool {
        self.is_held_back.store(false, Ordering::Relaxed);
        !matches!(self.source, Source::Token { token: None, .. })
    }

    /// What to do when the host refuses.
    pub fn remedy(&self) -> String {
        let verb = match self.rights {
            Rights::Fetch => "read it",
            Rights::Push => "push to it",
            Rights::OpenPullRequests => "open its pull requests",
            Rights::ReadReviews => "read its pull requests and checks",
        };
        match &self.source {
            Source::Token { variable, .. } if variable.is_empty() => {
                "name a variable in the agent's repository.token_env".to_owned()
            }
            Source::Token { variable, .. } => {
                format!("set {variable} in the server's environment to a token that can {verb}")
            }
            Source::App { id, .. } => format!("let the GitHub App {id} {verb}"),
        }
    }
}
