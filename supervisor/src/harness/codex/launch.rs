//! Codex's command line, state folder and thread settings.

use std::fs::{self, File};
use std::io::{self, Write};

use cairn_shared::gateway;
use serde_json::{Map, Value, json};

use super::KIND;
use crate::harness::{CLIENT_TOOL_TIMEOUT, Launch, RETRIES, serves_client_tools};
use crate::layout;
use crate::process::Environment;

const CONFIG: [&str; 20] = [
    "model_provider=\"cairn\"",
    "approval_policy=\"never\"",
    // Each turn overrides this with full access. A thread that started with full access would trust the workspace's
    // .codex/config.toml, which could change the model or keep Codex from starting.
    "sandbox_mode=\"read-only\"",
    "project_doc_fallback_filenames=[\"CLAUDE.md\"]",
    // A login shell would replace the PATH of the image and the agent.
    "allow_login_shell=false",
    "shell_environment_policy.ignore_default_excludes=true",
    "web_search=\"disabled\"",
    "analytics.enabled=false",
    "feedback.enabled=false",
    "otel.metrics_exporter=\"none\"",
    "check_for_update_on_startup=false",
    "features.apps=false",
    "features.goals=false",
    "features.plugins=false",
    "features.shell_snapshot=false",
    "features.unbounded_connection_retries=false",
    // Otherwise a steer throws away the text being streamed, and leaves the running command behind.
    "features.instant_interrupt=false",
    // Otherwise a script that waits more than 30 seconds for an approval returns to the model without its output.
    "features.code_mode.default_exec_yield_time_ms=2000000000",
    "features.code_mode.direct_only_tool_namespaces=[\"mcp__client\"]",
    "tools.update_plan.enabled=true",
];
const OPENAI_URL: &str = "https://api.openai.com/v1";

pub fn arguments(launch: &Launch<'_>) -> Vec<String> {
    let (url, key) = if launch.settings.direct_model {
        let url = launch.environment.get("OPENAI_BASE_URL").map_or(OPENAI_URL, String::as_str);
        (url.to_owned(), "env_key=\"OPENAI_API_KEY\",")
    } else {
        (format!("{}{}", launch.gateway_url, gateway::OPENAI), "")
    };
    // A JSON string is also a TOML string.
    let provider = format!(
        "model_providers.cairn={{name=\"cairn\",base_url={},{key}wire_api=\"responses\",\
         request_max_retries=0,stream_max_retries={RETRIES}}}",
        json!(url)
    );
    let questions = format!("features.default_mode_request_user_input={}", launch.settings.questions);
    let window = Some(launch.settings.context_window).filter(|tokens| *tokens > 0);
    let window = window.map(|tokens| format!("model_context_window={tokens}"));
    let config = CONFIG.into_iter().chain([&*provider, &*questions]).chain(window.as_deref());
    config
        .flat_map(|setting| ["-c", setting])
        .chain(["app-server", "--listen", "stdio://"])
        .map(str::to_owned)
        .collect()
}

pub fn environment(launch: &Launch<'_>) -> Environment {
    let mut environment = launch.environment.clone();
    environment.insert("CODEX_HOME".to_owned(), layout::state_folder(KIND).display().to_string());
    environment
}

/// Removes any configuration left in `CODEX_HOME`, and writes the agent's instructions to AGENTS.md there. A resumed
/// thread notices changes to that file, but not to the `developerInstructions` parameter.
pub async fn write_state_folder(instructions: String) -> io::Result<()> {
    tokio::task::spawn_blocking(move || {
        let folder = layout::state_folder(KIND);
        for leftover in ["config.toml", "AGENTS.md", "AGENTS.override.md"] {
            fs::remove_file(folder.join(leftover)).ok();
        }
        File::create_new(folder.join("AGENTS.md"))?.write_all(instructions.as_bytes())
    })
    .await?
}

/// The parameters that `thread/start` and `thread/resume` share.
pub fn thread_parameters(launch: &Launch<'_>) -> Value {
    let mut servers = Map::new();
    for server in launch.mcp_servers() {
        let mut entry = if server.url.is_empty() {
            // Codex passes a server only the variables listed here, and it needs the proxy settings and the agent's
            // `env`.
            let inherited: Vec<_> = launch.environment.keys().collect();
            json!({ "command": server.command, "args": server.args, "env": server.env, "env_vars": inherited })
        } else {
            json!({ "url": server.url })
        };
        // Makes the thread wait for this server, so that the first model request includes the server's tools.
        entry["required"] = true.into();
        if serves_client_tools(&server) {
            entry["tool_timeout_sec"] = CLIENT_TOOL_TIMEOUT.as_secs().into();
            entry["default_tools_approval_mode"] = "approve".into();
        } else if !launch.settings.ask.is_empty() {
            // Otherwise a tool that calls itself harmless is never asked about.
            entry["default_tools_approval_mode"] = "prompt".into();
        }
        servers.insert(server.name, entry);
    }
    json!({
        "cwd": layout::WORKSPACE,
        "modelProvider": "cairn",
        "model": unless_empty(&launch.settings.model),
        "baseInstructions": unless_empty(&launch.settings.system_prompt),
        "config": { "mcp_servers": servers },
    })
}

pub fn unless_empty(setting: &str) -> Option<String> {
    (!setting.is_empty()).then(|| setting.to_owned())
}
