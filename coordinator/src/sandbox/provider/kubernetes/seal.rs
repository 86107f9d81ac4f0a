//! Proves that a pod with `network = "none"` has no way out. A cluster may accept a NetworkPolicy and not enforce it.
//!
//! Each replica keeps two small pods: a **listener**, which accepts connections, and a **witness**, which is allowed
//! out. A new sandbox is asked to connect to the listener, and must fail. That shows nothing if the listener is dead or
//! closed to every pod, so the witness must reach it both before and after.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::handshake::{self, POD_PORT};
use cairn_shared::identity::Identity;
use cairn_shared::proto::supervisor::v1::Claim;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::cluster::Cluster;
use super::greeting;
use super::pod::{HELPER_LIFETIME, Order, Role};
use super::status::{Stage, Status};
use crate::model::{ContainerSettings, PodSettings, ReplicaId};
use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::Pipe;
use crate::support::error::ErrorKind;
use crate::support::random_id;

/// A policy engine learns of a new pod a moment after it starts.
const POLICY_DELAY: Duration = Duration::from_secs(15);
const PROBE_INTERVAL: Duration = Duration::from_millis(200);
const RENEW_AFTER: Duration = HELPER_LIFETIME.saturating_sub(Duration::from_secs(15 * 60));
const ACCEPT: &str = "or set the agent's pod.accept_open_network = true to run it without the proof";

pub struct Seal {
    replica: Option<ReplicaId>,
    kept: Arc<Mutex<Option<Helpers>>>,
}

#[derive(Clone)]
pub struct Helpers {
    listener: String,
    address: SocketAddr,
    witness: String,
    claim: Claim,
    since: Instant,
}

impl Seal {
    pub fn new(replica: Option<ReplicaId>) -> Self {
        Self { replica, kept: Arc::default() }
    }

    /// If they must be made, they have this agent's image and nodes, and other agents wait for them. So call this only
    /// once the agent's own pod has started.
    pub async fn helpers(
        &self,
        cluster: &Arc<Cluster>,
        container: &ContainerSettings,
        pod: &PodSettings,
    ) -> Result<Helpers, SandboxError> {
        let (cluster, container, pod) = (cluster.clone(), container.clone(), pod.clone());
        let (replica, mut kept) = (self.replica, self.kept.clone().lock_owned().await);
        // In a task of its own, so that a turn that is cancelled leaves no pod behind.
        let find_or_make = async move {
            match kept.take() {
                // Other proofs may still be using an old pair, so it is left to end at its deadline.
                Some(helpers) if helpers.since.elapsed() >= RENEW_AFTER => {}
                Some(helpers) if helpers.are_running(&cluster) => return Ok(kept.insert(helpers).clone()),
                Some(helpers) => helpers.discard(&cluster).await,
                None => {}
            }
            Ok(kept.insert(Helpers::make(&cluster, replica, &container, &pod).await?).clone())
        };
        tokio::spawn(find_or_make).await?
    }

    pub async fn close(&self, cluster: &Cluster) {
        let kept = self.kept.try_lock().ok().and_then(|mut kept| kept.take());
        if let Some(helpers) = kept {
            helpers.discard(cluster).await;
        }
    }
}

impl Helpers {
    /// `pipe` leads to a sandbox that has just been claimed, in which nothing of an agent's has run.
    pub async fn prove(&self, cluster: &Cluster, pipe: &mut impl Pipe) -> Result<(), SandboxError> {
        if !probe_until(pipe, self.address, false).await? {
            return Err(SandboxErrorKind::Insecure
                .because("the agent has network = \"none\", but its pod could connect to another, so the cluster does not enforce that")
                .with_remedy(format!("install the chart's NetworkPolicy and a network plugin that enforces it, {ACCEPT}")));
        }
        let witnessed = self.witness(cluster).await;
        if witnessed.is_err() {
            self.discard(cluster).await;
        }
        witnessed
    }

    async fn make(
        cluster: &Cluster,
        replica: Option<ReplicaId>,
        container: &ContainerSettings,
        pod: &PodSettings,
    ) -> Result<Self, SandboxError> {
        let claim = Claim {
            version: handshake::VERSION.into(),
            nonce: rand::random::<[u8; 32]>().into(),
            client_certificate: Identity::generate().map_err(SandboxError::internal)?.certificate,
            idle_seconds: HELPER_LIFETIME.as_secs().try_into().map_err(SandboxError::internal)?,
        };
        let order = |role| Order { role, replica, ..Order::new(random_id(), &claim, container, pod) };
        let (listener, witness, since) = (order(Role::Listener), order(Role::Witness), Instant::now());
        let made = async {
            let (address, _) = tokio::try_join!(cluster.start(&listener), cluster.start(&witness))?;
            let (address, claim) = (SocketAddr::new(address, POD_PORT), claim.clone());
            let helpers = Self { listener: listener.id.clone(), address, witness: witness.id.clone(), claim, since };
            helpers.witness(cluster).await.map(|()| helpers)
        };
        let made = made.await;
        if made.is_err() {
            tokio::join!(discard(cluster, &listener.id), discard(cluster, &witness.id));
        }
        made
    }

    /// Fails unless the witness reaches the listener.
    async fn witness(&self, cluster: &Cluster) -> Result<(), SandboxError> {
        let attempt = async {
            let (_, mut pipe) = cluster.claim(&self.witness, &self.claim).await?;
            if probe_until(&mut pipe, self.address, true).await? {
                return Ok(true);
            }
            greeting::greet(&mut cluster.dial(&self.listener).await?).await.map(|_| false)
        };
        match attempt.await {
            Ok(true) => Ok(()),
            Ok(false) => Err(SandboxErrorKind::Insecure
                .because("network = \"none\" cannot be proved, since even a pod that is allowed out cannot reach Cairn's listener")
                .with_remedy(format!("install the chart's NetworkPolicy, which lets the namespace's pods reach it, {ACCEPT}"))),
            Err(error) => {
                Err(SandboxErrorKind::Unreachable.because("a pod for the proof of no network has failed").caused_by(error))
            }
        }
    }

    fn are_running(&self, cluster: &Cluster) -> bool {
        let is_lasting = |status: Status| matches!(status.stage, Stage::Running(_)) && !status.is_being_deleted;
        [&self.listener, &self.witness].into_iter().all(|id| cluster.pods.get(id).is_some_and(is_lasting))
    }

    async fn discard(&self, cluster: &Cluster) {
        tokio::join!(discard(cluster, &self.listener), discard(cluster, &self.witness));
    }
}

/// Returns whether the probe came to give `expected`.
async fn probe_until(pipe: &mut impl Pipe, address: SocketAddr, expected: bool) -> Result<bool, SandboxError> {
    let began = Instant::now();
    while greeting::probe(pipe, address).await? != expected {
        if began.elapsed() > POLICY_DELAY {
            return Ok(false);
        }
        sleep(PROBE_INTERVAL).await;
    }
    Ok(true)
}

/// If this fails, the pod ends at its deadline, and the reconciler removes it.
async fn discard(cluster: &Cluster, id: &str) {
    if let Err(error) = cluster.delete(id, 1).await {
        tracing::debug!(failure = error.explain(), "cannot remove a pod of the seal");
    }
}
