//! Where sandboxes run. A provider knows nothing of sessions, and cannot be fenced.

pub mod agentcore;
pub mod docker;
pub mod greeting;
pub mod kubernetes;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use cairn_shared::proto::supervisor::v1::{Claim, ClaimReply};

use self::agentcore::AgentCore;
use self::docker::Docker;
use self::kubernetes::Kubernetes;
use crate::config::Config;
use crate::model::{Address, ProviderKind, ProviderSettings, ReplicaId};
use crate::sandbox::SandboxError;
use crate::support::Pipe;

/// One of each. None contacts its platform until it is used.
pub struct Providers {
    docker: Arc<Docker>,
    agentcore: Arc<AgentCore>,
    kubernetes: Arc<Kubernetes>,
}

/// What a provider would make for an agent right now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blueprint {
    /// Differs whenever a sandbox would: another image, other limits, another network.
    pub fingerprint: String,
    /// What the provider starts the sandbox from: an image, or an AgentCore runtime.
    pub locator: String,
    /// How long after its creation the provider ends a sandbox by itself.
    pub lifetime: Option<Duration>,
    /// Whether the provider and the image can use layers.
    pub has_layers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The sandbox is running, or the provider cannot check without side effects.
    Running,
    Paused,
    Gone {
        out_of_memory: bool,
    },
}

/// A platform's notice that it is ending a sandbox.
#[derive(Clone, Debug)]
pub struct Eviction {
    pub error: SandboxError,
    pub ends_at: SystemTime,
}

/// A platform that runs sandboxes. Every call has a timeout, and an error's kind says whether a retry may help.
#[async_trait]
pub trait Provider: Send + Sync {
    /// Names where this provider's sandboxes can be reached from. Replicas with the same place reach the same ones.
    async fn place(&self) -> Result<String, SandboxError>;

    /// Tries the platform without starting a sandbox, and describes it.
    async fn check(&self) -> Result<String, SandboxError>;

    /// The memory of the host that warm sandboxes share, if they share one.
    async fn host_memory(&self) -> Result<Option<u64>, SandboxError>;

    async fn blueprint(&self, settings: &ProviderSettings) -> Result<Blueprint, SandboxError>;

    /// Starts a sandbox and claims it. Returns the supervisor's acceptance, and a pipe if the claim left one open.
    async fn create(
        &self,
        address: &Address,
        settings: &ProviderSettings,
        claim: &Claim,
    ) -> Result<(ClaimReply, Option<Box<dyn Pipe>>), SandboxError>;

    /// Opens a pipe to a claimed sandbox. One that turns out to be unclaimed is lost.
    async fn connect(&self, address: &Address) -> Result<Box<dyn Pipe>, SandboxError>;

    async fn condition(&self, address: &Address) -> Result<Condition, SandboxError>;

    /// It makes no call, so it can be asked often.
    fn eviction(&self, _: &Address) -> Option<Eviction> {
        None
    }

    /// Whether a pipe may stay open while its sandbox is paused.
    fn keeps_pipes(&self) -> bool;

    /// Succeeds if it is already paused.
    async fn pause(&self, address: &Address) -> Result<(), SandboxError>;

    /// Succeeds if it is already running.
    async fn resume(&self, address: &Address) -> Result<(), SandboxError>;

    /// Removes the sandbox and its volumes. Succeeds if they are already gone.
    async fn destroy(&self, address: &Address) -> Result<(), SandboxError>;

    /// This deployment's sandboxes, and those that left only volumes behind, where the provider can tell.
    async fn list(&self) -> Result<Vec<Address>, SandboxError>;

    /// What the provider keeps running for each replica's own use, which `destroy` removes. It makes no call.
    fn helpers(&self) -> Vec<(ReplicaId, Address)> {
        Vec::new()
    }

    /// Before the replica exits: removes what the provider keeps for its own use.
    async fn close(&self) {}
}

/// What a new sandbox does with the layer that has this id.
#[derive(Clone, Copy)]
pub enum LayerUse<'a> {
    Fill(&'a str),
    Mount(&'a str),
}

/// A provider that keeps layers on the replica's own host.
#[async_trait]
pub trait LayerHost: Provider {
    /// Like `create`, for a sandbox that uses a layer.
    async fn create_on_layer(
        &self,
        address: &Address,
        settings: &ProviderSettings,
        claim: &Claim,
        layer_use: LayerUse<'_>,
    ) -> Result<(ClaimReply, Option<Box<dyn Pipe>>), SandboxError>;

    /// Readies what a sandbox on a layer will need.
    async fn prepare_for_layers(&self, image: &str, settings: &ProviderSettings) -> Result<(), SandboxError>;

    /// Replaces the preparations that sandboxes have used up. It is called every second.
    async fn renew_preparations(&self) -> Result<(), SandboxError>;

    /// Removes those that dead replicas have left.
    async fn remove_leaked_preparations(&self) -> Result<(), SandboxError>;

    /// Returns false, and removes nothing, while a sandbox has the layer.
    async fn remove_layer(&self, id: &str) -> Result<bool, SandboxError>;

    /// The ids of this deployment's layers.
    async fn list_layers(&self) -> Result<Vec<String>, SandboxError>;
}

impl Providers {
    pub fn new(config: &Config, deployment: &str, replica: Option<ReplicaId>) -> Self {
        Self {
            docker: Arc::new(Docker::new(&config.docker, deployment)),
            agentcore: Arc::new(AgentCore::new(&config.agentcore)),
            kubernetes: Arc::new(Kubernetes::new(&config.kubernetes, deployment, replica)),
        }
    }

    pub fn get(&self, kind: ProviderKind) -> Arc<dyn Provider> {
        match kind {
            ProviderKind::Docker => self.docker.clone(),
            ProviderKind::AgentCore => self.agentcore.clone(),
            ProviderKind::Kubernetes => self.kubernetes.clone(),
        }
    }

    pub fn layer_host(&self) -> &dyn LayerHost {
        &*self.docker
    }

    pub async fn close(&self) {
        for kind in ProviderKind::ALL {
            self.get(kind).close().await;
        }
    }
}

/// The error for settings that were given to the wrong provider.
fn foreign_settings() -> SandboxError {
    SandboxError::internal("a provider was given another provider's settings")
}
