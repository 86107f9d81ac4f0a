//! The life of a sandbox: recorded, created and claimed, paused between turns, and destroyed once retired.

mod connection;
mod error;
mod layers;
pub mod provider;
mod reconcile;
mod spares;
mod visit;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use cairn_shared::handshake;
use cairn_shared::identity::Identity;
use cairn_shared::proto::supervisor::v1::{Claim, ParkRequest};
use cairn_shared::sync::lock;
pub use connection::{CALL_TIMEOUT, Client, LONG_CALL_TIMEOUT, SupervisorConnection};
pub use error::{SandboxError, SandboxErrorKind};
pub use spares::{EarlyHarness, SPARE_LIFETIME, SpareContents, SpareOrder};
use tokio::time::Instant;
pub use visit::{LONE_EPOCH, VisitSandbox};

use crate::config::Config;
use crate::db::{Database, Lease, NewSandbox, StoredSandbox, failpoint, retry_while_down};
use crate::model::{Address, Agent, Epoch, Generation, Layer, Name, ProviderKind};
use crate::sandbox::provider::{Blueprint, LayerUse, Provider, Providers};
use crate::support::error::ErrorKind;
use crate::support::random_id;
use crate::support::units::Size;

/// How long a supervisor waits for a coordinator, beyond its warm window, before it exits.
const ABANDONED_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// The most time that is allowed for a capture, in judging whether a sandbox will live through another turn.
const LONGEST_CAPTURE: Duration = Duration::from_secs(15 * 60);
/// How long after a commit the sandbox is paused. A turn that follows sooner avoids the pause and the resume. An
/// unoptimised build takes several times as long to begin the next turn, so it waits longer.
const PAUSE_DELAY: Duration = Duration::from_millis(if cfg!(debug_assertions) { 300 } else { 50 });
/// The same on a replica that has more turns than cores, where the next turn is slower to come and a pause delays others.
const BUSY_PAUSE_DELAY: Duration = Duration::from_secs(2);

pub struct Sandboxes {
    db: Database,
    providers: Providers,
    /// `limits.warm_memory`, which a reload can change.
    pub warm_memory: ArcSwapOption<Size>,
    connections: Mutex<HashMap<String, Arc<SupervisorConnection>>>,
    spares: spares::Spares,
    layers: layers::Layers,
}

/// A sandbox that serves a session.
#[derive(Clone)]
pub struct Sandbox {
    pub connection: Arc<SupervisorConnection>,
    pub generation: Generation,
    /// When its provider ends it, if it does.
    pub ends_at: Option<Instant>,
}

/// The sandbox that this replica would create for an agent now. Existing ones are compared with it before reuse.
pub struct Plan<'a> {
    pub agent_name: &'a Name,
    pub agent: &'a Agent,
    provider: Arc<dyn Provider>,
    place: String,
    blueprint: Blueprint,
}

/// A new sandbox's address and keys. They are recorded in the database before the sandbox is created.
struct Registration {
    address: Address,
    nonce: [u8; 32],
    identity: Identity,
}

impl Sandboxes {
    pub fn new(config: &Config, db: Database, deployment: &str) -> Self {
        Self {
            providers: Providers::new(config, deployment, Some(db.replica())),
            db,
            warm_memory: ArcSwapOption::from_pointee(config.limits.warm_memory),
            connections: Mutex::default(),
            spares: spares::Spares::default(),
            layers: layers::Layers::new(&config.docker),
        }
    }

    /// The place of the sandboxes that this replica reaches through a provider. Empty if the provider is unavailable.
    pub async fn place(&self, kind: ProviderKind) -> String {
        self.providers.get(kind).place().await.unwrap_or_default()
    }

    pub async fn plan<'a>(&self, agent_name: &'a Name, agent: &'a Agent) -> Result<Plan<'a>, SandboxError> {
        let provider = self.providers.get(agent.provider.kind());
        let (place, blueprint) = (provider.place().await?, provider.blueprint(&agent.provider).await?);
        Ok(Plan { agent_name, agent, provider, place, blueprint })
    }

    /// Resumes a sandbox that already exists, for the holder of this epoch.
    pub async fn resume(&self, stored: &StoredSandbox, epoch: Epoch) -> Result<Sandbox, SandboxError> {
        let provider = self.providers.get(stored.address.provider);
        if provider.place().await? != stored.place {
            return Err(SandboxErrorKind::Unreachable.because(
                "the sandbox is on a Docker daemon that no running replica reaches; send the prompt again, and the \
                 head is restored here",
            ));
        }
        let new = || {
            SupervisorConnection::new(
                stored.address.clone(),
                provider,
                stored.identity.clone(),
                stored.server_certificate.clone(),
            )
        };
        let connection = self.connections().entry(stored.address.id.clone()).or_insert_with(|| Arc::new(new())).clone();
        connection.begin_epoch(epoch);
        if connection.has_pipe() {
            // Do not wait for Docker's reply to the unpause, which comes well after the container is running again. A
            // call that is sent too early just waits in the open pipe.
            connection.resume_soon();
        } else {
            connection.resume().await;
        }
        Ok(Sandbox {
            connection,
            generation: stored.generation,
            ends_at: stored.life_left.map(|left| Instant::now() + left),
        })
    }

    /// Begins to resume a warm sandbox while its next run is still being queued. That needs no lease, since the agent's
    /// processes stay frozen until a turn thaws them.
    pub fn resume_early(&self, sandbox_id: &str) {
        if let Some(connection) = self.connections().get(sandbox_id) {
            connection.resume_soon();
        }
    }

    /// The place that this replica reaches and others may not. Empty if it has none.
    pub async fn own_place(&self) -> String {
        self.providers.layer_host().place().await.unwrap_or_default()
    }

    /// Records, starts and claims a new sandbox as the session's next generation, and retires its last one.
    pub async fn create(&self, lease: &Lease, plan: &Plan<'_>, layer: Option<&Layer>) -> Result<Sandbox, SandboxError> {
        let registration = Registration::new(plan)?;
        let record = registration.record(plan);
        failpoint::hit("before_record_sandbox").await?;
        let generation = retry_while_down(|| self.db.record_sandbox(lease, &record)).await?;
        failpoint::hit("before_create_sandbox").await?;
        let ends_at = plan.blueprint.lifetime.map(|lifetime| Instant::now() + lifetime);
        let connection = self.start(registration, plan, layer.map(|layer| LayerUse::Mount(&layer.id))).await?;
        connection.begin_epoch(lease.epoch);
        Ok(Sandbox { connection, generation, ends_at })
    }

    /// Starts and claims a sandbox that is already recorded, and stores its supervisor's certificate.
    async fn start(
        &self,
        registration: Registration,
        plan: &Plan<'_>,
        layer_use: Option<LayerUse<'_>>,
    ) -> Result<Arc<SupervisorConnection>, SandboxError> {
        let Registration { address, nonce, identity } = registration;
        let claim = Claim {
            version: handshake::VERSION.into(),
            nonce: nonce.to_vec(),
            client_certificate: identity.certificate.clone(),
            idle_seconds: u32::try_from((plan.agent.warm.0 + ABANDONED_TIMEOUT).as_secs()).unwrap_or(u32::MAX),
        };
        let (reply, pipe) = match layer_use {
            Some(layer_use) => {
                self.providers.layer_host().create_on_layer(&address, &plan.agent.provider, &claim, layer_use).await?
            }
            None => plan.provider.create(&address, &plan.agent.provider, &claim).await?,
        };
        failpoint::hit("after_create_sandbox").await?;
        let connection = Arc::new(SupervisorConnection::new(
            address,
            plan.provider.clone(),
            identity,
            reply.server_certificate.clone(),
        ));
        if let Some(pipe) = pipe {
            connection.adopt(pipe).await;
        }
        self.connections().insert(connection.address.id.clone(), connection.clone());
        retry_while_down(|| self.db.record_certificate(&connection.address.id, &reply.server_certificate)).await?;
        failpoint::hit("after_claim_sandbox").await?;
        Ok(connection)
    }

    /// Pauses a sandbox after a commit, unless the next turn already has it. Then, if the host's warm sandboxes are
    /// over `limits.warm_memory`, retires the least recently used.
    pub async fn pause_after_turn(
        &self,
        connection: &SupervisorConnection,
        Epoch(epoch): Epoch,
        is_busy: bool,
    ) -> Result<(), SandboxError> {
        tokio::time::sleep(if is_busy { BUSY_PAUSE_DELAY } else { PAUSE_DELAY }).await;
        if connection.epoch() != Epoch(epoch) {
            return Ok(());
        }
        let usage =
            connection.call(CALL_TIMEOUT, |mut client| async move { client.park(ParkRequest { epoch }).await }).await?;
        let host_memory = connection.provider.host_memory().await?;
        {
            let _alone = connection.pausing.lock().await;
            // The sandbox reports this figure and is untrusted, so it is capped to keep sums from overflowing.
            if !self.db.record_memory(&connection.address.id, usage.memory_bytes.min(1 << 44)).await? {
                return Ok(());
            }
            failpoint::hit("before_pause").await?;
            pause(connection).await?;
        }
        let Some(host_memory) = host_memory else { return Ok(()) };
        let limit = self.warm_memory.load_full().map_or(host_memory / 2, |limit| limit.0);
        Ok(self.db.cap_warm_memory(&connection.provider.place().await?, limit).await?)
    }

    fn connections(&self) -> MutexGuard<'_, HashMap<String, Arc<SupervisorConnection>>> {
        lock(&self.connections)
    }
}

async fn pause(connection: &SupervisorConnection) -> Result<(), SandboxError> {
    connection.may_be_paused();
    if !connection.provider.keeps_pipes() {
        connection.disconnect().await;
    }
    connection.provider.pause(&connection.address).await
}

impl Plan<'_> {
    /// What its sandboxes are started from, such as an image's id.
    pub fn image(&self) -> &str {
        &self.blueprint.locator
    }

    /// Whether an existing sandbox is what a new one would be, and will live through a whole turn and its capture.
    pub fn can_reuse(&self, sandbox: &StoredSandbox) -> bool {
        let timeout = self.agent.timeout.0;
        let needed = timeout + (timeout / 4).min(LONGEST_CAPTURE);
        sandbox.place == self.place
            && sandbox.fingerprint == self.blueprint.fingerprint
            && self.provider.eviction(&sandbox.address).is_none()
            && sandbox.life_left.is_none_or(|left| left > needed)
    }
}

impl Registration {
    fn new(plan: &Plan<'_>) -> Result<Self, SandboxError> {
        let id = random_id();
        Ok(Self {
            address: Address { provider: plan.agent.provider.kind(), id, locator: plan.blueprint.locator.clone() },
            nonce: rand::random(),
            identity: Identity::generate().map_err(SandboxError::internal)?,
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
