//! The checks that an agent must pass when the configuration is loaded. A stored agent is not checked again, so a run
//! that an earlier release accepted still starts.

use cairn_shared::exclusion::Exclusions;
use cairn_shared::harness::HarnessKind;

use super::AgentFile;
use crate::config::{InvalidSetting, check, is_variable_name};
use crate::model::ProviderKind;
use crate::support::units::Size;

/// The built-in tools that `ask` can name for each harness.
const CLAUDE_TOOLS: [&str; 12] = [
    "Agent",
    "AskUserQuestion",
    "Bash",
    "Edit",
    "Glob",
    "Grep",
    "NotebookEdit",
    "Read",
    "Skill",
    "WebFetch",
    "WebSearch",
    "Write",
];
const CODEX_TOOLS: [&str; 4] = ["AskUserQuestion", "Bash", "Edit", "Write"];
/// Codex's settings that `codex_config` cannot have, because Cairn relies on them or has a key of its own for them.
const RESERVED_CODEX_KEYS: [&str; 12] = [
    "approval_policy",
    "approvals_reviewer",
    "ephemeral",
    "hooks",
    "mcp_servers",
    "model",
    "model_provider",
    "model_providers",
    "profile",
    "profiles",
    "projects",
    "sandbox_mode",
];

impl AgentFile {
    pub(in crate::config) fn validate(&self) -> Result<(), InvalidSetting> {
        self.validate_harness_settings()?;
        self.validate_sandbox()?;
        self.validate_ask()?;
        self.validate_environment()?;
        check(!self.timeout.0.is_zero(), "timeout", "must be more than 0s")?;
        check(self.keep_checkpoints > 0, "keep_checkpoints", "must be at least 1")?;
        let exclusions = Exclusions::for_workspace(&self.exclude).and(Exclusions::for_home(&self.exclude));
        exclusions.map_err(|failure| InvalidSetting::new("exclude", format!("has a {}", failure.message)))?;
        let Some(repository) = &self.repository else { return Ok(()) };
        let message = "needs a url, or allow_urls for sessions to choose from";
        check(repository.url.is_some() || !repository.allow_urls.is_empty(), "repository", message)?;
        let key_env = repository.github_app.as_ref().map(|app| &app.key_env);
        for (key, variable) in [
            ("token_env", repository.token_env.as_ref()),
            ("write_token_env", repository.write_token_env.as_ref()),
            ("github_app.key_env", key_env),
        ] {
            let message = format!("must have the name of a variable as its {key}");
            check(variable.is_none_or(|name| is_variable_name(name)), "repository", &message)?;
        }
        let message = "names a credential that can push, which must stay outside the sandbox; remove it";
        for (key, passed_in) in [("env_from", &self.env_from), ("setup_env_from", &self.setup_env_from)] {
            check(!repository.write_token_env.iter().chain(key_env).any(|it| passed_in.contains(it)), key, message)?;
        }
        let has_token = repository.token_env.is_some() || repository.write_token_env.is_some();
        check(key_env.is_none() || !has_token, "repository", "has a github_app and a token's variable; remove one")
    }

    fn validate_harness_settings(&self) -> Result<(), InvalidSetting> {
        use HarnessKind::{Claude, Codex};
        let harness = self.harness_kind();
        let settings: [(&str, bool, &[HarnessKind]); 17] = [
            ("model", self.model.is_some(), &[Claude, Codex]),
            ("system_prompt", self.system_prompt.is_some(), &[Claude, Codex]),
            ("instructions", self.instructions.is_some(), &[Claude, Codex]),
            ("mcp_servers", !self.mcp_servers.is_empty(), &[Claude, Codex]),
            ("reasoning_effort", self.reasoning_effort.is_some(), &[Claude, Codex]),
            ("web_fetch", self.web_fetch, &[Claude, Codex]),
            ("direct_model", self.direct_model, &[Claude, Codex]),
            ("ask", !self.ask.is_empty(), &[Claude, Codex]),
            ("context_window", self.context_window.is_some(), &[Claude, Codex]),
            ("project_settings", self.project_settings, &[Claude, Codex]),
            ("extensions", self.extensions.is_some(), &[Claude, Codex]),
            ("codex_config", !self.codex_config.is_empty(), &[Codex]),
            ("allowed_tools", !self.allowed_tools.is_empty(), &[Claude]),
            ("denied_tools", !self.denied_tools.is_empty(), &[Claude]),
            ("max_steps", self.max_steps.is_some(), &[Claude, Codex]),
            ("budget_usd", self.budget_usd.is_some(), &[Claude, Codex]),
            ("model_server", self.model_server.is_some(), &[Claude, Codex]),
        ];
        for (key, is_set, honoured_by) in settings {
            let message = format!("cannot be honoured by the {harness} harness; remove it");
            check(!is_set || honoured_by.contains(&harness), key, &message)?;
        }
        for (key, needs_gateway) in [
            ("model_server", self.model_server.is_some()),
            ("max_steps", harness == Codex && self.max_steps.is_some()),
            ("budget_usd", harness == Codex && self.budget_usd.is_some()),
        ] {
            check(!needs_gateway || !self.direct_model, key, "needs the gateway; remove it, or direct_model")?;
        }
        let efforts = harness.reasoning_efforts();
        let is_known = self.reasoning_effort.as_deref().is_none_or(|effort| efforts.contains(&effort));
        check(is_known, "reasoning_effort", &format!("must be one of {}", efforts.join(", ")))?;
        let is_tool_name = |name: &String| !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric());
        let message = "must list built-in tools by name, such as \"Read\"; only denied_tools takes patterns";
        check(self.allowed_tools.iter().all(is_tool_name), "allowed_tools", message)?;
        let is_taken = self.web_fetch && self.mcp_servers.contains_key("cairn");
        check(!is_taken, "mcp_servers", "names \"cairn\", which web_fetch uses; choose another name")?;
        check(self.max_steps != Some(0), "max_steps", "must be at least 1")?;
        let message = "must be a number of tokens, and at least 16000";
        check(self.context_window.is_none_or(|tokens| tokens >= 16_000), "context_window", message)?;
        check(self.budget_usd.is_none_or(|usd| usd.is_finite() && usd > 0.0), "budget_usd", "must be more than 0")?;

        let is_variable = |name: &String| !name.is_empty() && !name.contains(['=', '\0']);
        let is_valid = self.env.iter().all(|(name, value)| is_variable(name) && !value.contains('\0'));
        check(is_valid, "env", "has a name that is empty or holds '=', or a NUL")?;
        check(self.env_from.iter().all(is_variable), "env_from", "must list the names of variables")?;
        for (name, server) in &self.mcp_servers {
            let is_plain = !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b));
            check(is_plain, "mcp_servers", &format!("names {name:?}; use only letters, digits, '_' and '-'"))?;
            let message = format!("must give {name} either a command or a url, or else a service");
            check(
                [&server.command, &server.url, &server.service].into_iter().flatten().count() == 1,
                "mcp_servers",
                &message,
            )?;
        }
        for (key, _) in self.codex_settings() {
            let is_reserved = RESERVED_CODEX_KEYS.contains(&key.split('.').next().unwrap_or_default());
            check(!is_reserved, "codex_config", &format!("has {key}, which Cairn sets itself; remove it"))?;
        }
        Ok(())
    }

    /// A name that a harness does not know would match nothing, and so let the tool run unasked.
    fn validate_ask(&self) -> Result<(), InvalidSetting> {
        check(!self.answer_within.0.is_zero(), "answer_within", "must be more than 0s")?;
        let is_claude = self.harness_kind() == HarnessKind::Claude;
        let known: &[&str] = if is_claude { &CLAUDE_TOOLS } else { &CODEX_TOOLS };
        for entry in &self.ask {
            let with_pattern = entry.strip_suffix(')').and_then(|rest| rest.split_once('(')).filter(|_| is_claude);
            let tool = with_pattern.map_or(entry.as_str(), |(tool, _)| tool);
            let is_mcp_tool = tool.starts_with("mcp__") && !tool.contains(['(', '*', ' ']);
            let patterns = if is_claude { ". A tool may have a pattern, as in \"Bash(git push *)\"" } else { "" };
            let message = format!(
                "has {entry:?}; use \"*\", mcp__SERVER, mcp__SERVER__TOOL or one of {}{patterns}",
                known.join(", ")
            );
            check(entry == "*" || is_mcp_tool || known.contains(&tool), "ask", &message)?;
        }
        Ok(())
    }

    fn validate_sandbox(&self) -> Result<(), InvalidSetting> {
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
        if let Some(pod) = &self.pod {
            check(self.provider == ProviderKind::Kubernetes, "pod", "needs provider = \"kubernetes\"")?;
            check((0.001..=4096.0).contains(&pod.cpu_request), "pod.cpu_request", "must be between 0.001 and 4096")?;
            let is_own = |label: &String| label.starts_with("cairn.");
            check(!pod.labels.keys().any(is_own), "pod.labels", "cannot begin with \"cairn.\", as Cairn's own do")?;
        }
        match self.provider {
            ProviderKind::Docker | ProviderKind::Kubernetes => {
                let message = "needs a network to reach the model; set network = \"isolated\"";
                check(!self.direct_model || self.network != "none", "direct_model", message)
            }
            ProviderKind::AgentCore => {
                check(self.runtime_arn.is_some(), "provider", "\"agentcore\" needs a runtime_arn")?;

                let message = "must be longer than timeout, or no turn could be sure to finish";
                check(self.runtime_lifetime.0 > self.timeout.0, "runtime_lifetime", message)
            }
        }
    }
}
