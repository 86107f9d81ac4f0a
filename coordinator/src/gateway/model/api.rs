//! What differs between Anthropic's and OpenAI's APIs: the paths, and how a credential is sent.

use std::time::Duration;

use cairn_shared::gateway::{ANTHROPIC, OPENAI};
use cairn_shared::{Failure, Reason};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use crate::config::{Anthropic, OpenAi};
use crate::support::secret::{Secret, Secrets};

pub const COUNT_TOKENS: &str = "/v1/messages/count_tokens";

const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const BETAS: HeaderName = HeaderName::from_static("anthropic-beta");
const OAUTH_BETA: &str = "oauth-2025-04-20";

pub struct Api {
    /// The name of its table in the configuration, for error messages.
    pub table: &'static str,
    /// The path prefix that the sandbox uses in place of `base_url`.
    pub prefix: &'static str,
    /// The only paths that are forwarded, so that a sandbox cannot use the key for files, batches or the account.
    pub paths: [&'static str; 2],
    pub base_url: Url,
    pub retry_for: Duration,
    pub credential: Credential,
}

pub struct Credential {
    pub secret: Secret,
    scheme: Scheme,
    header: HeaderValue,
}

#[derive(Clone, Copy, PartialEq)]
enum Scheme {
    ApiKey,
    Bearer,
    OAuth,
}

impl Api {
    pub fn anthropic(config: &Anthropic, secrets: &Secrets) -> Result<Self, Failure> {
        let sources = [(&*config.api_key_env, Scheme::ApiKey), (&config.oauth_token_env, Scheme::OAuth)];
        Ok(Self {
            table: "models.anthropic",
            prefix: ANTHROPIC,
            paths: ["/v1/messages", COUNT_TOKENS],
            base_url: Url::parse(&config.base_url).map_err(Failure::internal)?,
            retry_for: config.retry_for.0,
            credential: Credential::find(&sources, secrets)?,
        })
    }

    pub fn openai(config: &OpenAi, secrets: &Secrets) -> Result<Self, Failure> {
        Ok(Self {
            table: "models.openai",
            prefix: OPENAI,
            paths: ["/responses", "/responses/compact"],
            base_url: Url::parse(&config.base_url).map_err(Failure::internal)?,
            retry_for: config.retry_for.0,
            credential: Credential::find(&[(&config.api_key_env, Scheme::Bearer)], secrets)?,
        })
    }

    /// The upstream URL for a request. A query in `base_url`, such as an API version, is kept.
    pub fn url(&self, path: &str, query: Option<&str>) -> Url {
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}{path}", self.base_url.path().trim_end_matches('/')));
        let queries: Vec<_> = self.base_url.query().into_iter().chain(query).collect();
        url.set_query(Some(queries.join("&")).filter(|query| !query.is_empty()).as_deref());
        url
    }

    /// Names the server in messages. The rest of `base_url` may be secret.
    pub fn origin(&self) -> String {
        self.base_url.origin().ascii_serialization()
    }
}

impl Credential {
    /// Reads the credential from the first of these environment variables that is set.
    fn find(sources: &[(&str, Scheme)], secrets: &Secrets) -> Result<Self, Failure> {
        let found = sources.iter().find_map(|(variable, scheme)| Some((secrets.get(variable)?, *scheme)));
        let (secret, scheme) = found.ok_or_else(|| {
            let variables = sources.iter().map(|(variable, _)| *variable).collect::<Vec<_>>().join(" or ");
            Reason::ModelKeyMissing.because(format!(
                "there is no key for the model; set {variables} in the server's environment, and restart the server"
            ))
        })?;
        let prefix = if scheme == Scheme::ApiKey { "" } else { "Bearer " };
        let header = secret.header(|key| format!("{prefix}{key}")).ok_or_else(|| {
            Reason::ModelKeyMissing
                .because(format!("{} holds a control character; set it to the key alone", secret.variable))
        })?;
        Ok(Self { secret, scheme, header })
    }

    pub fn add_to(&self, headers: &mut HeaderMap) {
        headers.insert(if self.scheme == Scheme::ApiKey { API_KEY } else { AUTHORIZATION }, self.header.clone());
        if self.scheme == Scheme::OAuth {
            let asked = headers.get_all(BETAS).iter().filter_map(|list| list.to_str().ok());
            let others = asked.flat_map(|list| list.split(',')).map(str::trim).filter(|beta| *beta != OAUTH_BETA);
            if let Ok(betas) = others.chain([OAUTH_BETA]).collect::<Vec<_>>().join(",").try_into() {
                headers.insert(BETAS, betas);
            }
        }
    }
}
