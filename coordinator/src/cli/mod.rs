//! The command line: a client of the public API, and the way to start a server. docs/cli.md describes it.

pub mod client;
mod doctor;
pub mod error;
mod files;
mod image;
pub mod output;
mod run;
mod schedule;
mod sessions;
mod store;
pub mod text;
mod token;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use cairn_shared::{Failure, Reason};
use clap::{CommandFactory, Parser, Subcommand};

use self::client::Connection;
use self::error::{Error, Result};
use self::output::Output;
use crate::config::Config;

/// Runs Claude Code and Codex in a sandbox per session, and commits every turn as a verified checkpoint.
#[derive(Parser)]
#[command(name = "cairn", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON, one object per line
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one in a process")]
enum Command {
    /// Start a server
    ///
    /// CAIRN_TOKEN, if set, is its administrator's token. Otherwise the first start makes one, which the other
    /// commands find by themselves on this machine.
    Serve(ConfigFile),
    #[command(flatten)]
    Run(run::Command),
    #[command(flatten)]
    Sessions(sessions::Command),
    #[command(flatten)]
    Files(files::Command),
    /// Send prompts at set times, or on demand
    #[command(subcommand)]
    Schedule(schedule::Command),
    /// Make, list and revoke access tokens
    #[command(subcommand)]
    Token(token::Command),
    #[command(flatten)]
    Store(store::Command),
    /// Check the configuration, Docker, the image, the database, the store and the keys
    Doctor(ConfigFile),
    /// Build the sandbox image
    #[command(subcommand)]
    Image(image::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(clap::Args)]
struct ConfigFile {
    /// The configuration [default: $CAIRN_CONFIG, or else every setting's default]
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ConfigFile {
    fn path(self) -> Option<PathBuf> {
        self.config.or_else(client::config_from_environment)
    }
}

pub fn main() -> ExitCode {
    if let Some(code) = crate::schema::main_if_checker() {
        return code;
    }
    let cli = Cli::parse();
    let output = Output::new(cli.json);
    match block_on(cli.command.run(&cli.connection, output)) {
        Ok(()) | Err(Error::PipeClosed) => ExitCode::SUCCESS,
        Err(Error::Reported) => ExitCode::FAILURE,
        Err(Error::Failed(error)) => {
            output.error(&error);
            ExitCode::FAILURE
        }
        Err(Error::Misuse(message)) => {
            output.error(&Reason::InvalidArgument.because(message).into());
            ExitCode::from(2)
        }
    }
}

/// Commands run on the main thread, outside the runtime's workers, so they may block on the terminal and on files.
fn block_on(command: impl Future<Output = Result>) -> Result {
    // This fails only if a provider is installed already.
    let _ = cairn_shared::identity::crypto().install_default();
    let runtime = tokio::runtime::Runtime::new().map_err(Failure::internal)?;
    let result = runtime.block_on(command);
    runtime.shutdown_timeout(Duration::from_secs(1));
    result
}

impl Command {
    async fn run(self, connection: &Connection, output: Output) -> Result {
        match self {
            Self::Serve(file) => Ok(crate::serve::run(Config::load(file.path().as_deref())?).await?),
            Self::Run(command) => command.run(connection, output).await,
            Self::Sessions(command) => command.run(connection, output).await,
            Self::Files(command) => command.run(&connection.open().await?, output).await,
            Self::Schedule(command) => command.run(&connection.open().await?, output).await,
            Self::Token(command) => command.run(connection, output).await,
            Self::Store(command) => command.run(&connection.open().await?, output).await,
            Self::Doctor(file) => doctor::run(file.path().as_deref(), output).await,
            Self::Image(command) => command.run(output),
            Self::Completions { shell } => print_completions(shell, output),
        }
    }
}

fn print_completions(shell: clap_complete::Shell, output: Output) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "cairn", &mut script);
    if output.json {
        return output.value(&serde_json::json!({ "script": String::from_utf8_lossy(&script) }));
    }
    output.data(&script)
}
