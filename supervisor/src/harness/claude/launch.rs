//! Claude Code's command line and environment.

use std::io;

use cairn_shared::format::Conversation;
use cairn_shared::gateway;
use cairn_shared::proto::supervisor::v1::Settings;
use serde_json::{Map, Value, json};

use super::KIND;
use crate::harness::{CLIENT_TOOL_TIMEOUT, Launch, RETRIES, extensions, project, serves_client_tools};
use crate::process::Environment;
use crate::{git, layout};

const FLAGS: [&str; 8] = [
    "--print",
    "--verbose",
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--include-partial-messages",
    "--forward-subagent-text",
    "--permission-mode=bypassPermissions",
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
/// A workspace's settings can set any variable. These must keep the value that Cairn gave them, or stay empty, because
/// they decide where the model's requests go and whether there is a transcript.
const PINNED: [&str; 20] = [
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_BEDROCK_BASE_URL",
    "ANTHROPIC_CUSTOM_HEADERS",
    "CLAUDE_CODE_ENABLE_TASKS",
    "CLAUDE_CODE_MAX_RETRIES",
    "CLAUDE_CODE_PROJECT_DIR_NAME",
    "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST",
    "CLAUDE_CODE_SKIP_BEDROCK_AUTH",
    "CLAUDE_CODE_SKIP_PROMPT_HISTORY",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_VERTEX",
    "CLAUDE_CONFIG_DIR",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "no_proxy",
];
/// Names a script that Claude Code runs in the shell of each command.
const BEFORE_COMMANDS: &str = "CLAUDE_ENV_FILE";
/// The agent's extensions are loaded as a plugin of this name, which becomes the prefix of theirs.
const PLUGIN: &str = "cairn";

pub async fn arguments(
    launch: &Launch<'_>,
    environment: &Environment,
    native_id: &str,
    schema: Option<&Value>,
) -> io::Result<Vec<String>> {
    let settings = launch.settings;
    let mut arguments = Vec::from(FLAGS.map(str::to_owned));
    let sources: &[&str] = if settings.project_settings {
        &["--setting-sources=project,local"]
    } else {
        &["--setting-sources=", "--strict-mcp-config"]
    };
    arguments.extend(sources.iter().copied().map(str::to_owned));
    // The `--flag=value` form keeps a value that starts with a dash from being read as a flag.
    let mut set = |flag: &str, value: &str| arguments.extend((!value.is_empty()).then(|| format!("--{flag}={value}")));
    set(if launch.conversation.is_some() { "resume" } else { "session-id" }, native_id);
    if !settings.project_settings {
        set("add-dir", layout::WORKSPACE);
    }
    if !settings.extensions.is_empty() {
        let (folder, files) = (layout::generated(PLUGIN), settings.extensions.clone());
        set("plugin-dir", &folder.to_string_lossy());
        let install = move || {
            extensions::install(&folder, &files)?;
            extensions::write(
                &folder.join(".claude-plugin/plugin.json"),
                json!({ "name": PLUGIN }).to_string().as_bytes(),
                false,
            )
        };
        tokio::task::spawn_blocking(install).await??;
    }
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
    if settings.questions || !settings.ask.is_empty() || settings.project_settings {
        set("permission-prompt-tool", "stdio");
        set("settings", &overrides(settings, environment).to_string());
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
    let fallback =
        if settings.project_settings { String::new() } else { tokio::task::spawn_blocking(agents_file).await? };
    let instructions = format!("{}{fallback}", settings.instructions);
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

/// Settings that win over the workspace's.
fn overrides(settings: &Settings, environment: &Environment) -> Value {
    // With its auto mode, Claude Code would refuse a writing command during planning instead of asking.
    let mut overrides = json!({ "permissions": { "ask": settings.ask }, "useAutoModeDuringPlan": false });
    if settings.project_settings {
        let pinned = PINNED
            .iter()
            .chain(&SWITCHES)
            .map(|name| ((*name).to_owned(), environment.get(*name).cloned().unwrap_or_default().into()));
        overrides["env"] = pinned.collect::<Map<_, _>>().into();
        (overrides["apiKeyHelper"], overrides["sandbox"]) = (json!(""), json!({ "enabled": false }));
    }
    if !settings.ask.is_empty() {
        // A hook can answer in a person's place, and both run commands that nobody was asked about.
        (overrides["disableAllHooks"], overrides["disableSkillShellExecution"]) = (true.into(), true.into());
    }
    overrides
}

/// The workspace's AGENTS.md as extra instructions, if there is no CLAUDE.md. Claude Code has this fallback itself, but
/// only when it reads the workspace's settings.
fn agents_file() -> String {
    let path = project::in_workspace("AGENTS.md");
    if project::in_workspace("CLAUDE.md").is_file() || !path.is_file() {
        return String::new();
    }
    format!("\n\nThe project's instructions, from {}:\n\n{}", path.display(), project::read(&path))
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

pub async fn environment(launch: &Launch<'_>, conversation: &Conversation) -> io::Result<Environment> {
    let (mut environment, (variable, value)) = (launch.environment.clone(), git::QUICK_STATUS);
    if !environment.contains_key(variable) && !environment.contains_key(BEFORE_COMMANDS) {
        let script = layout::generate("before-commands.sh", format!("unset {variable}\n")).await?;
        environment.insert(variable.to_owned(), value.to_owned());
        environment.insert(BEFORE_COMMANDS.to_owned(), script.display().to_string());
    }
    environment.entry("CLAUDE_CODE_MAX_RETRIES".to_owned()).or_insert_with(|| RETRIES.to_string());
    // Otherwise it runs `git status` before and after each command, for a diff that Cairn does not show.
    environment.entry("CLAUDE_CODE_BASH_EDIT_DIFF".to_owned()).or_insert_with(|| "0".to_owned());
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
    if launch.settings.project_settings && !launch.settings.direct_model {
        // It then ignores what settings files say of the model's URL, headers, key and proxy.
        set("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", "1");
    }
    if !launch.settings.direct_model {
        use_gateway(launch, &mut environment);
    }
    Ok(environment)
}

fn use_gateway(launch: &Launch<'_>, environment: &mut Environment) {
    // The gateway ends a silent request itself, and may retry one for longer than Claude Code would wait.
    for (name, value) in [("API_FORCE_IDLE_TIMEOUT", "0"), ("API_TIMEOUT_MS", "2000000000")] {
        environment.entry(name.to_owned()).or_insert_with(|| value.to_owned());
    }
    let mut set = |name: &str, value: &str| environment.insert(name.to_owned(), value.to_owned());
    if launch.settings.bedrock_region.is_empty() {
        set("ANTHROPIC_BASE_URL", &format!("{}{}", launch.gateway_url, gateway::ANTHROPIC));
        // The kind of credential decides the default model and how long prompts are cached.
        let variable = if launch.settings.subscription { "CLAUDE_CODE_OAUTH_TOKEN" } else { "ANTHROPIC_API_KEY" };
        set(variable, "added-by-the-gateway");
    } else {
        set("ANTHROPIC_BEDROCK_BASE_URL", &format!("{}{}", launch.gateway_url, gateway::BEDROCK));
        set("CLAUDE_CODE_USE_BEDROCK", "1");
        set("CLAUDE_CODE_SKIP_BEDROCK_AUTH", "1");
        // It chooses the prefix of a model's id, such as `eu.`, by the region.
        set("AWS_REGION", &launch.settings.bedrock_region);
    }
}
