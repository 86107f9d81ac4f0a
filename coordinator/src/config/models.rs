//! A model server: an endpoint that the gateway forwards a harness's requests to, with its credential.

use std::collections::BTreeMap;

use cairn_shared::harness::HarnessKind;
use http::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use super::{InvalidSetting, check, is_http_url, is_variable_name};
use crate::support::units::Span;

/// Headers that carry a credential, or that the gateway must set itself.
const RESERVED_HEADERS: [&str; 7] =
    ["accept-encoding", "api-key", "authorization", "content-length", "host", "transfer-encoding", "x-api-key"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelServer {
    /// May be left out if the table is named after its API. Loading fills it in.
    pub api: Option<ModelApi>,
    pub base_url: Option<String>,
    pub api_key_env: Option<String>,
    pub oauth_token_env: Option<String>,
    pub auth: Option<ModelAuth>,
    pub headers: BTreeMap<String, String>,
    /// For Bedrock.
    pub region: Option<String>,
    pub retry_for: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelApi {
    Anthropic,
    OpenAi,
    Bedrock,
}

/// The header in which a key is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ModelAuth {
    Bearer,
    XApiKey,
    ApiKey,
    None,
}

impl Default for ModelServer {
    fn default() -> Self {
        Self {
            api: None,
            base_url: None,
            api_key_env: None,
            oauth_token_env: None,
            auth: None,
            headers: BTreeMap::new(),
            region: None,
            retry_for: Span::seconds(180),
        }
    }
}

impl ModelApi {
    pub const ALL: [Self; 3] = [Self::Anthropic, Self::OpenAi, Self::Bedrock];

    pub fn name(self) -> &'static str {
        match self {
            Self::Anthropic => "anthropic",
            Self::OpenAi => "openai",
            Self::Bedrock => "bedrock",
        }
    }

    /// The harness that speaks it.
    pub fn harness(self) -> HarnessKind {
        match self {
            Self::Anthropic | Self::Bedrock => HarnessKind::Claude,
            Self::OpenAi => HarnessKind::Codex,
        }
    }
}

impl ModelServer {
    pub fn api(&self) -> ModelApi {
        self.api.unwrap_or(ModelApi::Anthropic)
    }

    pub(super) fn validate(&self, name: &str) -> Result<(), InvalidSetting> {
        check(self.api.is_some(), "api", "must be anthropic, openai or bedrock")?;
        check(self.base_url.as_deref().is_none_or(is_http_url), "base_url", "must be an http:// or https:// URL")?;
        let api = self.api();
        if api == ModelApi::Bedrock {
            let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
            let is_region = self.region.as_deref().is_some_and(|it| !it.is_empty() && it.bytes().all(is_plain));
            check(is_region, "region", "must be an AWS region, such as \"us-east-1\"")?;
        } else {
            check(self.region.is_none(), "region", "is only for api = \"bedrock\"")?;
        }
        if name == api.name() {
            let is_openais = api == ModelApi::OpenAi && self.oauth_token_env.is_some();
            check(!is_openais, "oauth_token_env", "is only for api = \"anthropic\"")?;
        } else {
            self.validate_own_credential()?;
        }
        for (header, value) in &self.headers {
            let is_valid =
                HeaderName::try_from(header).is_ok() && value.is_ascii() && HeaderValue::try_from(value).is_ok();
            check(is_valid, "headers", &format!("has {header:?}, whose name or value cannot be in a header"))?;
            let is_reserved = RESERVED_HEADERS.contains(&&*header.to_ascii_lowercase());
            check(!is_reserved, "headers", &format!("has {header}, which the gateway sets; use auth for a key"))?;
        }
        Ok(())
    }

    /// Only the tables `anthropic` and `openai` default to their makers' keys, so that none goes elsewhere by mistake.
    fn validate_own_credential(&self) -> Result<(), InvalidSetting> {
        for (key, variable) in [("api_key_env", &self.api_key_env), ("oauth_token_env", &self.oauth_token_env)] {
            check(variable.as_deref().is_none_or(is_variable_name), key, "must be the name of a variable")?;
        }
        let has_token = self.oauth_token_env.is_some();
        check(!has_token || self.api() == ModelApi::Anthropic, "oauth_token_env", "is only for api = \"anthropic\"")?;
        let needs_none = has_token || self.api() == ModelApi::Bedrock || self.auth == Some(ModelAuth::None);
        let message = "must name the variable that holds this server's key, unless auth is \"none\"";
        check(needs_none || self.api_key_env.is_some(), "api_key_env", message)
    }
}
