//! Runs an agent's `start` script, which brings up servers in each new sandbox.

use std::time::Duration;

use crate::layout;
use crate::process::Environment;
use crate::turn::SandboxState;

const TIMEOUT: Duration = Duration::from_secs(120);

/// Runs the script unless this sandbox already has, and returns what to tell the user if it went wrong. That fails no
/// turn, since the session's own files may be the cause, and only a turn can mend them.
pub async fn run_once(state: &SandboxState, script: &str, environment: &Environment) -> Option<String> {
    if script.is_empty() || state.start_session.get().is_some() {
        return None;
    }
    let spawn =
        |path: std::path::PathBuf| state.reaper.spawn(&["bash".as_ref(), "-e".as_ref(), path.as_os_str()], environment);
    let child = match layout::generate("start.sh", script).await.and_then(spawn) {
        Ok(child) => child,
        Err(error) => return Some(format!("cannot run the agent's start script: {error}")),
    };
    state.start_session.get_or_init(|| child.pid);
    drop(child.stdin);
    // Dropping an output keeps it drained, so a server that goes on writing to it is not killed.
    drop(child.stdout);
    let errors = tokio::spawn(child.stderr.tail());
    match tokio::time::timeout(TIMEOUT, child.exit).await {
        Ok(exit) if exit.is_success() => None,
        Ok(exit) => Some(format!("the agent's start script {exit}{}", errors.await.unwrap_or_default().as_suffix())),
        Err(_) => Some(format!(
            "the agent's start script has not ended after {TIMEOUT:?}, and is left running; end a server's line with `&`"
        )),
    }
}
