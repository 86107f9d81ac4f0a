//! Logs go to standard error: as text on a terminal, and otherwise as one JSON object a line.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

pub fn start() {
    // Libraries stay quiet unless asked by name: at lower levels some log whole requests.
    let asked = std::env::var("CAIRN_LOG").unwrap_or_else(|_| "info".to_owned());
    let filter = if asked.contains('=') { format!("error,{asked}") } else { format!("error,cairn={asked}") };
    let logs = tracing_subscriber::fmt().with_env_filter(EnvFilter::new(filter)).with_writer(std::io::stderr);
    let _ = if std::io::stderr().is_terminal() {
        logs.with_target(false).try_init()
    } else {
        logs.json().flatten_event(true).with_span_list(false).try_init()
    };
}
