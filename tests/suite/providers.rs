//! One contract for every provider.

use std::env;

use anyhow::{Context, Result};
use cairn::config::{Agent, AgentCoreConfig, DockerConfig};
use cairn::provider::agentcore::AgentCore;
use cairn::provider::docker::Docker;
use cairn::provider::{Address, Condition, Pipe, Provider};
use cairn_shared::harness::HarnessKind;
use cairn_shared::identity::Identity;
use cairn_shared::proto::supervisor::v1::supervisor_service_client::SupervisorServiceClient;
use cairn_shared::proto::supervisor::v1::{Claim, PingRequest, ReadEventsRequest};
use cairn_shared::{Failure, Reason, handshake};
use cairn_tests::agentcore::{Emulator, Event, RUNTIME_ARN, on_runtime};
use cairn_tests::{rig, s3};
use futures::FutureExt;
use futures::future::try_join_all;
use hyper_util::rt::TokioIo;
use tonic::transport::{Channel, Endpoint};
use uuid::Uuid;

/// What a coordinator records before it creates a sandbox.
pub struct Record {
    pub address: Address,
    pub claim: Claim,
    pub identity: Identity,
}

impl Record {
    pub async fn new(provider: &dyn Provider, agent: &Agent) -> Result<Self> {
        let (locator, identity) = (provider.blueprint(agent).await?.locator, Identity::generate()?);
        let address = Address { provider: agent.provider, id: Uuid::new_v4().simple().to_string(), locator };
        let claim = Claim {
            version: handshake::VERSION.into(),
            nonce: Uuid::new_v4().as_bytes().to_vec(),
            client_certificate: identity.certificate.clone(),
            idle_seconds: 300,
        };
        Ok(Self { address, claim, identity })
    }

    /// Returns the supervisor's certificate.
    pub async fn create(&self, provider: &dyn Provider, agent: &Agent) -> Result<Vec<u8>, Failure> {
        Ok(provider.create(&self.address, agent, &self.claim).await?.0.server_certificate)
    }

    pub async fn call(&self, pipe: Box<dyn Pipe>, certificate: &[u8]) -> Result<SupervisorServiceClient<Channel>> {
        let mut client = connect(&self.identity, pipe, certificate).await?;
        client.ping(PING).await?;
        Ok(client)
    }
}

/// A client that makes no call by itself, and has just this one pipe.
pub async fn connect(
    identity: &Identity,
    pipe: Box<dyn Pipe>,
    certificate: &[u8],
) -> Result<SupervisorServiceClient<Channel>> {
    let mut connection = Some(TokioIo::new(identity.connect(certificate, pipe).await?));
    let only_once = tower::service_fn(move |_| std::future::ready(connection.take().context("the pipe closed")));
    Ok(SupervisorServiceClient::new(Endpoint::from_static("http://sandbox").connect_with_connector(only_once).await?))
}

const PING: PingRequest = PingRequest { epoch: 1 };

/// `peer` is the same provider in another replica.
async fn contract(provider: &dyn Provider, peer: &dyn Provider, agent: &Agent) -> Result<()> {
    let records = [Record::new(provider, agent).await?, Record::new(provider, agent).await?];
    let outcome = std::panic::AssertUnwindSafe(exercise(provider, peer, agent, &records)).catch_unwind().await;
    try_join_all(records.iter().map(|record| provider.destroy(&record.address))).await?;
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

async fn exercise(provider: &dyn Provider, peer: &dyn Provider, agent: &Agent, records: &[Record; 2]) -> Result<()> {
    let [ours, neighbour] = records;
    let address = &ours.address;
    assert_eq!(provider.place().await?, peer.place().await?);
    assert_eq!(provider.blueprint(agent).await?, peer.blueprint(agent).await?);
    provider.destroy(address).await.context("destroying what was never made")?;

    let (reply, pipe) = provider.create(address, agent, &ours.claim).await?;
    let certificate = reply.server_certificate;
    if let Some(pipe) = pipe {
        ours.call(pipe, &certificate).await?;
    }
    let neighbours_certificate = neighbour.create(provider, agent).await?;
    assert_ne!(certificate, neighbours_certificate);

    // The first claim wins, and repeating it is harmless.
    assert!(peer.create(address, agent, &neighbour.claim).await.is_err());
    assert_eq!(ours.create(peer, agent).await?, certificate);
    assert!(neighbour.call(provider.connect(address).await?, &certificate).await.is_err());
    assert!(ours.call(provider.connect(address).await?, &neighbours_certificate).await.is_err());

    // Pipes are independent, and carry more than any buffer or frame holds.
    let mut client = ours.call(provider.connect(address).await?, &certificate).await?;
    drop(ours.call(peer.connect(address).await?, &certificate).await?);
    let bulky = ReadEventsRequest { epoch: 1, run: "x".repeat(3 << 20), after: 0 };
    let answer = client.read_events(bulky).await.expect_err("there is no such run");
    assert!(Failure::from_status(&answer).is_some(), "the supervisor did not get it: {answer}");

    for provider in [provider, peer] {
        provider.pause(address).await?;
    }
    assert!(!matches!(peer.condition(address).await?, Condition::Gone { .. }));
    for provider in [peer, provider] {
        provider.resume(address).await?;
    }
    assert_eq!(provider.condition(address).await?, Condition::Running);
    if provider.keeps_pipes() {
        client.ping(PING).await?;
    }
    let mut client = ours.call(peer.connect(address).await?, &certificate).await?;

    tokio::try_join!(provider.destroy(address), peer.destroy(address))?;
    assert!(client.ping(PING).await.is_err());
    assert_eq!(provider.connect(address).await.err().map(|failure| failure.reason), Some(Reason::SandboxLost));
    assert!(provider.list().await?.iter().all(|listed| listed.id != address.id));
    neighbour.call(provider.connect(&neighbour.address).await?, &neighbours_certificate).await.map(drop)
}

#[tokio::test]
async fn docker_keeps_the_contract() -> Result<()> {
    let mut agent = Agent::new(HarnessKind::Shell);
    agent.image = rig::image().await.to_owned();
    let deployment = Uuid::new_v4().simple().to_string();
    let [provider, peer] = [(); 2].map(|()| Docker::new(&DockerConfig::default(), &deployment));
    contract(&provider, &peer, &agent).await
}

/// On the emulator, unless `make test-agentcore` names a real runtime.
#[tokio::test]
async fn agentcore_keeps_the_contract() -> Result<()> {
    let agent = |arn| on_runtime(Agent::new(HarnessKind::Shell), arn);
    if let Ok(arn) = env::var("CAIRN_TEST_RUNTIME_ARN") {
        let [provider, peer] = [(); 2].map(|()| AgentCore::new(&AgentCoreConfig::default()));
        return contract(&provider, &peer, &agent(&arn)).await;
    }
    let emulator = Emulator::start(rig::image().await).await?;
    let [provider, peer] = [(); 2].map(|()| AgentCore::for_account(&emulator.config(), s3::account()));
    contract(&provider, &peer, &agent(RUNTIME_ARN)).await?;
    let booted = emulator.count(|event| matches!(event, Event::Booted(_)));
    assert_eq!(booted, emulator.count(|event| matches!(event, Event::Ended(..))));
    emulator.assert_no_violation();
    Ok(())
}
