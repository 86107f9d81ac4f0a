//! An agent's settings. A run stores them, so they name secrets and never hold them.

use std::collections::BTreeMap;

use cairn_shared::exclusion::Exclusions;
use cairn_shared::harness::HarnessKind;
use serde::{Deserialize, Serialize};

use super::{Fault, Size, Span, check};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    /// Optional only in the file, where an agent that is named after its harness need not repeat it.
    pub(super) harness: Option<HarnessKind>,
    pub model: Option<String>,
    pub system_prompt: Option<String>,
    pub instructions: Option<String>,
    pub allowed_tools: Vec<String>,
    pub denied_tools: Vec<String>,
    pub mcp_servers: BTreeMap<String, McpServer>,
    pub max_steps: Option<u32>,
    pub budget_usd: Option<f64>,
    pub reasoning_effort: Option<String>,
    pub env: BTreeMap<String, String>,
    /// Variables of the coordinator that are passed into the sandbox.
    pub env_from: Vec<String>,
    /// The harness reaches its model by itself, with credentials in its environment.
    pub direct_model: bool,
    pub timeout: Span,

    pub warm: Span,
    pub spare: u32,
    pub keep_checkpoints: u32,
    pub exclude: Vec<String>,

    pub provider: ProviderKind,
    pub image: String,
    pub cpus: f64,
    pub memory: Size,
    pub processes: u32,
    pub storage: Storage,
    pub workspace_size: Size,
    pub home_size: Size,
    pub state_size: Size,
    pub tmp_size: Size,
    pub network: String,
    pub runtime_arn: Option<String>,
    pub runtime_qualifier: Option<String>,
    pub runtime_lifetime: Span,

    pub allow_hosts: Vec<String>,
    pub allow_private_hosts: Vec<String>,
    pub web_fetch: bool,
    pub repository: Option<Repository>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProviderKind {
    Docker,
    AgentCore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    Tmpfs,
    Disk,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct McpServer {
    pub command: Option<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub url: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Repository {
    pub url: Option<String>,
    pub branch: Option<String>,
    pub token_env: Option<String>,
    /// 0 fetches the whole history. The default is 1.
    pub depth: Option<u32>,
    pub allow_urls: Vec<String>,
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            harness: None,
            model: None,
            system_prompt: None,
            instructions: None,
            allowed_tools: Vec::new(),
            denied_tools: Vec::new(),
            mcp_servers: BTreeMap::new(),
            max_steps: None,
            budget_usd: None,
            reasoning_effort: None,
            env: BTreeMap::new(),
            env_from: Vec::new(),
            direct_model: false,
            timeout: Span::seconds(3600),
            warm: Span::seconds(300),
            spare: 0,
            keep_checkpoints: 100,
            exclude: Vec::new(),
            provider: ProviderKind::Docker,
            image: "cairn-sandbox:latest".to_owned(),
            cpus: 2.0,
            memory: Size::mib(4096),
            processes: 512,
            storage: Storage::Tmpfs,
            workspace_size: Size::mib(2048),
            home_size: Size::mib(512),
            state_size: Size::mib(512),
            tmp_size: Size::mib(512),
            network: "none".to_owned(),
            runtime_arn: None,
            runtime_qualifier: None,
            runtime_lifetime: Span::seconds(8 * 3600),
            allow_hosts: Vec::new(),
            allow_private_hosts: Vec::new(),
            web_fetch: false,
            repository: None,
        }
    }
}

impl ProviderKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::AgentCore => "agentcore",
        }
    }
}

impl Agent {
    pub fn new(harness: HarnessKind) -> Self {
        Self { harness: Some(harness), ..Self::default() }
    }

    pub fn harness(&self) -> HarnessKind {
        self.harness.unwrap_or(HarnessKind::Claude)
    }

    pub(super) fn validate(&self) -> Result<(), Fault> {
        self.validate_harness_settings()?;
        self.validate_sandbox()?;
        check(!self.timeout.0.is_zero(), "timeout", "must be more than 0s")?;
        check(self.keep_checkpoints > 0, "keep_checkpoints", "must be at least 1")?;
        let exclusions = Exclusions::for_workspace(&self.exclude).and(Exclusions::for_home(&self.exclude));
        exclusions.map_err(|failure| Fault::new("exclude", format!("has a {}", failure.message)))?;
        crate::gateway::validate(self).map_err(|(key, message)| Fault::new(key, message))
    }

    fn validate_harness_settings(&self) -> Result<(), Fault> {
        use HarnessKind::{Claude, Codex};
        let harness = self.harness();
        let settings: [(&str, bool, &[HarnessKind]); 11] = [
            ("model", self.model.is_some(), &[Claude, Codex]),
            ("system_prompt", self.system_prompt.is_some(), &[Claude, Codex]),
            ("instructions", self.instructions.is_some(), &[Claude, Codex]),
            ("mcp_servers", !self.mcp_servers.is_empty(), &[Claude, Codex]),
            ("reasoning_effort", self.reasoning_effort.is_some(), &[Claude, Codex]),
            ("web_fetch", self.web_fetch, &[Claude, Codex]),
            ("direct_model", self.direct_model, &[Claude, Codex]),
            ("allowed_tools", !self.allowed_tools.is_empty(), &[Claude]),
            ("denied_tools", !self.denied_tools.is_empty(), &[Claude]),
            ("max_steps", self.max_steps.is_some(), &[Claude]),
            ("budget_usd", self.budget_usd.is_some(), &[Claude]),
        ];
        for (key, is_set, honoured_by) in settings {
            let message = format!("cannot be honoured by the {harness} harness; remove it");
            check(!is_set || honoured_by.contains(&harness), key, &message)?;
        }
        let efforts: &[&str] = match harness {
            Claude => &["low", "medium", "high", "xhigh", "max"],
            _ => &["none", "minimal", "low", "medium", "high", "xhigh", "max"],
        };
        let is_known = self.reasoning_effort.as_deref().is_none_or(|effort| efforts.contains(&effort));
        check(is_known, "reasoning_effort", &format!("must be one of {}", efforts.join(", ")))?;
        let is_tool_name = |name: &String| !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric());
        let message = "must list built-in tools by name, such as \"Read\"; only denied_tools takes patterns";
        check(self.allowed_tools.iter().all(is_tool_name), "allowed_tools", message)?;
        let is_taken = self.web_fetch && self.mcp_servers.contains_key("cairn");
        check(!is_taken, "mcp_servers", "names \"cairn\", which web_fetch uses; choose another name")?;
        check(self.max_steps != Some(0), "max_steps", "must be at least 1")?;
        check(self.budget_usd.is_none_or(|usd| usd.is_finite() && usd > 0.0), "budget_usd", "must be more than 0")?;

        let is_variable = |name: &String| !name.is_empty() && !name.contains(['=', '\0']);
        let is_sound = self.env.iter().all(|(name, value)| is_variable(name) && !value.contains('\0'));
        check(is_sound, "env", "has a name that is empty or holds '=', or a NUL")?;
        check(self.env_from.iter().all(is_variable), "env_from", "must list the names of variables")?;
        for (name, server) in &self.mcp_servers {
            let is_plain = !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b));
            check(is_plain, "mcp_servers", &format!("names {name:?}; use only letters, digits, '_' and '-'"))?;
            let message = format!("must give {name} either a command or a url");
            check(server.command.is_some() != server.url.is_some(), "mcp_servers", &message)?;
        }
        Ok(())
    }

    fn validate_sandbox(&self) -> Result<(), Fault> {
        check((0.01..=4096.0).contains(&self.cpus), "cpus", "must be between 0.01 and 4096")?;
        check(self.memory >= Size::mib(32), "memory", "must be at least \"32MiB\"")?;
        check(self.processes >= 32, "processes", "must be at least 32")?;
        for (key, size) in [
            ("workspace_size", self.workspace_size),
            ("home_size", self.home_size),
            ("state_size", self.state_size),
            ("tmp_size", self.tmp_size),
        ] {
            check(size >= Size::mib(1), key, "must be at least \"1MiB\"")?;
        }
        let is_shared = self.network == "host" || self.network.starts_with("container:");
        let message =
            "must be \"none\", \"isolated\" or the name of a Docker network, and not the host's or a container's";
        check(!is_shared && !self.network.is_empty(), "network", message)?;
        match self.provider {
            ProviderKind::Docker => {
                let message = "needs a network to reach the model; set network = \"isolated\"";
                check(!self.direct_model || self.network != "none", "direct_model", message)
            }
            ProviderKind::AgentCore => {
                check(self.runtime_arn.is_some(), "provider", "\"agentcore\" needs a runtime_arn")?;
                crate::provider::agentcore::validate(self).map_err(|(key, message)| Fault::new(key, message))?;
                let message = "must be longer than timeout, or no turn could be sure to finish";
                check(self.runtime_lifetime.0 > self.timeout.0, "runtime_lifetime", message)
            }
        }
    }
}
