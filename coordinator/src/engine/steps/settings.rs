//! An agent's settings, as its supervisor takes them.

use std::collections::BTreeMap;

use cairn_shared::handshake::Capability;
use cairn_shared::proto::supervisor::v1 as wire;
use cairn_shared::proto::supervisor::v1::Settings;
use cairn_shared::{Failure, Reason};

use crate::config::read_extensions;
use crate::model::repository::Revision;
use crate::model::{Agent, Epoch, McpServer};
use crate::sandbox::{SandboxError, SupervisorConnection};

/// It leaves out what depends on the run.
pub async fn settings(agent: &Agent, repository: Option<&Revision>) -> Result<Settings, Failure> {
    let harness = &agent.harness;
    let mut env = harness.env.clone();
    for name in &harness.env_from {
        let unset =
            |_| Reason::ConfigInvalid.because(format!("env_from names {name}; set it in the server's environment"));
        env.insert(name.clone(), std::env::var(name).map_err(unset)?);
    }
    let mcp_servers = harness.mcp_servers.clone().into_iter().map(|(name, server)| match server {
        McpServer::Command { program, args, env } => {
            wire::McpServer { name, command: program, args, env, ..wire::McpServer::default() }
        }
        McpServer::Url(url) => wire::McpServer { name, url, ..wire::McpServer::default() },
        McpServer::Service(service) => wire::McpServer { name, service, ..wire::McpServer::default() },
    });
    let extensions = match harness.extensions.clone() {
        Some(folder) => tokio::task::spawn_blocking(move || read_extensions(&folder)).await??,
        None => BTreeMap::new(),
    };
    // The gateway refuses a repository that the agent may not use. If it is public, the agent's hosts may still reach it.
    let is_permitted = |revision: &&Revision| agent.access.repository.permit_url(&revision.url).is_ok();
    let repository = repository.filter(|revision| is_permitted(revision) || agent.access.public_hosts.is_empty());
    Ok(Settings {
        harness: harness.kind.to_string(),
        model: harness.model.clone().unwrap_or_default(),
        system_prompt: harness.system_prompt.clone().unwrap_or_default(),
        instructions: harness.instructions.clone().unwrap_or_default(),
        allowed_tools: harness.allowed_tools.clone(),
        denied_tools: harness.denied_tools.clone(),
        mcp_servers: mcp_servers.collect(),
        max_steps: harness.max_steps.unwrap_or_default(),
        budget_usd: harness.budget_usd.unwrap_or_default(),
        reasoning_effort: harness.reasoning_effort.clone().unwrap_or_default(),
        env,
        web_fetch: agent.access.web_fetch,
        direct_model: harness.direct_model,
        proxy: harness.uses_proxy,
        repository_url: repository.map(|repository| repository.url.clone()).unwrap_or_default(),
        ask: harness.ask.clone(),
        context_window: harness.context_window.unwrap_or_default(),
        project_settings: harness.project_settings,
        services: agent.access.services.clone(),
        extensions,
        codex_config: harness.codex_config.clone(),
        ..Settings::default()
    })
}

/// Fails if the agent has one of the settings that came with `project_settings`, and the sandbox's image is older.
pub async fn require_projects(
    connection: &SupervisorConnection,
    epoch: Epoch,
    agent: &Agent,
) -> Result<(), SandboxError> {
    let needs = [
        (agent.harness.project_settings, "use the agent's `project_settings`"),
        (agent.harness.extensions.is_some(), "use the agent's `extensions`"),
        (!agent.harness.codex_config.is_empty(), "use the agent's `codex_config`"),
        (!agent.access.services.is_empty(), "reach the agent's `services`"),
    ];
    match needs.into_iter().find(|(is_needed, _)| *is_needed) {
        Some((_, feature)) if !connection.has(Capability::Projects, epoch).await? => {
            Err(SandboxError::image_too_old(feature))
        }
        _ => Ok(()),
    }
}
