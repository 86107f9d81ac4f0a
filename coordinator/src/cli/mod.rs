//! The command line: a client of the public API, and the way to start a server. docs/cli.md describes it.

pub mod client;
pub mod error;
mod image;
pub mod output;
pub mod text;

use std::process::ExitCode;
use std::time::Duration;

use cairn_shared::{Failure, Reason};
use clap::{Parser, Subcommand};

use self::client::Connection;
use self::error::{Error, Result};
use self::output::Output;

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
enum Command {
    /// Build the sandbox image
    #[command(subcommand)]
    Image(image::Command),
}

pub fn main() -> ExitCode {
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
    async fn run(self, _connection: &Connection, output: Output) -> Result {
        match self {
            Self::Image(command) => command.run(output),
        }
    }
}
