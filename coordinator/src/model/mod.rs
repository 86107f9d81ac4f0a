mod agent;
mod checkpoint;
mod hosts;
mod ids;
mod name;
mod provider;
pub mod repository;
mod run;
mod schedule;
mod session;
mod token;

pub use agent::{AccessPolicy, Agent, HarnessSettings, McpServer};
pub use checkpoint::{Checkpoint, CheckpointName, CheckpointOrigin, CheckpointRef, CheckpointSummary};
pub use hosts::{HostList, parse_host};
pub use ids::*;
pub use name::Name;
pub use provider::{
    Address, AgentCoreRuntime, AgentCoreSettings, Capacity, DockerSettings, ProviderKind, ProviderSettings,
    WorkspaceStorage,
};
pub use run::{Excerpt, Phase, Run, RunFailure, RunState, RunStatus, SandboxUse, Submission, Work};
pub use schedule::{Firing, FiringOutcome, Schedule, ScheduleDefinition};
pub use session::{Session, SessionSandbox};
pub use token::{Role, Token};
