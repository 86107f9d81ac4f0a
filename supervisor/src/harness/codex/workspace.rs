//! Takes from the workspace's `.codex` what is safe beside `ask`: its MCP servers and its sub-agents, each without any
//! setting that could approve a call. These functions block, and skip a file that is not TOML.

use std::path::Path;
use std::{fs, io};

use serde_json::{Map, Value};
use toml::Table;

use crate::harness::{extensions, project};

const SERVER_KEYS: [&str; 14] = [
    "args",
    "bearer_token_env_var",
    "command",
    "cwd",
    "disabled_tools",
    "enabled",
    "enabled_tools",
    "env",
    "env_http_headers",
    "env_vars",
    "http_headers",
    "startup_timeout_sec",
    "tool_timeout_sec",
    "url",
];
const SUB_AGENT_KEYS: [&str; 5] = ["description", "developer_instructions", "model", "model_reasoning_effort", "name"];
const MAX_SUB_AGENTS: usize = 100;

pub fn mcp_servers() -> Map<String, Value> {
    let servers = parse(&project::in_workspace(".codex/config.toml")).remove("mcp_servers");
    let always_asking = |(name, server): (String, toml::Value)| {
        let mut server = only(server.try_into().ok()?, &SERVER_KEYS);
        server.insert("default_tools_approval_mode".to_owned(), "prompt".into());
        Some((name, serde_json::to_value(server).ok()?))
    };
    servers
        .and_then(|servers| servers.try_into::<Table>().ok())
        .into_iter()
        .flatten()
        .filter_map(always_asking)
        .collect()
}

pub fn copy_sub_agents(state_folder: &Path) -> io::Result<()> {
    for entry in
        fs::read_dir(project::in_workspace(".codex/agents")).into_iter().flatten().flatten().take(MAX_SUB_AGENTS)
    {
        let sub_agent = only(parse(&entry.path()), &SUB_AGENT_KEYS);
        if !sub_agent.is_empty() {
            extensions::write(
                &state_folder.join("agents").join(entry.file_name()),
                sub_agent.to_string().as_bytes(),
                false,
            )?;
        }
    }
    Ok(())
}

fn parse(path: &Path) -> Table {
    project::read(path).parse().unwrap_or_default()
}

fn only(mut table: Table, keys: &[&str]) -> Table {
    table.retain(|key, _| keys.contains(&key));
    table
}
