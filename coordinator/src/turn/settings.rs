//! An agent's settings, as its supervisor takes them.

use cairn_shared::format::RepositoryPin;
use cairn_shared::proto::supervisor::v1::{McpServer, Settings};
use cairn_shared::{Failure, Reason};

use crate::config::Agent;

pub fn settings(agent: &Agent, repository: Option<&RepositoryPin>) -> Result<Settings, Failure> {
    let mut env = agent.env.clone();
    for name in &agent.env_from {
        let unset =
            |_| Reason::ConfigInvalid.because(format!("env_from names {name}; set it where `cairn serve` runs"));
        env.insert(name.clone(), std::env::var(name).map_err(unset)?);
    }
    let mcp_servers = agent.mcp_servers.clone().into_iter().map(|(name, server)| McpServer {
        name,
        command: server.command.unwrap_or_default(),
        args: server.args,
        env: server.env,
        url: server.url.unwrap_or_default(),
    });
    let has_own_network = agent.network != "none" || agent.direct_model;
    Ok(Settings {
        harness: agent.harness().to_string(),
        model: agent.model.clone().unwrap_or_default(),
        system_prompt: agent.system_prompt.clone().unwrap_or_default(),
        instructions: agent.instructions.clone().unwrap_or_default(),
        allowed_tools: agent.allowed_tools.clone(),
        denied_tools: agent.denied_tools.clone(),
        mcp_servers: mcp_servers.collect(),
        max_steps: agent.max_steps.unwrap_or_default(),
        budget_usd: agent.budget_usd.unwrap_or_default(),
        reasoning_effort: agent.reasoning_effort.clone().unwrap_or_default(),
        env,
        web_fetch: agent.web_fetch,
        direct_model: agent.direct_model,
        proxy: !has_own_network || !agent.allow_hosts.is_empty() || !agent.allow_private_hosts.is_empty(),
        repository_url: repository.map(|repository| repository.url.clone()).unwrap_or_default(),
    })
}
