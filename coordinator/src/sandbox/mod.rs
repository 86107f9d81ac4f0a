//! The life of a sandbox: recorded, created and claimed, paused between turns, and destroyed once retired.

mod link;
mod reconcile;
mod spares;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use cairn_shared::identity::Identity;
use cairn_shared::proto::supervisor::v1::{Claim, ParkRequest, PingRequest};
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason, handshake};
pub use link::{Link, QUICK, SLOW, from_sandbox, lost};
use tokio::sync::Notify;

use crate::config::{Agent, Config, ProviderKind, Size};
use crate::db::{Database, Lease, NewSandbox, StoredSandbox, persist};
use crate::failpoint;
use crate::name::Name;
use crate::provider::agentcore::AgentCore;
use crate::provider::docker::Docker;
use crate::provider::{Address, Blueprint, Provider};

/// How long a supervisor waits for a coordinator, beyond its warm window, before it exits.
const UNWANTED: Duration = Duration::from_secs(30 * 60);
/// A turn that follows within this never pays for a pause.
const PAUSE_DELAY: Duration = Duration::from_millis(50);

pub struct Sandboxes {
    db: Database,
    docker: Arc<dyn Provider>,
    agentcore: Arc<dyn Provider>,
    warm_memory: Option<Size>,
    links: Mutex<HashMap<String, Arc<Link>>>,
    spare_taken: Notify,
}

/// A sandbox that serves a session.
#[derive(Clone)]
pub struct Sandbox {
    pub link: Arc<Link>,
    pub generation: i64,
}

/// What a sandbox for one agent would be, here and now.
pub struct Plan<'a> {
    agent_name: &'a Name,
    agent: &'a Agent,
    provider: Arc<dyn Provider>,
    place: String,
    blueprint: Blueprint,
}

/// A sandbox's address and keys, made before anything else knows of it.
struct Birth {
    address: Address,
    nonce: [u8; 32],
    identity: Identity,
}

impl Sandboxes {
    pub fn new(config: &Config, db: Database, deployment: &str) -> Self {
        Self {
            db,
            docker: Arc::new(Docker::new(&config.docker, deployment)),
            agentcore: Arc::new(AgentCore::new(&config.agentcore)),
            warm_memory: config.limits.warm_memory,
            links: Mutex::default(),
            spare_taken: Notify::new(),
        }
    }

    /// Where this replica reaches a provider's sandboxes, or nothing if it cannot.
    pub async fn place(&self, kind: ProviderKind) -> String {
        self.provider(kind).place().await.unwrap_or_default()
    }

    pub async fn plan<'a>(&self, agent_name: &'a Name, agent: &'a Agent) -> Result<Plan<'a>, Failure> {
        let provider = self.provider(agent.provider);
        let (place, blueprint) = (provider.place().await?, provider.blueprint(agent).await?);
        Ok(Plan { agent_name, agent, provider, place, blueprint })
    }

    /// Resumes a sandbox that already exists.
    pub async fn wake(&self, stored: &StoredSandbox) -> Result<Sandbox, Failure> {
        let provider = self.provider(stored.address.provider);
        if provider.place().await? != stored.place {
            return Err(Reason::SandboxUnreachable.because(
                "the sandbox is on a Docker daemon that no running replica reaches; send the prompt again, and the \
                 head is restored here",
            ));
        }
        let new =
            || Link::new(stored.address.clone(), provider, stored.identity.clone(), stored.server_certificate.clone());
        let link = self.links().entry(stored.address.id.clone()).or_insert_with(|| Arc::new(new())).clone();
        if link.has_pipe() {
            // Calls wait in the pipe, and a container runs well before Docker has finished saying so.
            link.resume_soon();
        } else {
            link.resume().await;
        }
        Ok(Sandbox { link, generation: stored.generation })
    }

    /// Begins to resume a warm sandbox while its next run is still being queued. That needs no lease, since the agent's
    /// processes stay frozen until a turn thaws them.
    pub fn expect_turn(&self, sandbox_id: &str) {
        if let Some(link) = self.links().get(sandbox_id) {
            link.resume_soon();
        }
    }

    /// One of this replica's spares, if it has a good one. The session's last sandbox is then retired.
    pub async fn take_spare(&self, lease: &Lease, plan: &Plan<'_>) -> Result<Option<Sandbox>, Failure> {
        if plan.agent.spare == 0 {
            return Ok(None);
        }
        let taken = persist(|| self.db.take_spare(lease, plan.agent_name, &plan.blueprint.fingerprint)).await?;
        let Some(spare) = taken.filter(|spare| plan.suits(spare)) else { return Ok(None) };
        let sandbox = self.wake(&spare).await?;
        let ping = |mut client: link::Client| async move { client.ping(PingRequest { epoch: lease.epoch }).await };
        Ok(sandbox.link.call(QUICK, ping).await.is_ok().then_some(sandbox))
    }

    /// The session's next generation. Its last sandbox is retired.
    pub async fn create(&self, lease: &Lease, plan: &Plan<'_>) -> Result<Sandbox, Failure> {
        let birth = Birth::new(plan)?;
        let record = birth.record(plan);
        failpoint::hit("before_record_sandbox").await?;
        let generation = persist(|| self.db.record_sandbox(lease, &record)).await?;
        failpoint::hit("before_create_sandbox").await?;
        Ok(Sandbox { link: self.bring_up(birth, plan).await?, generation })
    }

    async fn bring_up(&self, birth: Birth, plan: &Plan<'_>) -> Result<Arc<Link>, Failure> {
        let Birth { address, nonce, identity } = birth;
        let claim = Claim {
            version: handshake::VERSION.into(),
            nonce: nonce.to_vec(),
            client_certificate: identity.certificate.clone(),
            idle_seconds: u32::try_from((plan.agent.warm.0 + UNWANTED).as_secs()).unwrap_or(u32::MAX),
        };
        let (reply, pipe) = plan.provider.create(&address, plan.agent, &claim).await?;
        failpoint::hit("after_create_sandbox").await?;
        let link = Arc::new(Link::new(address, plan.provider.clone(), identity, reply.server_certificate.clone()));
        if let Some(pipe) = pipe {
            link.adopt(pipe).await;
        }
        self.links().insert(link.address.id.clone(), link.clone());
        persist(|| self.db.pin_certificate(&link.address.id, &reply.server_certificate)).await?;
        failpoint::hit("after_claim_sandbox").await?;
        Ok(link)
    }

    /// After a commit: pauses the sandbox, unless the next turn already has it, and keeps warm ones within memory.
    pub async fn park(&self, link: &Link, epoch: i64) -> Result<(), Failure> {
        tokio::time::sleep(PAUSE_DELAY).await;
        let parked = link.call(QUICK, |mut client| async move { client.park(ParkRequest { epoch }).await }).await?;
        let host_memory = link.provider.host_memory().await?;
        {
            let mut resumed_at = link.resumed_at.lock().await;
            // The figure is the sandbox's own word, so it is kept from overflowing a sum.
            if !self.db.record_memory(&link.address.id, parked.memory_bytes.min(1 << 44)).await? {
                return Ok(());
            }
            failpoint::hit("before_pause").await?;
            *resumed_at = None;
            rest(link).await?;
        }
        let Some(host_memory) = host_memory else { return Ok(()) };
        let limit = self.warm_memory.map_or(host_memory / 2, |limit| limit.0);
        self.db.cap_warm_memory(&link.provider.place().await?, limit).await
    }

    fn provider(&self, kind: ProviderKind) -> Arc<dyn Provider> {
        match kind {
            ProviderKind::Docker => self.docker.clone(),
            ProviderKind::AgentCore => self.agentcore.clone(),
        }
    }

    fn links(&self) -> MutexGuard<'_, HashMap<String, Arc<Link>>> {
        lock(&self.links)
    }
}

async fn rest(link: &Link) -> Result<(), Failure> {
    if !link.provider.keeps_pipes() {
        link.disconnect().await;
    }
    link.provider.pause(&link.address).await
}

impl Plan<'_> {
    /// Whether an existing sandbox is what a new one would be, and will live through a whole turn and its capture.
    pub fn suits(&self, sandbox: &StoredSandbox) -> bool {
        let timeout = self.agent.timeout.0;
        let needed = timeout + (timeout / 4).min(Duration::from_secs(900));
        sandbox.place == self.place
            && sandbox.fingerprint == self.blueprint.fingerprint
            && sandbox.life_left.is_none_or(|left| left > needed)
    }
}

impl Birth {
    fn new(plan: &Plan<'_>) -> Result<Self, Failure> {
        let id = hex::encode(rand::random::<[u8; 16]>());
        Ok(Self {
            address: Address { provider: plan.agent.provider, id, locator: plan.blueprint.locator.clone() },
            nonce: rand::random(),
            identity: Identity::generate().map_err(Failure::internal)?,
        })
    }

    fn record<'a>(&'a self, plan: &'a Plan<'_>) -> NewSandbox<'a> {
        NewSandbox {
            address: &self.address,
            agent: plan.agent_name,
            place: &plan.place,
            fingerprint: &plan.blueprint.fingerprint,
            lifetime: plan.blueprint.lifetime,
            nonce: &self.nonce,
            identity: &self.identity,
        }
    }
}
