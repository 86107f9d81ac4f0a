//! One model server: where it is, which paths it serves, and how its credential is sent.

use std::time::Duration;

use bytes::Bytes;
use cairn_shared::gateway::{ANTHROPIC, BEDROCK, OPENAI};
use cairn_shared::{Failure, Reason};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, RequestBuilder};
use url::Url;

use super::bedrock::{self, Signer};
use crate::config::{ModelApi, ModelAuth, ModelServer};
use crate::gateway::clients::Clients;
use crate::model::repository::is_loopback;
use crate::support::secret::{Secret, Secrets};

const BETAS: HeaderName = HeaderName::from_static("anthropic-beta");
const OAUTH_BETA: &str = "oauth-2025-04-20";

pub struct Server {
    /// The name of its table in the configuration, for error messages.
    pub table: String,
    pub api: ModelApi,
    pub retry_for: Duration,
    /// Bedrock's.
    pub region: Option<String>,
    base_url: Url,
    headers: HeaderMap,
    credential: Credential,
    client: Client,
}

/// A request that the gateway forwards.
pub struct Endpoint {
    /// Below the server's base URL.
    pub path: String,
    /// Counting tokens is free.
    pub only_counts: bool,
    /// Bedrock has the model in the path, and the others in the body.
    pub model: Option<String>,
}

enum Credential {
    None,
    Key { secret: Secret, header: (HeaderName, HeaderValue), is_subscription: bool },
    Aws(Box<Signer>),
}

impl Server {
    pub fn new(name: &str, settings: &ModelServer, secrets: &Secrets, clients: &Clients) -> Result<Self, Failure> {
        let (api, is_usual) = (settings.api(), name == settings.api().name());
        let (url_variable, makers_url) = match api {
            ModelApi::Anthropic => ("ANTHROPIC_BASE_URL", "https://api.anthropic.com".to_owned()),
            ModelApi::OpenAi => ("OPENAI_BASE_URL", "https://api.openai.com/v1".to_owned()),
            ModelApi::Bedrock => ("ANTHROPIC_BEDROCK_BASE_URL", bedrock::url_in(settings.region.as_deref())),
        };
        let from_variable = secrets.get(url_variable).filter(|_| is_usual && settings.base_url.is_none());
        let text = settings.base_url.as_deref().or(from_variable.as_ref().map(Secret::expose)).unwrap_or(&makers_url);
        let base_url =
            Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
                Reason::ConfigInvalid.because(format!("{url_variable} must be an http:// or https:// URL; correct it"))
            })?;
        Ok(Self {
            table: format!("models.{name}"),
            api,
            retry_for: settings.retry_for.0,
            region: settings.region.clone(),
            client: clients.choose(is_loopback(&base_url)),
            base_url,
            headers: (settings.headers.iter())
                .filter_map(|(name, value)| name.parse().ok().zip(value.parse().ok()))
                .collect(),
            credential: Credential::find(settings, is_usual, from_variable.is_some(), secrets)?,
        })
    }

    /// Only inference is forwarded, so that a sandbox cannot use the key for files, batches or the account.
    pub fn endpoint(&self, sandboxs_path: &str) -> Option<Endpoint> {
        let known = |path: &str, only_counts| Some(Endpoint { path: path.to_owned(), only_counts, model: None });
        match self.api {
            ModelApi::Anthropic => match sandboxs_path.strip_prefix(ANTHROPIC)? {
                path @ "/v1/messages" => known(path, false),
                path @ "/v1/messages/count_tokens" => known(path, true),
                _ => None,
            },
            ModelApi::OpenAi => match sandboxs_path.strip_prefix(OPENAI)? {
                path @ ("/responses" | "/responses/compact") => known(path, false),
                _ => None,
            },
            ModelApi::Bedrock => bedrock::endpoint(sandboxs_path.strip_prefix(BEDROCK)?),
        }
    }

    /// The request to send, and the secrets that its reply may quote. A query in `base_url`, such as an API version, is
    /// kept.
    pub async fn request(
        &self,
        (path, query): (&str, Option<&str>),
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<(RequestBuilder, Vec<Secret>), Failure> {
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}{path}", self.base_url.path().trim_end_matches('/')));
        let queries: Vec<_> = self.base_url.query().into_iter().chain(query).collect();
        url.set_query(Some(queries.join("&")).filter(|query| !query.is_empty()).as_deref());
        for (name, value) in &self.headers {
            match value.to_str().ok().filter(|_| name == BETAS) {
                Some(betas) => add_betas(&mut headers, betas),
                None => drop(headers.insert(name, value.clone())),
            }
        }
        let secrets = match &self.credential {
            Credential::None => Vec::new(),
            Credential::Key { secret, header: (name, value), is_subscription } => {
                headers.insert(name, value.clone());
                if *is_subscription {
                    add_betas(&mut headers, OAUTH_BETA);
                }
                vec![secret.clone()]
            }
            Credential::Aws(signer) => signer.sign(&url, &mut headers, body.clone()).await?,
        };
        Ok((self.client.post(url).headers(headers).body(body), secrets))
    }

    /// Names the server in messages. The rest of `base_url` may be secret.
    pub fn origin(&self) -> String {
        self.base_url.origin().ascii_serialization()
    }

    /// Names the credential in messages.
    pub fn credential_name(&self) -> String {
        match &self.credential {
            Credential::None => format!("{}.api_key_env", self.table),
            Credential::Key { secret, .. } => secret.variable.clone(),
            Credential::Aws(_) => "the server's AWS credentials".to_owned(),
        }
    }

    /// For `cairn doctor`.
    pub fn describe_credential(&self) -> &'static str {
        match self.credential {
            Credential::None => "no key is needed",
            Credential::Key { .. } => "a key is set",
            Credential::Aws(_) => "requests are signed with AWS credentials",
        }
    }

    pub fn is_subscription(&self) -> bool {
        matches!(self.credential, Credential::Key { is_subscription: true, .. })
    }
}

impl Credential {
    /// Takes the first variable that is set. The makers' variables are defaults only for the `usual` tables.
    fn find(
        settings: &ModelServer,
        is_usual: bool,
        has_url_variable: bool,
        secrets: &Secrets,
    ) -> Result<Self, Failure> {
        let (usual_key, makers_auth) = match settings.api() {
            ModelApi::Anthropic => ("ANTHROPIC_API_KEY", ModelAuth::XApiKey),
            ModelApi::OpenAi => ("OPENAI_API_KEY", ModelAuth::Bearer),
            ModelApi::Bedrock => ("AWS_BEARER_TOKEN_BEDROCK", ModelAuth::Bearer),
        };
        let auth = settings.auth.unwrap_or(makers_auth);
        let is_claudes = is_usual && settings.api() == ModelApi::Anthropic;
        let sources = [
            (settings.api_key_env.as_deref().or(is_usual.then_some(usual_key)), auth, false),
            // Claude Code's variable for the key of a company's gateway. It goes only to that gateway.
            ((is_claudes && has_url_variable).then_some("ANTHROPIC_AUTH_TOKEN"), ModelAuth::Bearer, false),
            (
                settings.oauth_token_env.as_deref().or(is_claudes.then_some("CLAUDE_CODE_OAUTH_TOKEN")),
                ModelAuth::Bearer,
                true,
            ),
        ];
        let found =
            sources.iter().find_map(|&(variable, auth, is_oauth)| Some((secrets.get(variable?)?, auth, is_oauth)));
        match found {
            _ if auth == ModelAuth::None => Ok(Self::None),
            Some((secret, auth, is_subscription)) => {
                Ok(Self::Key { header: header(&secret, auth)?, secret, is_subscription })
            }
            None if settings.api() == ModelApi::Bedrock && settings.api_key_env.is_none() => {
                Ok(Self::Aws(Signer::new(settings.region.clone().unwrap_or_default(), secrets).into()))
            }
            None => {
                let variables = sources.iter().filter_map(|(variable, ..)| *variable).collect::<Vec<_>>().join(" or ");
                Err(Reason::ModelKeyMissing.because(format!(
                    "there is no key for the model; set {variables} in the server's environment and restart it, \
                     or in its `secrets` and reload it"
                )))
            }
        }
    }
}

fn header(secret: &Secret, auth: ModelAuth) -> Result<(HeaderName, HeaderValue), Failure> {
    let (name, scheme) = match auth {
        ModelAuth::XApiKey => (HeaderName::from_static("x-api-key"), ""),
        ModelAuth::ApiKey => (HeaderName::from_static("api-key"), ""),
        ModelAuth::Bearer | ModelAuth::None => (AUTHORIZATION, "Bearer "),
    };
    let value = secret.header(|key| format!("{scheme}{key}")).ok_or_else(|| {
        Reason::ModelKeyMissing
            .because(format!("{} holds a character that no key has; set it to the key alone", secret.variable))
    })?;
    Ok((name, value))
}

/// Adds to the features that the harness has asked for, since its request relies on those.
fn add_betas(headers: &mut HeaderMap, added: &str) {
    let asked = headers.get_all(BETAS).iter().filter_map(|list| list.to_str().ok());
    let others = asked.flat_map(|list| list.split(',')).map(str::trim).filter(|beta| *beta != added);
    if let Ok(betas) = others.chain([added]).collect::<Vec<_>>().join(",").try_into() {
        headers.insert(BETAS, betas);
    }
}
