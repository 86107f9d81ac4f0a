//! Sandboxes as runtime sessions of Amazon Bedrock AgentCore, each a microVM.
//!
//! AgentCore has no call that creates, describes, lists or pauses a session. Any call but a stop boots an empty microVM
//! if the session has none. So the only sign that a sandbox was lost is that its supervisor says it is unclaimed.

mod dial;
mod retry;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::Region;
use aws_sdk_bedrockagentcore::Client;
use cairn_shared::agentcore;
use cairn_shared::agentcore::INVOCATION_BYTES;
use cairn_shared::proto::supervisor::v1::{Claim, ClaimReply};
use tokio::sync::Mutex;

use self::dial::Dialer;
use self::retry::{AttemptError, retry};
use super::{Blueprint, Condition, Provider, greeting};
use crate::config::AgentCoreConfig;
use crate::model::{Address, AgentCoreRuntime, ProviderKind, ProviderSettings};
use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::Pipe;
use crate::support::aws::Account;
use crate::support::error::ErrorKind;

/// AgentCore gives a container two minutes to answer its first ping.
const BOOT_TIMEOUT: Duration = Duration::from_secs(150);
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct AgentCore {
    endpoint: Option<String>,
    account: Account,
    /// The clients for each AWS region, made on first use.
    planes: Mutex<HashMap<String, Arc<DataPlane>>>,
}

struct DataPlane {
    client: Client,
    dialer: Dialer,
}

struct RuntimeSession {
    plane: Arc<DataPlane>,
    runtime: AgentCoreRuntime,
    id: String,
}

impl AgentCore {
    /// Looks for credentials only when it is first used.
    pub fn new(config: &AgentCoreConfig) -> Self {
        Self::for_account(config, Account::Ambient)
    }

    pub fn for_account(config: &AgentCoreConfig, account: Account) -> Self {
        Self { endpoint: config.endpoint.clone(), account, planes: Mutex::default() }
    }

    async fn session(&self, address: &Address) -> Result<RuntimeSession, SandboxError> {
        let runtime = AgentCoreRuntime::from_locator(&address.locator)
            .ok_or_else(|| SandboxError::internal(format!("{:?} names no AgentCore runtime", address.locator)))?;
        // The sandbox's id alone is one character too short for AgentCore.
        Ok(RuntimeSession { plane: self.plane(&runtime).await?, runtime, id: format!("cairn-{}", address.id) })
    }

    async fn plane(&self, runtime: &AgentCoreRuntime) -> Result<Arc<DataPlane>, SandboxError> {
        let mut planes = self.planes.lock().await;
        if let Some(plane) = planes.get(&runtime.region) {
            return Ok(plane.clone());
        }
        let settings = self.account.settings(Some(Region::new(runtime.region.clone()))).await;
        let credentials =
            settings.credentials_provider().ok_or_else(|| SandboxError::internal("no credential chain"))?;
        let endpoint = self.endpoint.clone().unwrap_or_else(|| runtime.public_endpoint());
        let client = aws_sdk_bedrockagentcore::config::Builder::from(&settings);
        let plane = Arc::new(DataPlane {
            client: Client::from_conf(client.endpoint_url(endpoint.trim_end_matches('/')).build()),
            dialer: Dialer::new(&endpoint, credentials).await?,
        });
        planes.insert(runtime.region.clone(), plane.clone());
        Ok(plane)
    }
}

impl RuntimeSession {
    /// Sends the claim, which boots the microVM. It is safe to repeat, since the same nonce gets the same answer.
    async fn claim(&self, claim: &Claim) -> Result<ClaimReply, AttemptError> {
        let request = self.plane.client.invoke_agent_runtime().runtime_session_id(&self.id);
        let request = request.agent_runtime_arn(&self.runtime.arn).qualifier(&self.runtime.qualifier);
        let request = request.content_type("application/json").accept("application/json");
        let mut response = request.payload(agentcore::encode(claim).into()).send().await?.response;
        let mut body = Vec::new();
        while body.len() <= INVOCATION_BYTES
            && let Some(piece) = response.next().await
        {
            body.extend_from_slice(&piece.map_err(|error| AttemptError::unanswered(&error))?);
        }
        let evidence = || format!("{} answered a claim with something else", self.runtime.arn);
        agentcore::decode(&body).ok_or_else(|| AttemptError::Final(greeting::no_supervisor(evidence())))
    }

    /// Stops the session's microVM. Each attempt has a new idempotency token: with a reused one, AgentCore would treat
    /// the call as a repeat, and spare a microVM that has booted since.
    async fn stop(&self) -> Result<(), SandboxError> {
        let request = self.plane.client.stop_runtime_session().runtime_session_id(&self.id);
        let request = request.agent_runtime_arn(&self.runtime.arn).qualifier(&self.runtime.qualifier);
        match retry(CALL_TIMEOUT, || async { Ok(request.clone().send().await?) }).await {
            Ok(_) | Err(AttemptError::NotFound(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Stops the empty microVM that connecting to a lost sandbox has booted. This cannot be left to the reconciler,
    /// which may already have destroyed the sandbox and deleted its row.
    async fn stop_replacement(self) {
        if let Err(error) = self.stop().await {
            tracing::warn!(
                session = self.id,
                failure = error.explain(),
                "cannot stop an empty microVM; it will idle out"
            );
        }
    }
}

#[async_trait]
impl Provider for AgentCore {
    async fn place(&self) -> Result<String, SandboxError> {
        Ok(ProviderKind::AgentCore.name().to_owned())
    }

    async fn check(&self) -> Result<String, SandboxError> {
        Ok("it has no call that starts no microVM, so none was made".to_owned())
    }

    async fn host_memory(&self) -> Result<Option<u64>, SandboxError> {
        Ok(None)
    }

    async fn blueprint(&self, settings: &ProviderSettings) -> Result<Blueprint, SandboxError> {
        let ProviderSettings::AgentCore(settings) = settings else { return Err(super::foreign_settings()) };
        let (locator, lifetime) = (settings.runtime.to_string(), settings.lifetime);
        Ok(Blueprint {
            has_layers: false,
            fingerprint: format!("{locator} {}", lifetime.as_secs()),
            locator,
            lifetime: Some(lifetime),
        })
    }

    async fn create(
        &self,
        address: &Address,
        _settings: &ProviderSettings,
        claim: &Claim,
    ) -> Result<(ClaimReply, Option<Box<dyn Pipe>>), SandboxError> {
        let session = self.session(address).await?;
        match retry(BOOT_TIMEOUT, || session.claim(claim)).await {
            Ok(reply) => Ok((greeting::check_reply(reply)?, None)),
            Err(AttemptError::Container(cause)) => Err(SandboxErrorKind::ImageIncompatible.because(format!(
                "{cause}; check that {} has a linux/arm64 image from `cairn image build`, and read its CloudWatch log",
                session.runtime.arn
            ))),
            Err(error) => Err(error.into()),
        }
    }

    async fn connect(&self, address: &Address) -> Result<Box<dyn Pipe>, SandboxError> {
        let session = self.session(address).await?;
        let mut pipe = match retry(CALL_TIMEOUT, || session.plane.dialer.open(&session.runtime, &session.id)).await {
            Err(AttemptError::NotFound(cause)) => return Err(SandboxErrorKind::Lost.because(cause)),
            opened => opened?,
        };
        match greeting::rejoin(&mut pipe).await {
            Err(error) if error.kind == SandboxErrorKind::Lost => {
                tokio::spawn(session.stop_replacement());
                Err(SandboxErrorKind::Lost
                    .because("AgentCore ended the sandbox's microVM, and put an empty one in its place"))
            }
            joined => joined.map(|()| pipe),
        }
    }

    async fn condition(&self, _address: &Address) -> Result<Condition, SandboxError> {
        Ok(Condition::Running)
    }

    fn keeps_pipes(&self) -> bool {
        false
    }

    // A warm microVM is just left alone. The supervisor has frozen the agent's processes.
    async fn pause(&self, _address: &Address) -> Result<(), SandboxError> {
        Ok(())
    }

    async fn resume(&self, _address: &Address) -> Result<(), SandboxError> {
        Ok(())
    }

    async fn destroy(&self, address: &Address) -> Result<(), SandboxError> {
        self.session(address).await?.stop().await
    }

    async fn list(&self) -> Result<Vec<Address>, SandboxError> {
        Ok(Vec::new())
    }
}
