//! Sandboxes as pods in one namespace of a Kubernetes cluster.
//!
//! The API server makes and removes pods, and one watch tells how they all stand. In the cluster, pipes go straight to a
//! pod's address. So checkpoints do not pass through the API server, and a running turn does not need it.

mod admitted;
mod cluster;
mod pod;
mod seal;
mod status;
mod watch;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use cairn_shared::proto::supervisor::v1::{Claim, ClaimReply};
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use self::cluster::Cluster;
use self::pod::{Order, Role};
use self::seal::Seal;
use self::status::Stage;
use super::{Blueprint, Condition, Eviction, Provider, greeting};
use crate::config::KubernetesConfig;
use crate::model::{Address, ProviderKind, ProviderSettings, ReplicaId};
use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::Pipe;
use crate::support::backoff::Backoff;

/// How long a new pipe waits for an API server that is away, if it needs one.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(5 * 60);

pub struct Kubernetes {
    config: KubernetesConfig,
    deployment: String,
    cluster: OnceCell<Arc<Cluster>>,
    seal: Seal,
}

impl Kubernetes {
    pub fn new(config: &KubernetesConfig, deployment: &str, replica: Option<ReplicaId>) -> Self {
        Self {
            config: config.clone(),
            deployment: deployment.to_owned(),
            cluster: OnceCell::new(),
            seal: Seal::new(replica),
        }
    }

    async fn cluster(&self) -> Result<&Arc<Cluster>, SandboxError> {
        self.cluster.get_or_try_init(async || Ok(Arc::new(Cluster::open(&self.config, &self.deployment).await?))).await
    }
}

#[async_trait]
impl Provider for Kubernetes {
    async fn place(&self) -> Result<String, SandboxError> {
        Ok(ProviderKind::Kubernetes.name().to_owned())
    }

    async fn check(&self) -> Result<String, SandboxError> {
        self.cluster().await?.check().await
    }

    async fn host_memory(&self) -> Result<Option<u64>, SandboxError> {
        Ok(None)
    }

    /// Only a node knows what an image's name stands for, so a new image must have a new name.
    async fn blueprint(&self, settings: &ProviderSettings) -> Result<Blueprint, SandboxError> {
        let ProviderSettings::Kubernetes(container, pod) = settings else { return Err(super::foreign_settings()) };
        let (id, claim_digest) = (String::new(), String::new());
        let order = Order { id, claim_digest, role: Role::Sandbox, replica: None, container, pod };
        let described = format!("{:?} {} {}", self.config.namespace, pod.accept_open_network, order.describe(""));
        let fingerprint = hex::encode(Sha256::digest(described));
        Ok(Blueprint { fingerprint, locator: container.image.clone(), lifetime: None, has_layers: false })
    }

    async fn create(
        &self,
        address: &Address,
        settings: &ProviderSettings,
        claim: &Claim,
    ) -> Result<(ClaimReply, Option<Box<dyn Pipe>>), SandboxError> {
        let ProviderSettings::Kubernetes(container, pod) = settings else { return Err(super::foreign_settings()) };
        let (cluster, order) = (self.cluster().await?, Order::new(address.id.clone(), claim, container, pod));
        cluster.start(&order).await?;
        let needs_proof = container.network == "none" && !pod.accept_open_network;
        let helpers = if needs_proof { Some(self.seal.helpers(cluster, container, pod).await?) } else { None };
        let (reply, mut pipe) = cluster.claim(&address.id, claim).await?;
        if let Some(helpers) = helpers {
            helpers.prove(cluster, &mut pipe).await?;
        }
        greeting::begin_tls(&mut pipe).await.map(|()| (reply, Some(pipe)))
    }

    async fn connect(&self, address: &Address) -> Result<Box<dyn Pipe>, SandboxError> {
        let (cluster, began, mut backoff) = (self.cluster().await?, Instant::now(), Backoff::default());
        loop {
            match cluster.dial(&address.id).await {
                Ok(mut pipe) => return greeting::rejoin(&mut pipe).await.map(|()| pipe),
                Err(error)
                    if error.kind == SandboxErrorKind::ProviderUnavailable && began.elapsed() < OUTAGE_TIMEOUT =>
                {
                    backoff.wait().await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn condition(&self, address: &Address) -> Result<Condition, SandboxError> {
        Ok(match self.cluster().await?.status(&address.id).await?.stage {
            Stage::Starting(_) | Stage::Running(_) => Condition::Running,
            Stage::Ended(error) => Condition::Gone { out_of_memory: error.kind == SandboxErrorKind::OutOfMemory },
        })
    }

    fn eviction(&self, address: &Address) -> Option<Eviction> {
        self.cluster.get()?.pods.get(&address.id)?.eviction
    }

    fn keeps_pipes(&self) -> bool {
        true
    }

    /// Kubernetes cannot pause a pod. The supervisor has already stopped the agent's processes.
    async fn pause(&self, _: &Address) -> Result<(), SandboxError> {
        Ok(())
    }

    async fn resume(&self, _: &Address) -> Result<(), SandboxError> {
        Ok(())
    }

    async fn destroy(&self, address: &Address) -> Result<(), SandboxError> {
        self.cluster().await?.remove(&address.id).await
    }

    async fn list(&self) -> Result<Vec<Address>, SandboxError> {
        if self.config.namespace.is_none() {
            return Ok(Vec::new());
        }
        // The pods of the seal have no row, so they are listed only once no replica can be using them.
        let is_listed = |status: &status::Status| {
            let is_spent = matches!(status.stage, Stage::Ended(_))
                || status.created_at + 2 * pod::HELPER_LIFETIME < SystemTime::now();
            !status.is_being_deleted && (status.is_sandbox || is_spent)
        };
        let ids = self.cluster().await?.pods.ids_where(is_listed).into_iter();
        Ok(ids.map(address).collect())
    }

    fn helpers(&self) -> Vec<(ReplicaId, Address)> {
        let Some(Cluster { pods, .. }) = self.cluster.get().map(Arc::as_ref) else { return Vec::new() };
        let ids = pods.ids_where(|status| status.replica.is_some() && !status.is_being_deleted);
        ids.into_iter().filter_map(|id| Some((pods.get(&id)?.replica?, address(id)))).collect()
    }

    async fn close(&self) {
        if let Some(cluster) = self.cluster.get() {
            self.seal.close(cluster).await;
        }
    }
}

fn address(id: String) -> Address {
    Address { provider: ProviderKind::Kubernetes, id, locator: String::new() }
}
