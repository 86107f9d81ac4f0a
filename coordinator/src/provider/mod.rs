//! Where sandboxes run. A provider knows nothing of sessions, and cannot be fenced.

pub mod agentcore;
pub mod docker;
pub mod greeting;

use std::time::Duration;

use async_trait::async_trait;
use cairn_shared::proto::supervisor::v1::{Claim, ClaimReply};
use cairn_shared::{Failure, Reason};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::config::{Agent, ProviderKind};

/// Bytes to and from a supervisor, ready for TLS.
pub trait Pipe: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Pipe for T {}

/// All that is needed to find a sandbox again. The database has it before the sandbox exists.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub provider: ProviderKind,
    /// 32 random hexadecimal digits, never reused.
    pub id: String,
    /// The provider's own note of where it is, from [`Blueprint::locator`].
    pub locator: String,
}

/// What a provider would make for an agent right now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blueprint {
    /// Differs whenever a sandbox would: another image, other limits, another network.
    pub fingerprint: String,
    pub locator: String,
    /// How long after its creation the provider ends a sandbox by itself.
    pub lifetime: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Also the answer of a provider that cannot look without side effects.
    Running,
    Paused,
    Gone {
        out_of_memory: bool,
    },
}

/// Every call is bounded in time. `provider_unavailable` and `sandbox_unreachable` mean that trying again may help,
/// and `sandbox_lost` that this sandbox will never answer.
#[async_trait]
pub trait Provider: Send + Sync {
    /// Equal for replicas that reach the same sandboxes.
    async fn place(&self) -> Result<String, Failure>;

    /// The memory of the host that warm sandboxes share, if they share one.
    async fn host_memory(&self) -> Result<Option<u64>, Failure>;

    async fn blueprint(&self, agent: &Agent) -> Result<Blueprint, Failure>;

    /// Starts a sandbox and claims it. Returns the supervisor's acceptance, and a pipe if the claim left one open.
    async fn create(
        &self,
        address: &Address,
        agent: &Agent,
        claim: &Claim,
    ) -> Result<(ClaimReply, Option<Box<dyn Pipe>>), Failure>;

    /// Opens a pipe to a claimed sandbox. One that turns out to be unclaimed is lost.
    async fn connect(&self, address: &Address) -> Result<Box<dyn Pipe>, Failure>;

    async fn condition(&self, address: &Address) -> Result<Condition, Failure>;

    /// Whether a pipe may stay open while its sandbox is paused.
    fn keeps_pipes(&self) -> bool;

    /// Succeeds if it is already paused.
    async fn pause(&self, address: &Address) -> Result<(), Failure>;

    /// Succeeds if it is already running.
    async fn resume(&self, address: &Address) -> Result<(), Failure>;

    /// Removes the sandbox and its volumes. Succeeds if they are already gone.
    async fn destroy(&self, address: &Address) -> Result<(), Failure>;

    /// This deployment's sandboxes, and those that left only volumes behind, where the provider can tell.
    async fn list(&self) -> Result<Vec<Address>, Failure>;
}

/// For a sandbox that was killed for using more than its memory.
pub fn out_of_memory() -> Failure {
    Reason::OutOfMemory
        .because("the sandbox ran out of memory, which counts files on tmpfs; raise the agent's `memory`")
}
