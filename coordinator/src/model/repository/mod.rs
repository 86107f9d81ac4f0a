//! Which repository a session works on, and at which commit.

mod url;

use cairn_shared::{Failure, Reason};
use serde::{Deserialize, Serialize};

pub use self::url::{GITHUB, RepositoryUrl, UrlPattern, is_loopback};

/// A repository's URL, a branch and a commit. Until the remote has been asked, the branch and the commit may be empty.
pub type Revision = cairn_shared::format::RepositoryPin;

/// The repositories that an agent may use. The default allows none.
#[derive(Clone, Debug, Default)]
pub struct RepositoryPolicy {
    /// The agent's default repository, both as it was written in the configuration and as it was parsed.
    pub own: Option<(String, RepositoryUrl)>,
    pub branch: Option<String>,
    /// Other repositories that a submission may choose.
    pub allowed: Vec<UrlPattern>,
    pub token_env: Option<String>,
    /// The variable with the token that publishes.
    pub write_token_env: Option<String>,
    /// It takes the place of both tokens.
    pub github_app: Option<GitHubApp>,
    /// How many commits to fetch. 0 fetches all, and the default is 1.
    pub depth: Option<u32>,
}

/// The variable with the token for fetching, if the agent names none.
pub const DEFAULT_TOKEN_ENV: &str = "GITHUB_READ_TOKEN";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GitHubApp {
    pub id: u64,
    /// The variable with its private key, in PEM.
    pub key_env: String,
}

/// What a submission says about the repository, as it was sent. An empty field leaves the choice to the agent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RepositoryRequest {
    pub url: String,
    pub branch: String,
    pub commit: String,
}

impl RepositoryPolicy {
    /// The revision that a run works on. If the session already has one, the request must agree with it.
    pub fn choose(
        &self,
        asked: Option<&RepositoryRequest>,
        current: Option<&Revision>,
    ) -> Result<Option<Revision>, Failure> {
        let asked = asked.map(Choice::parse).transpose()?.unwrap_or_default();
        match current {
            Some(revision) => asked.agree_with(revision).map(|()| Some(revision.clone())),
            None => asked.complete(self),
        }
    }

    /// Whether a host other than github.com may be sent the default token, which is meant for GitHub.
    pub fn lends_default_token(&self) -> bool {
        let mut origins =
            self.own.iter().map(|(_, own)| own.origin()).chain(self.allowed.iter().map(UrlPattern::origin));
        self.token_env.is_none() && self.github_app.is_none() && origins.any(|origin| origin != GITHUB)
    }

    pub fn permit_url(&self, url: &str) -> Result<(), Failure> {
        self.permit(&RepositoryUrl::parse(url)?)
    }

    /// Fails unless the configuration allows the agent this repository. No other repository is ever sent the token.
    pub fn permit(&self, location: &RepositoryUrl) -> Result<(), Failure> {
        let is_own = self.own.as_ref().is_some_and(|(_, own)| own.is_same_repository(location));
        if is_own || self.allowed.iter().any(|pattern| pattern.admits(location)) {
            return Ok(());
        }
        Err(Reason::RepositoryNotAllowed
            .because(format!("this agent may not use {location}; add it to the agent's repository.allow_urls")))
    }
}

impl RepositoryRequest {
    /// The revision of a checkout that was made elsewhere, which no remote is asked about. `None` if it has no URL.
    pub fn as_given(&self) -> Result<Option<Revision>, Failure> {
        let Choice { location, branch, commit } = Choice::parse(self)?;
        let (branch, commit) = (branch.unwrap_or_default(), commit.unwrap_or_default());
        Ok(location.map(|location| Revision { url: location.to_string(), branch, commit }))
    }
}

/// A [`RepositoryRequest`] whose fields have been checked.
#[derive(Default)]
struct Choice {
    location: Option<RepositoryUrl>,
    branch: Option<String>,
    commit: Option<String>,
}

impl Choice {
    fn parse(asked: &RepositoryRequest) -> Result<Self, Failure> {
        Ok(Self {
            location: Some(asked.url.trim()).filter(|url| !url.is_empty()).map(RepositoryUrl::parse).transpose()?,
            branch: parse_branch(&asked.branch)?,
            commit: parse_commit(&asked.commit)?,
        })
    }

    fn agree_with(&self, revision: &Revision) -> Result<(), Failure> {
        let current = RepositoryUrl::parse(&revision.url)?;
        if self.location.as_ref().is_none_or(|location| location.is_same_repository(&current))
            && self.branch.as_ref().is_none_or(|branch| *branch == revision.branch)
            && self.commit.as_ref().is_none_or(|commit| *commit == revision.commit)
        {
            return Ok(());
        }
        let branch = if revision.branch.is_empty() { String::new() } else { format!(", branch {}", revision.branch) };
        Err(Reason::RepositoryPinned.because(format!(
            "the session already uses {current}{branch}, commit {}; leave the repository out, or start a new session",
            revision.commit
        )))
    }

    /// Makes a revision for a session that has none, taking what the request left out from the agent's settings.
    fn complete(self, policy: &RepositoryPolicy) -> Result<Option<Revision>, Failure> {
        let own = policy.own.as_ref().map(|(_, url)| url);
        let Some(location) = self.location.or_else(|| own.cloned()) else {
            if self.branch.is_none() && self.commit.is_none() {
                return Ok(None);
            }
            return Err(Reason::RepositoryInvalid
                .because("a branch or commit was given, but this agent has no repository; give a URL as well"));
        };
        policy.permit(&location)?;
        // The agent's branch says nothing about another repository, or about a commit that was asked for.
        let inherits_branch = self.commit.is_none() && own.is_none_or(|own| own.is_same_repository(&location));
        let own_branch = policy.branch.clone().filter(|_| inherits_branch);
        Ok(Some(Revision {
            url: location.to_string(),
            branch: self.branch.or(own_branch).unwrap_or_default(),
            commit: self.commit.unwrap_or_default(),
        }))
    }
}

/// Checks a branch's name by the rules of `git check-ref-format --branch`. Empty text gives `None`.
pub fn parse_branch(text: &str) -> Result<Option<String>, Failure> {
    let name = text.trim();
    if name.is_empty() {
        return Ok(None);
    }
    let name = name.strip_prefix("refs/heads/").unwrap_or(name);
    let is_valid = name.len() <= 255
        && !name.starts_with('-')
        && !name.ends_with('.')
        && !["@", "HEAD"].contains(&name)
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock"));
    if !is_valid {
        return Err(Reason::RepositoryInvalid.because(format!("git does not allow a branch named {name:.300?}")));
    }
    Ok(Some(name.to_owned()))
}

fn parse_commit(text: &str) -> Result<Option<String>, Failure> {
    match text.trim() {
        "" => Ok(None),
        id if is_object_id(id) => Ok(Some(id.to_ascii_lowercase())),
        _ => Err(Reason::RepositoryInvalid
            .because("a commit must be given by its full id of 40 hexadecimal digits; `git rev-parse` prints it")),
    }
}

pub fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
