//! The environment that all of the agent's programs share.

use cairn_shared::proto::supervisor::v1::Settings;
use cairn_shared::{Failure, gateway};

use crate::process::Environment;
use crate::{git, layout};

const DEFAULTS: [(&str, &str); 2] =
    [("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"), ("LANG", "C.UTF-8")];
const FIXED: [(&str, &str); 6] = [
    ("HOME", layout::HOME),
    ("TMPDIR", layout::TMP),
    ("USER", "agent"),
    ("LOGNAME", "agent"),
    ("SHELL", "/bin/bash"),
    ("GIT_TERMINAL_PROMPT", "0"),
];
const LOOPBACK: &str = "127.0.0.1,localhost,::1,sandbox";
/// Variables with these prefixes are not inherited, because the provider or the image may have put credentials in them.
const WITHHELD_PREFIXES: [&str; 4] = ["AWS_", "ANTHROPIC_", "CLAUDE_CODE_OAUTH_", "OPENAI_"];

/// Builds the environment from these sources, of which later ones win: defaults, the image's `ENV` (which its
/// toolchains need), Cairn's own variables, and the agent's `env` setting. It also writes the git configuration that one
/// of those variables names.
pub async fn for_agent(settings: &Settings, gateway_url: &str) -> Result<Environment, Failure> {
    let git_config = git::configure(gateway_url, &settings.repository_url).await?;
    let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
    let image = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| !WITHHELD_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));

    let mut environment = Environment::from(DEFAULTS.map(owned));
    environment.extend(image);
    environment.extend(FIXED.map(owned));
    environment.insert("GIT_CONFIG_SYSTEM".to_owned(), git_config.display().to_string());
    for name in &settings.services {
        environment.insert(gateway::service_variable(name), format!("{gateway_url}{}{name}", gateway::SERVICES));
    }
    if settings.proxy {
        point_at_proxy(&mut environment, gateway_url);
    }
    environment.extend(settings.env.clone());
    keep_loopback_direct(&mut environment, settings);
    Ok(environment)
}

/// Most programs read `HTTP_PROXY` and `HTTPS_PROXY`, in one case or the other. The rest need a setting of their own.
fn point_at_proxy(environment: &mut Environment, gateway_url: &str) {
    let mut set = |name: &str, value: &str| environment.insert(name.to_owned(), value.to_owned());
    for (name, value) in [("HTTP_PROXY", gateway_url), ("HTTPS_PROXY", gateway_url), ("NO_PROXY", LOOPBACK)] {
        set(name, value);
        set(&name.to_lowercase(), value);
    }
    // Node's own `fetch` and `http`, and Yarn 2 and later.
    set("NODE_USE_ENV_PROXY", "1");
    set("YARN_HTTP_PROXY", gateway_url);
    set("YARN_HTTPS_PROXY", gateway_url);
    // Java announces these options each time that it starts, but has no quieter way. Maven obeys them only if it is
    // told to, by one name in version 3 and another in version 4.
    let (host, port) = gateway_url.trim_start_matches("http://").split_once(':').unwrap_or_default();
    let options =
        ["http", "https"].map(|scheme| format!("-D{scheme}.proxyHost={host} -D{scheme}.proxyPort={port}")).join(" ");
    let maven = "-Daether.connector.http.useSystemProperties=true -Daether.transport.apache.useSystemProperties=true";
    let java = environment.entry("JAVA_TOOL_OPTIONS".to_owned()).or_default();
    *java = format!("{options} {maven} {java}").trim_end().to_owned();
}

/// The gateway is on the sandbox's loopback, so no proxy must be asked for that, whatever else the agent lists.
fn keep_loopback_direct(environment: &mut Environment, settings: &Settings) {
    let names = ["NO_PROXY", "no_proxy"];
    let own = names.iter().filter_map(|name| settings.env.get(*name)).flat_map(|list| list.split(','));
    let own: Vec<_> = own.map(str::trim).filter(|host| !host.is_empty()).collect();
    let calls_gateway = !(settings.direct_model || settings.harness == "shell")
        || !settings.repository_url.is_empty()
        || !settings.services.is_empty();
    let list = match own[..] {
        // This is how an agent reaches a port on the server's own loopback.
        [] if !calls_gateway => String::new(),
        // A star is understood only when it stands alone.
        _ if own.contains(&"*") => "*".to_owned(),
        _ => [&[LOOPBACK], &own[..]].concat().join(","),
    };
    if names.iter().any(|name| settings.env.contains_key(*name)) {
        environment.extend(names.map(|name| (name.to_owned(), list.clone())));
    }
}
