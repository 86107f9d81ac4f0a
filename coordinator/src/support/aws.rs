//! What the S3 store, the AgentCore provider and Bedrock share: credentials, the HTTP client, and reading the SDK's errors.

use std::error::Error;
use std::time::{Duration, SystemTime};

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::retry::RetryConfig;
use aws_config::stalled_stream_protection::StalledStreamProtectionConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_http_client::Connector;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use tokio::sync::Mutex;

use crate::support::backoff::Backoff;
use crate::support::tcp::HttpsProxy;
use crate::support::tls;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Credentials are fetched again this long before they expire.
const EXPIRY_MARGIN: Duration = Duration::from_secs(300);

/// Whose credentials sign requests.
#[derive(Clone)]
pub enum Account {
    /// The usual chain: environment, profile, web identity, container, instance.
    Ambient,
    /// These keys, with no look at the environment.
    Keys { id: String, secret: String },
}

impl Account {
    /// Settings for a client that neither retries nor gives up on a quiet stream, since its caller decides both.
    /// Without a `region`, the usual chain is asked for one.
    pub async fn settings(&self, region: Option<Region>) -> SdkConfig {
        // A fixed version, so that a newer SDK does not bring new timeouts or headers unnoticed.
        let behavior = BehaviorVersion::v2026_12_14();
        let http = aws_smithy_http_client::Builder::new().build_with_connector_fn(|timeouts, components| {
            let mut connector =
                Connector::builder().tls_provider(Provider::Rustls(CryptoMode::Ring)).tls_context(trust());
            connector.set_proxy_config(proxy());
            connector
                .set_connector_settings(timeouts.cloned())
                .set_sleep_impl(components.and_then(|it| it.sleep_impl()));
            connector.build()
        });
        let settings = match self {
            Self::Ambient => {
                let loader = aws_config::defaults(behavior).http_client(http);
                region.into_iter().fold(loader, |loader, region| loader.region(region)).load().await.into_builder()
            }
            Self::Keys { id, secret } => {
                SdkConfig::builder().behavior_version(behavior).http_client(http).region(region).credentials_provider(
                    SharedCredentialsProvider::new(Credentials::new(id, secret, None, None, "keys")),
                )
            }
        };
        settings
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::disabled().to_builder().connect_timeout(CONNECT_TIMEOUT).build())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .build()
    }

    /// The region in the environment or the profile. Unlike the usual chain, this asks no metadata service.
    pub async fn local_region(&self) -> Option<Region> {
        let Self::Ambient = self else { return None };
        let environment = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new());
        environment.or_else(ProfileFileRegionProvider::new()).region().await
    }
}

fn trust() -> TlsContext {
    let store = tls::added_authorities().into_iter().fold(TrustStore::default(), TrustStore::with_pem_certificate);
    TlsContext::builder().with_trust_store(store).build().unwrap_or_default()
}

fn proxy() -> Option<ProxyConfig> {
    let HttpsProxy { url, exceptions } = HttpsProxy::from_environment()?;
    Some(ProxyConfig::https(url).ok()?.no_proxy(exceptions))
}

/// Credentials for requests that are signed by hand. The SDK's cache serves only its own calls, and each fetch may be a
/// call to STS.
pub struct CachedCredentials {
    provider: SharedCredentialsProvider,
    cached: Mutex<Option<Credentials>>,
}

impl CachedCredentials {
    pub fn new(provider: SharedCredentialsProvider) -> Self {
        Self { provider, cached: Mutex::default() }
    }

    pub async fn get(&self) -> Result<Credentials, CredentialsError> {
        let mut cached = self.cached.lock().await;
        let is_fresh = |cached: &Credentials| cached.expiry().is_none_or(|end| SystemTime::now() + EXPIRY_MARGIN < end);
        match cached.clone().filter(is_fresh) {
            Some(credentials) => Ok(credentials),
            None => Ok(cached.insert(self.provider.provide_credentials().await?).clone()),
        }
    }
}

/// The remedy for a request that could not be sent. `None` if trying again may help.
pub fn remedy_for_unsent(error: &(dyn Error + 'static)) -> Option<&'static str> {
    let lacks_credentials = std::iter::successors(Some(error), |&error| error.source()).any(|cause| {
        use CredentialsError::{CredentialsNotLoaded, InvalidConfiguration};
        matches!(cause.downcast_ref(), Some(CredentialsNotLoaded(_) | InvalidConfiguration(_)))
    });
    if lacks_credentials {
        Some("give the coordinator AWS credentials, for example in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    } else if tls::is_untrusted(error) {
        Some(tls::UNTRUSTED_REMEDY)
    } else {
        None
    }
}

/// The pauses between attempts at an AWS call.
pub fn backoff() -> Backoff {
    Backoff::new(Duration::from_millis(100), Duration::from_secs(3))
}
