//! Repository URLs, reduced to one spelling so that comparing them is safe.

use std::fmt;

use cairn_shared::{Failure, Reason};
use globset::{GlobBuilder, GlobMatcher};
use percent_encoding::percent_decode_str;
use url::{Host, Url};

const MAX_URL_BYTES: usize = 2048;
pub const GITHUB: &str = "https://github.com";
/// A user name that is this long, or begins like one of these, is taken for a token.
const TOKEN_LENGTH: usize = 32;
const TOKEN_PREFIXES: [&str; 6] = ["ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-"];

#[derive(Clone, Debug)]
pub struct RepositoryUrl {
    /// Scheme, host and port.
    origin: String,
    /// The path, without a slash at either end or a `.git` suffix. It has passed `is_plain_segment`.
    path: String,
    has_suffix: bool,
    is_loopback: bool,
}

/// An entry of `allow_urls`. Its host is never a wildcard, so the token only goes where the operator has said.
#[derive(Clone, Debug)]
pub struct UrlPattern {
    origin: String,
    path: GlobMatcher,
}

impl RepositoryUrl {
    /// Parses and normalises a URL. Errors never quote `text`, which may contain a password.
    pub fn parse(text: &str) -> Result<Self, Failure> {
        let invalid = |fault: &str| Reason::RepositoryInvalid.because(format!("the repository's URL {fault}"));
        let text = text.trim();
        let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("https://{text}")) };
        let url = url.ok().filter(|url| matches!(url.scheme(), "http" | "https") && text.len() <= MAX_URL_BYTES);
        let url = url.ok_or_else(|| invalid("must look like https://github.com/acme/app; SSH is not supported"))?;
        // A bare user name, as Azure DevOps and Bitbucket put in their URLs, is dropped.
        let user = url.username();
        let is_token = user.len() >= TOKEN_LENGTH || TOKEN_PREFIXES.iter().any(|prefix| user.starts_with(prefix));
        if is_token || url.password().is_some() {
            return Err(invalid("holds credentials; remove them, and name the token's variable in token_env"));
        }
        let is_loopback = is_loopback(&url);
        if url.scheme() == "http" && !is_loopback {
            return Err(invalid("must use https://, unless the server is on loopback"));
        }
        if url.query().is_some() || url.fragment().is_some() {
            return Err(invalid("must not have a ? or a # part; give a branch separately"));
        }
        let whole = url.path().trim_matches('/');
        let path = whole.strip_suffix("/.git").or(whole.strip_suffix(".git")).unwrap_or(whole);
        if text.starts_with(['/', '.', '~']) || !path.split('/').all(is_plain_segment) {
            return Err(invalid("must have a host and a plain path, as in https://github.com/acme/app"));
        }
        let origin = url.origin().ascii_serialization();
        Ok(Self { origin, path: path.to_owned(), has_suffix: path != whole, is_loopback })
    }

    pub fn is_same_repository(&self, other: &Self) -> bool {
        self.origin == other.origin && self.path == other.path
    }

    /// Such as `https://github.com`.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// Such as `acme/app`.
    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn is_loopback(&self) -> bool {
        self.is_loopback
    }

    /// The same URL with its `.git` suffix added or removed. Some servers accept only one of the two forms.
    pub fn with_other_suffix(&self) -> Self {
        Self { has_suffix: !self.has_suffix, ..self.clone() }
    }
}

impl fmt::Display for RepositoryUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}{}", self.origin, self.path, if self.has_suffix { ".git" } else { "" })
    }
}

impl UrlPattern {
    /// Parses a pattern. In its path, `*` matches within one segment and `**` matches any number of segments.
    pub fn parse(text: &str) -> Result<Self, Failure> {
        let RepositoryUrl { origin, path, .. } = RepositoryUrl::parse(text)?;
        if origin.contains('*') {
            return Err(Reason::RepositoryInvalid.because("its host must be named, as in https://github.com/acme/*"));
        }
        let glob = GlobBuilder::new(&path).literal_separator(true).build();
        let glob = glob.map_err(|error| Reason::RepositoryInvalid.because(error.to_string()))?;
        Ok(Self { origin, path: glob.compile_matcher() })
    }

    pub fn origin(&self) -> &str {
        &self.origin
    }

    pub fn admits(&self, location: &RepositoryUrl) -> bool {
        self.origin == location.origin && self.path.is_match(&location.path)
    }
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// Whether every server will read this as one ordinary path segment. Servers differ in what they decode, how often, and
/// what they take for a separator, so anything that could lead to another path is refused.
fn is_plain_segment(segment: &str) -> bool {
    percent_decode_str(segment).decode_utf8().is_ok_and(|name| {
        !name.trim_matches(['.', ' ']).is_empty() && !name.contains(|c: char| c.is_control() || "/\\%;?#".contains(c))
    })
}

#[cfg(test)]
mod properties {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_url_that_is_accepted_has_one_spelling_and_cannot_leave_its_path(
            text in "(https://|http://)?(u@)?(example.org|localhost)(:8)?(/(a|\\.|\\.\\.|%2[efEF5]|\\.git|[;?#\\\\ ]|\\PC){0,3}){0,4}",
        ) {
            if let Ok(location) = RepositoryUrl::parse(&text) {
                let path = percent_decode_str(&location.path).decode_utf8_lossy();
                prop_assert!(path.split(['/', '\\']).all(|step| !["", ".", ".."].contains(&step)));
                prop_assert!(RepositoryUrl::parse(&location.to_string()).unwrap().is_same_repository(&location));
            }
        }
    }
}
