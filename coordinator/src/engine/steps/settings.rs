//! An agent's settings, as its supervisor takes them.

use cairn_shared::proto::supervisor::v1 as wire;
use cairn_shared::proto::supervisor::v1::Settings;
use cairn_shared::{Failure, Reason};

use crate::model::repository::Revision;
use crate::model::{Agent, McpServer};

/// It leaves out what depends on the run.
pub fn settings(agent: &Agent, repository: Option<&Revision>) -> Result<Settings, Failure> {
    let harness = &agent.harness;
    let mut env = harness.env.clone();
    for name in &harness.env_from {
        let unset =
            |_| Reason::ConfigInvalid.because(format!("env_from names {name}; set it in the server's environment"));
        env.insert(name.clone(), std::env::var(name).map_err(unset)?);
    }
    let mcp_servers = harness.mcp_servers.clone().into_iter().map(|(name, server)| match server {
        McpServer::Command { program, args, env } => {
            wire::McpServer { name, command: program, args, env, url: String::new() }
        }
        McpServer::Url(url) => wire::McpServer { name, url, ..wire::McpServer::default() },
    });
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
        ..Settings::default()
    })
}
