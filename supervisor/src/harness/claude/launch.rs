//! Claude Code's command line and environment.

use std::io::{self, Read};
use std::path::Path;

use cairn_shared::format::Conversation;
use cairn_shared::gateway;
use cairn_shared::limits::MIB;
use serde_json::{Map, Value, json};

use super::KIND;
use crate::harness::{CLIENT_TOOL_TIMEOUT, Launch, RETRIES, serves_client_tools};
use crate::layout;
use crate::process::Environment;

const FLAGS: [&str; 10] = [
    "--print",
    "--verbose",
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--include-partial-messages",
    "--forward-subagent-text",
    "--permission-mode=bypassPermissions",
    // A workspace's settings could change the model, or switch off the tools or the transcript.
    "--setting-sources=",
    "--strict-mcp-config",
    // Without this, a resumed conversation keeps its first system prompt.
    "--system-prompt-snapshot=off",
];
/// Environment variables that are set to 1.
const SWITCHES: [&str; 10] = [
    // With `--add-dir`, this reads CLAUDE.md although no settings are read.
    "CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY",
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS",
    "CLAUDE_CODE_DISABLE_CRON",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_EAGER_FLUSH",
    "CLAUDE_CODE_ENABLE_TODO_TOOLS",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_TELEMETRY",
];
/// Tools that are always denied, because they act after the turn has ended or move the conversation out of the
/// workspace.
const UNSUPPORTED_TOOLS: [&str; 5] = ["Monitor", "ScheduleWakeup", "Workflow", "EnterWorktree", "ExitWorktree"];
/// These tools can reach hosts outside `allow_hosts`, so an agent has them only if `allowed_tools` names them.
const WEB_TOOLS: [&str; 2] = ["WebFetch", "WebSearch"];
/// The tools that wait for a person. Claude Code has them whenever it can ask for approval.
const QUESTION_TOOLS: [&str; 3] = ["AskUserQuestion", "EnterPlanMode", "ExitPlanMode"];
const AGENTS_FILE_BYTES: u64 = MIB as u64;

pub async fn arguments(launch: &Launch<'_>, native_id: &str, schema: Option<&Value>) -> io::Result<Vec<String>> {
    let settings = launch.settings;
    let mut arguments = Vec::from(FLAGS.map(str::to_owned));
    // The `--flag=value` form keeps a value that starts with a dash from being read as a flag.
    let mut set = |flag: &str, value: &str| arguments.extend((!value.is_empty()).then(|| format!("--{flag}={value}")));
    set(if launch.conversation.is_some() { "resume" } else { "session-id" }, native_id);
    set("add-dir", layout::WORKSPACE);
    // Unless it is given a model, a resumed conversation keeps that of its last turn.
    let usual_model = launch.environment.get("ANTHROPIC_MODEL").map_or("default", String::as_str);
    set("model", if settings.model.is_empty() { usual_model } else { &settings.model });
    set("effort", &settings.reasoning_effort);
    let question_tools =
        QUESTION_TOOLS.into_iter().filter(|_| settings.questions && !settings.allowed_tools.is_empty());
    set(
        "tools",
        &settings.allowed_tools.iter().map(String::as_str).chain(question_tools).collect::<Vec<_>>().join(","),
    );
    let unwanted_web_tools = WEB_TOOLS.into_iter().filter(|tool| !settings.allowed_tools.iter().any(|own| own == tool));
    let denied = settings.denied_tools.iter().map(String::as_str).chain(UNSUPPORTED_TOOLS).chain(unwanted_web_tools);
    let denied = denied.chain(QUESTION_TOOLS.into_iter().filter(|_| !settings.questions));
    set("disallowedTools", &denied.collect::<Vec<_>>().join(","));
    if settings.questions || !settings.ask.is_empty() {
        set("permission-prompt-tool", "stdio");
        // With its auto mode, Claude Code would refuse a writing command during planning instead of asking.
        set("settings", &json!({ "permissions": { "ask": settings.ask }, "useAutoModeDuringPlan": false }).to_string());
    }
    if settings.max_steps > 0 {
        set("max-turns", &settings.max_steps.to_string());
    }
    if settings.budget_usd > 0.0 {
        set("max-budget-usd", &settings.budget_usd.to_string());
    }
    if let Some(schema) = schema {
        set("json-schema", &schema.to_string());
    }

    // These are passed as files, because Linux limits one argument to 128 KiB.
    let instructions = format!("{}{}", settings.instructions, tokio::task::spawn_blocking(agents_file).await?);
    for (flag, name, content) in [
        ("system-prompt-file", "system-prompt.md", settings.system_prompt.clone()),
        ("append-system-prompt-file", "instructions.md", instructions),
        ("mcp-config", "mcp.json", mcp_config(launch)),
    ] {
        if !content.is_empty() {
            set(flag, &layout::generate(name, content).await?.to_string_lossy());
        }
    }
    Ok(arguments)
}

/// The workspace's AGENTS.md as extra instructions, if there is no CLAUDE.md. Claude Code has this fallback itself, but
/// only when it reads the workspace's settings, which `FLAGS` turns off.
fn agents_file() -> String {
    let workspace = Path::new(layout::WORKSPACE);
    let path = workspace.join("AGENTS.md");
    if workspace.join("CLAUDE.md").is_file() || !path.is_file() {
        return String::new();
    }
    let mut content = Vec::new();
    std::fs::File::open(&path).and_then(|file| file.take(AGENTS_FILE_BYTES).read_to_end(&mut content)).ok();
    format!("\n\nThe project's instructions, from {}:\n\n{}", path.display(), String::from_utf8_lossy(&content))
}

fn mcp_config(launch: &Launch<'_>) -> String {
    let mut servers = Map::new();
    for server in launch.mcp_servers() {
        let mut entry = if server.url.is_empty() {
            json!({ "command": server.command, "args": server.args, "env": server.env })
        } else {
            json!({ "type": "http", "url": server.url })
        };
        // Makes the first model request wait for this server, so that it includes the server's tools.
        entry["alwaysLoad"] = true.into();
        if serves_client_tools(&server) {
            entry["timeout"] = (CLIENT_TOOL_TIMEOUT.as_secs() * 1000).into();
        }
        servers.insert(server.name, entry);
    }
    if servers.is_empty() { String::new() } else { json!({ "mcpServers": servers }).to_string() }
}

pub fn environment(launch: &Launch<'_>, conversation: &Conversation) -> Environment {
    let mut environment = launch.environment.clone();
    environment.entry("CLAUDE_CODE_MAX_RETRIES".to_owned()).or_insert_with(|| RETRIES.to_string());
    let mut set = |name: &str, value: &str| environment.insert(name.to_owned(), value.to_owned());
    for switch in SWITCHES {
        set(switch, "1");
    }
    // This selects the `TodoWrite` tool, whose input is the whole list, instead of one tool for each change.
    set("CLAUDE_CODE_ENABLE_TASKS", "0");
    if launch.settings.context_window > 0 {
        // The first counts for a model that Claude Code does not know, and the second for one that it does.
        for name in ["CLAUDE_CODE_MAX_CONTEXT_TOKENS", "CLAUDE_CODE_AUTO_COMPACT_WINDOW"] {
            set(name, &launch.settings.context_window.to_string());
        }
    }
    set("CLAUDE_CONFIG_DIR", &layout::state_folder(KIND).to_string_lossy());
    set("CLAUDE_CODE_PROJECT_DIR_NAME", conversation.transcript.split('/').next().unwrap_or_default());
    if !launch.settings.direct_model {
        set("ANTHROPIC_BASE_URL", &format!("{}{}", launch.gateway_url, gateway::ANTHROPIC));
        set("ANTHROPIC_API_KEY", "added-by-the-gateway");
    }
    environment
}
