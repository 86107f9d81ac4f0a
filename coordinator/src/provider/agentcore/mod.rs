//! Sandboxes as runtime sessions of Amazon Bedrock AgentCore, each a microVM.
//!
//! AgentCore has no call that creates, describes, lists or pauses a session. Any call but a stop boots an empty
//! microVM if the session has none, so a sandbox is known only by its claim: one that has forgotten it is lost.

mod dial;
mod retry;
mod runtime;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::Region;
use aws_sdk_bedrockagentcore::Client;
use cairn_shared::agentcore::{self, INVOCATION_BYTES};
use cairn_shared::proto::supervisor::v1::{Claim, ClaimReply};
use cairn_shared::{Failure, Reason};
use tokio::sync::Mutex;

use self::dial::Dialer;
use self::retry::{Fault, persist};
use self::runtime::Runtime;
use super::{Address, Blueprint, Condition, Pipe, Provider, greeting};
use crate::aws::Account;
use crate::config::{Agent, AgentCoreConfig};

/// AgentCore gives a container two minutes to answer its first ping.
const BOOT_PATIENCE: Duration = Duration::from_secs(150);
const CALL_PATIENCE: Duration = Duration::from_secs(60);

pub struct AgentCore {
    endpoint: Option<String>,
    account: Account,
    /// By region.
    planes: Mutex<HashMap<String, Arc<DataPlane>>>,
}

struct DataPlane {
    client: Client,
    dialer: Dialer,
}

struct Session {
    plane: Arc<DataPlane>,
    runtime: Runtime,
    id: String,
}

/// Checks an agent's runtime settings. The error has the key that is wrong, and what is wrong with it.
pub fn validate(agent: &Agent) -> Result<(), (&'static str, &'static str)> {
    Runtime::of(agent).map(drop)
}

impl AgentCore {
    /// Looks for credentials only when it is first used.
    pub fn new(config: &AgentCoreConfig) -> Self {
        Self::for_account(config, Account::Ambient)
    }

    pub fn for_account(config: &AgentCoreConfig, account: Account) -> Self {
        Self { endpoint: config.endpoint.clone(), account, planes: Mutex::default() }
    }

    async fn session(&self, address: &Address) -> Result<Session, Failure> {
        let runtime = Runtime::from_locator(&address.locator)?;
        // The sandbox's id alone is one character too short for AgentCore.
        Ok(Session { plane: self.plane(&runtime).await?, runtime, id: format!("cairn-{}", address.id) })
    }

    async fn plane(&self, runtime: &Runtime) -> Result<Arc<DataPlane>, Failure> {
        let mut planes = self.planes.lock().await;
        if let Some(plane) = planes.get(&runtime.region) {
            return Ok(plane.clone());
        }
        let settings = self.account.settings(Some(Region::new(runtime.region.clone()))).await;
        let credentials = settings.credentials_provider().ok_or_else(|| Failure::internal("no credential chain"))?;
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

impl Session {
    /// Safe to repeat, since the same nonce gets the same answer.
    async fn claim(&self, claim: &Claim) -> Result<ClaimReply, Fault> {
        let request = self.plane.client.invoke_agent_runtime().runtime_session_id(&self.id);
        let request = request.agent_runtime_arn(&self.runtime.arn).qualifier(&self.runtime.qualifier);
        let request = request.content_type("application/json").accept("application/json");
        let mut response = request.payload(agentcore::encode(claim).into()).send().await?.response;
        let mut body = Vec::new();
        while body.len() <= INVOCATION_BYTES
            && let Some(piece) = response.next().await
        {
            body.extend_from_slice(&piece.map_err(|error| Fault::unanswered(&error))?);
        }
        let evidence = || format!("{} answered a claim with something else", self.runtime.arn);
        agentcore::decode(&body).ok_or_else(|| Fault::Final(greeting::no_supervisor(evidence())))
    }

    /// Each attempt has a client token of its own, or a microVM that was booted since an earlier stop would be spared.
    async fn stop(&self) -> Result<(), Failure> {
        let request = self.plane.client.stop_runtime_session().runtime_session_id(&self.id);
        let request = request.agent_runtime_arn(&self.runtime.arn).qualifier(&self.runtime.qualifier);
        match persist(CALL_PATIENCE, || async { Ok(request.clone().send().await?) }).await {
            Ok(_) | Err(Fault::NotFound(_)) => Ok(()),
            Err(fault) => Err(fault.into()),
        }
    }

    /// Whoever boots a replacement stops it, for the sandbox may have been destroyed and forgotten already.
    async fn stop_replacement(self) {
        if let Err(failure) = self.stop().await {
            tracing::warn!(session = self.id, %failure, "cannot stop an empty microVM; it will idle out");
        }
    }
}

#[async_trait]
impl Provider for AgentCore {
    async fn place(&self) -> Result<String, Failure> {
        Ok("agentcore".to_owned())
    }

    async fn host_memory(&self) -> Result<Option<u64>, Failure> {
        Ok(None)
    }

    async fn blueprint(&self, agent: &Agent) -> Result<Blueprint, Failure> {
        let invalid = |(key, fault)| Reason::ConfigInvalid.because(format!("the agent's {key} {fault}"));
        let (locator, lifetime) = (Runtime::of(agent).map_err(invalid)?.to_string(), agent.runtime_lifetime.0);
        Ok(Blueprint { fingerprint: format!("{locator} {}", lifetime.as_secs()), locator, lifetime: Some(lifetime) })
    }

    async fn create(
        &self,
        address: &Address,
        _agent: &Agent,
        claim: &Claim,
    ) -> Result<(ClaimReply, Option<Box<dyn Pipe>>), Failure> {
        let session = self.session(address).await?;
        match persist(BOOT_PATIENCE, || session.claim(claim)).await {
            Ok(reply) => Ok((greeting::check_reply(reply)?, None)),
            Err(Fault::Container(cause)) => Err(Reason::ImageIncompatible.because(format!(
                "{cause}; check that {} has a linux/arm64 image from `cairn image build`, and read its CloudWatch log",
                session.runtime.arn
            ))),
            Err(fault) => Err(fault.into()),
        }
    }

    async fn connect(&self, address: &Address) -> Result<Box<dyn Pipe>, Failure> {
        let session = self.session(address).await?;
        let mut pipe = match persist(CALL_PATIENCE, || session.plane.dialer.open(&session.runtime, &session.id)).await {
            Err(Fault::NotFound(cause)) => return Err(Reason::SandboxLost.because(cause)),
            opened => opened?,
        };
        match greeting::rejoin(&mut pipe).await {
            Err(failure) if failure.reason == Reason::SandboxLost => {
                tokio::spawn(session.stop_replacement());
                Err(Reason::SandboxLost
                    .because("AgentCore ended the sandbox's microVM, and put an empty one in its place"))
            }
            joined => joined.map(|()| pipe),
        }
    }

    async fn condition(&self, _address: &Address) -> Result<Condition, Failure> {
        Ok(Condition::Running)
    }

    fn keeps_pipes(&self) -> bool {
        false
    }

    // A warm microVM is just left alone. The supervisor has frozen the agent's processes.
    async fn pause(&self, _address: &Address) -> Result<(), Failure> {
        Ok(())
    }

    async fn resume(&self, _address: &Address) -> Result<(), Failure> {
        Ok(())
    }

    async fn destroy(&self, address: &Address) -> Result<(), Failure> {
        self.session(address).await?.stop().await
    }

    async fn list(&self) -> Result<Vec<Address>, Failure> {
        Ok(Vec::new())
    }
}
