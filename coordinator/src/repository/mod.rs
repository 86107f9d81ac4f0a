//! Which repository a session works on, and the commit that it is pinned to.

mod location;
mod refs;
mod remote;

use cairn_shared::proto::format::v1::RepositoryPin;
use cairn_shared::proto::v1;
use cairn_shared::{Failure, Reason};

use self::location::Pattern;
pub use self::location::{Location, is_loopback};
pub use self::remote::Remote;
use crate::config::Agent;

/// The session's pin, or else what to pin, in which the branch and the commit may still be empty.
pub fn choose(
    agent: &Agent,
    asked: Option<&v1::Repository>,
    pinned: Option<&RepositoryPin>,
) -> Result<Option<RepositoryPin>, Failure> {
    let asked = asked.map(Choice::parse).transpose()?.unwrap_or_default();
    match pinned {
        Some(pin) => asked.agree_with(pin).map(|()| Some(pin.clone())),
        None => asked.complete(agent),
    }
}

/// Passes if the operator gave the agent this repository, by `url` or by `allow_urls`. Only then may it get the token.
pub fn permit(agent: &Agent, location: &Location) -> Result<(), Failure> {
    let patterns = agent.repository.iter().flat_map(|settings| &settings.allow_urls);
    let is_listed = patterns.filter_map(|pattern| Pattern::parse(pattern).ok()).any(|pattern| pattern.admits(location));
    if is_listed || own_location(agent)?.is_some_and(|own| own.is_same_repository(location)) {
        return Ok(());
    }
    Err(Reason::RepositoryNotAllowed
        .because(format!("this agent may not use {location}; add it to the agent's repository.allow_urls")))
}

/// Checks an agent's `repository`, and says what is wrong with it.
pub fn validate(agent: &Agent) -> Result<(), String> {
    let Some(settings) = &agent.repository else { return Ok(()) };
    if settings.url.is_none() && settings.allow_urls.is_empty() {
        return Err("needs a url, or allow_urls for sessions to choose from".to_owned());
    }
    own_location(agent).map_err(|failure| format!("has a bad url: {}", failure.message))?;
    for pattern in &settings.allow_urls {
        Pattern::parse(pattern).map_err(|failure| format!("has a bad entry in allow_urls: {}", failure.message))?;
    }
    parse_branch(settings.branch.as_deref().unwrap_or_default())
        .map_err(|failure| format!("has a bad branch: {}", failure.message))?;
    match settings.token_env.as_deref() {
        Some(name) if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') => {
            Err("must have the name of a variable as its token_env".to_owned())
        }
        _ => Ok(()),
    }
}

fn own_location(agent: &Agent) -> Result<Option<Location>, Failure> {
    agent.repository.as_ref().and_then(|settings| settings.url.as_deref()).map(Location::parse).transpose()
}

/// What a request says about the repository.
#[derive(Default)]
struct Choice {
    location: Option<Location>,
    branch: Option<String>,
    commit: Option<String>,
}

impl Choice {
    fn parse(asked: &v1::Repository) -> Result<Self, Failure> {
        Ok(Self {
            location: Some(asked.url.trim()).filter(|url| !url.is_empty()).map(Location::parse).transpose()?,
            branch: parse_branch(&asked.branch)?,
            commit: parse_commit(&asked.commit)?,
        })
    }

    fn agree_with(&self, pin: &RepositoryPin) -> Result<(), Failure> {
        let pinned = Location::parse(&pin.url)?;
        if self.location.as_ref().is_none_or(|location| location.is_same_repository(&pinned))
            && self.branch.as_ref().is_none_or(|branch| *branch == pin.branch)
            && self.commit.as_ref().is_none_or(|commit| *commit == pin.commit)
        {
            return Ok(());
        }
        let branch = if pin.branch.is_empty() { String::new() } else { format!(", branch {}", pin.branch) };
        Err(Reason::RepositoryPinned.because(format!(
            "the session is pinned to {pinned}{branch}, commit {}; leave the repository out, or start a new session",
            pin.commit
        )))
    }

    /// Fills in the agent's settings.
    fn complete(self, agent: &Agent) -> Result<Option<RepositoryPin>, Failure> {
        let own = own_location(agent)?;
        let Some(location) = self.location.or_else(|| own.clone()) else {
            if self.branch.is_none() && self.commit.is_none() {
                return Ok(None);
            }
            return Err(Reason::RepositoryInvalid
                .because("a branch or commit was given, but this agent has no repository; give a URL as well"));
        };
        permit(agent, &location)?;
        // The agent's branch says nothing about another repository, or about a commit that was asked for.
        let inherits_branch = self.commit.is_none() && own.is_none_or(|own| own.is_same_repository(&location));
        let own_branch = agent.repository.as_ref().and_then(|settings| settings.branch.as_deref());
        let own_branch = parse_branch(own_branch.filter(|_| inherits_branch).unwrap_or_default())?;
        Ok(Some(RepositoryPin {
            url: location.to_string(),
            branch: self.branch.or(own_branch).unwrap_or_default(),
            commit: self.commit.unwrap_or_default(),
        }))
    }
}

/// By the rules of `git check-ref-format --branch`. Empty text is no branch.
fn parse_branch(text: &str) -> Result<Option<String>, Failure> {
    let name = text.trim();
    if name.is_empty() {
        return Ok(None);
    }
    let name = name.strip_prefix("refs/heads/").unwrap_or(name);
    let is_sound = name.len() <= 255
        && !name.starts_with('-')
        && !name.ends_with('.')
        && !["@", "HEAD"].contains(&name)
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock"));
    if !is_sound {
        return Err(Reason::RepositoryInvalid.because(format!("git does not allow a branch named {name:.300?}")));
    }
    Ok(Some(name.to_owned()))
}

fn parse_commit(text: &str) -> Result<Option<String>, Failure> {
    match text.trim() {
        "" => Ok(None),
        id if refs::is_object_id(id) => Ok(Some(id.to_ascii_lowercase())),
        _ => Err(Reason::RepositoryInvalid
            .because("a commit must be given by its full id of 40 hexadecimal digits; `git rev-parse` prints it")),
    }
}
