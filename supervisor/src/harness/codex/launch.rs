//! Codex's command line, state folder and thread settings.

use std::{fs, io};

use cairn_shared::gateway;
use cairn_shared::proto::supervisor::v1::Settings;
use serde_json::{Map, Value, json};

use super::{KIND, workspace};
use crate::harness::{CLIENT_TOOL_TIMEOUT, Launch, RETRIES, extensions, serves_client_tools};
use crate::process::Environment;
use crate::{git, layout};

const CONFIG: [&str; 22] = [
    "model_provider=\"cairn\"",
    "approval_policy=\"never\"",
    "approvals_reviewer=\"user\"",
    // Each turn overrides this with full access. A thread that started with full access would trust the workspace's
    // .codex/config.toml, whatever `project_settings` says.
    "sandbox_mode=\"read-only\"",
    "project_doc_fallback_filenames=[\"CLAUDE.md\"]",
    // A login shell would replace the PATH of the image and the agent.
    "allow_login_shell=false",
    "shell_environment_policy.ignore_default_excludes=true",
    // Otherwise it asks for no summary of the model's reasoning, and there is none to show.
    "model_reasoning_summary=\"auto\"",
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
    let trust = trusts_workspace(launch.settings)
        .then(|| format!("projects={{{}={{trust_level=\"trusted\"}}}}", json!(layout::WORKSPACE)));
    let (variable, _) = git::QUICK_STATUS;
    let own_value = launch.environment.get(variable).cloned().unwrap_or_default();
    let exact_status = format!("shell_environment_policy.set.{variable}={}", json!(own_value));
    // A later setting wins, so the agent's own can change Cairn's defaults, and not its provider.
    let config = CONFIG.into_iter().chain(launch.settings.codex_config.iter().map(String::as_str));
    let config =
        config.chain([&*provider, &*questions, &*exact_status]).chain(window.as_deref()).chain(trust.as_deref());
    config
        .flat_map(|setting| ["-c", setting])
        .chain(["app-server", "--listen", "stdio://"])
        .map(str::to_owned)
        .collect()
}

pub fn environment(launch: &Launch<'_>) -> Environment {
    let mut environment = launch.environment.clone();
    environment.insert(git::QUICK_STATUS.0.to_owned(), git::QUICK_STATUS.1.to_owned());
    environment.insert("CODEX_HOME".to_owned(), layout::state_folder(KIND).display().to_string());
    environment
}

/// Removes any configuration left in `CODEX_HOME`, and writes the agent's extensions and instructions there. A resumed
/// thread notices changes to AGENTS.md, but not to the `developerInstructions` parameter. Returns the workspace's MCP
/// servers, if Codex will not load them itself.
pub async fn write_state_folder(settings: Settings) -> io::Result<Map<String, Value>> {
    tokio::task::spawn_blocking(move || {
        let folder = layout::state_folder(KIND);
        for leftover in ["config.toml", "hooks.json", "AGENTS.override.md"] {
            fs::remove_file(folder.join(leftover)).ok();
        }
        fs::remove_dir_all(folder.join("rules")).ok();
        extensions::write(&folder.join("AGENTS.md"), settings.instructions.as_bytes(), false)?;
        extensions::install(&folder, &settings.extensions)?;
        if !settings.project_settings || trusts_workspace(&settings) {
            return Ok(Map::new());
        }
        workspace::copy_sub_agents(&folder)?;
        Ok(workspace::mcp_servers())
    })
    .await?
}

/// A trusted workspace's rules and hooks can approve commands, so with `ask` it is not trusted.
pub fn trusts_workspace(settings: &Settings) -> bool {
    settings.project_settings && settings.ask.is_empty()
}

/// The parameters that `thread/start` and `thread/resume` share.
pub fn thread_parameters(launch: &Launch<'_>, mut servers: Map<String, Value>) -> Value {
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
        "config": { "mcp_servers": servers, "bypass_hook_trust": trusts_workspace(launch.settings) },
    })
}

pub fn unless_empty(setting: &str) -> Option<String> {
    (!setting.is_empty()).then(|| setting.to_owned())
}
