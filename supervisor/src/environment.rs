//! The environment that all of the agent's programs share.

use cairn_shared::Failure;
use cairn_shared::proto::supervisor::v1::Settings;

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
const LOOPBACK: &str = "127.0.0.1,localhost,::1";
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
    if settings.proxy {
        for (name, value) in [("HTTP_PROXY", gateway_url), ("HTTPS_PROXY", gateway_url), ("NO_PROXY", LOOPBACK)] {
            environment.extend([owned((name, value)), owned((&name.to_lowercase(), value))]);
        }
    }
    environment.extend(settings.env.clone());
    Ok(environment)
}
