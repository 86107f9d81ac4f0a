//! What each provider needs to know to make an agent's sandbox, and to find it again.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::support::units::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProviderKind {
    Docker,
    AgentCore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkspaceStorage {
    Tmpfs,
    Disk,
}

/// All that is needed to find a sandbox again. The database has it before the sandbox exists.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub provider: ProviderKind,
    /// 32 random hexadecimal digits, never reused.
    pub id: String,
    /// What else the provider needs to find it: the image's id on Docker, and the runtime on AgentCore.
    pub locator: String,
}

#[derive(Clone, Debug)]
pub enum ProviderSettings {
    Docker(DockerSettings),
    AgentCore(AgentCoreSettings),
}

/// docs/configuration.md describes the keys of the same names.
#[derive(Clone, Debug)]
pub struct DockerSettings {
    pub image: String,
    pub cpus: f64,
    pub memory: Size,
    pub processes: u32,
    pub storage: WorkspaceStorage,
    pub workspace_size: Size,
    pub home_size: Size,
    pub state_size: Size,
    pub tmp_size: Size,
    pub network: String,
}

#[derive(Clone, Debug)]
pub struct AgentCoreSettings {
    pub runtime: AgentCoreRuntime,
    /// How long after its start AgentCore ends a microVM.
    pub lifetime: Duration,
}

/// An AgentCore runtime and one of its endpoints. Its text form is a sandbox's [`Address::locator`].
#[derive(Clone, Debug)]
pub struct AgentCoreRuntime {
    pub arn: String,
    pub qualifier: String,
    pub region: String,
    domain: &'static str,
}

/// How much a sandbox can hold. A checkpoint that would not fit is refused, since it could never be restored.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub memory: Size,
    /// On tmpfs, files count against the memory and against these sizes. On disk they count against none of them.
    pub storage: WorkspaceStorage,
    pub workspace_size: Size,
    pub home_size: Size,
    pub state_size: Size,
}

impl ProviderKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::AgentCore => "agentcore",
        }
    }
}

impl ProviderSettings {
    pub fn kind(&self) -> ProviderKind {
        match self {
            Self::Docker(_) => ProviderKind::Docker,
            Self::AgentCore(_) => ProviderKind::AgentCore,
        }
    }

    /// How much a sandbox with these settings can hold. `None` where Cairn does not choose its size.
    pub fn capacity(&self) -> Option<Capacity> {
        match *self {
            Self::Docker(DockerSettings { memory, storage, workspace_size, home_size, state_size, .. }) => {
                Some(Capacity { memory, storage, workspace_size, home_size, state_size })
            }
            Self::AgentCore(_) => None,
        }
    }
}

impl AgentCoreRuntime {
    pub fn from_locator(locator: &str) -> Option<Self> {
        locator.split_once(' ').and_then(|(arn, qualifier)| Self::new(arn, qualifier))
    }

    pub fn is_valid_qualifier(qualifier: &str) -> bool {
        is_plain(qualifier)
    }

    /// Parses `arn`. `None` if it is not the ARN of an AgentCore runtime.
    pub fn new(arn: &str, qualifier: &str) -> Option<Self> {
        let ["arn", partition, "bedrock-agentcore", region, account, resource] = arn.split(':').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        [partition, region, account, resource.strip_prefix("runtime/")?].into_iter().all(is_plain).then(|| Self {
            arn: arn.to_owned(),
            qualifier: qualifier.to_owned(),
            region: region.to_owned(),
            domain: if partition == "aws-cn" { "amazonaws.com.cn" } else { "amazonaws.com" },
        })
    }

    pub fn public_endpoint(&self) -> String {
        format!("https://bedrock-agentcore.{}.{}", self.region, self.domain)
    }

    pub fn websocket_path(&self) -> String {
        format!("/runtimes/{}/ws?qualifier={}", self.arn.replace(':', "%3A").replace('/', "%2F"), self.qualifier)
    }
}

impl fmt::Display for AgentCoreRuntime {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.arn, self.qualifier)
    }
}

/// Whether `word` is non-empty and needs no escaping in a URL.
fn is_plain(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
