//! The `cairn` binary's command line. The commands here run on a server's machine, and `cairn_cli` has the rest.

mod doctor;
mod image;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use cairn_cli::{ConnectionOptions, Connector, LocalServer, Output, Result};
use cairn_shared::Failure;
use clap::{CommandFactory, Parser, Subcommand};

use crate::config::{Config, DEFAULT_ADDRESS, TOKEN_FILE, default_data_dir};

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
    connection: ConnectionOptions,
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
    Client(cairn_cli::Command),

    /// Check the configuration, Docker, the image, the database, the store and the keys
    Doctor {
        #[command(flatten)]
        file: ConfigFile,
        /// Also send each agent's model one tiny request, which costs a little
        #[arg(long)]
        models: bool,
    },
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
        self.config.or_else(config_from_environment)
    }
}

fn config_from_environment() -> Option<PathBuf> {
    std::env::var_os("CAIRN_CONFIG").filter(|file| !file.is_empty()).map(PathBuf::from)
}

/// The server that `cairn serve` would start on this machine.
fn find_local_server() -> Result<LocalServer> {
    let Some(file) = config_from_environment() else {
        let token_file = default_data_dir().map(|folder| folder.join(TOKEN_FILE));
        return Ok(LocalServer { url: DEFAULT_ADDRESS.to_owned(), token_file });
    };
    let config = Config::load(Some(&file))?;
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    let address = config.listen.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:");
    Ok(LocalServer { url: format!("{scheme}://{address}"), token_file: Some(config.data_dir.join(TOKEN_FILE)) })
}

pub fn main() -> ExitCode {
    if let Some(code) = crate::engine::schema::main_if_checker() {
        return code;
    }
    let cli = Cli::parse();
    let output = Output::new(cli.json);
    let connector = Connector { options: cli.connection, find_local_server };
    block_on(cli.command.run(&connector, output)).map_or_else(|error| error.report(output), |()| ExitCode::SUCCESS)
}

/// Commands run on the main thread, outside the runtime's workers, so they may block on the terminal and on files.
fn block_on(command: impl Future<Output = Result>) -> Result {
    // This fails only if rustls already has a crypto provider.
    let _ = cairn_shared::identity::crypto().install_default();
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // Unoptimised code copies a future at each level of nesting, so a turn needs more than the default stack.
    if cfg!(debug_assertions) {
        builder.thread_stack_size(8 << 20);
    }
    let runtime = builder.enable_all().build().map_err(Failure::internal)?;
    let result = runtime.block_on(command);
    runtime.shutdown_timeout(Duration::from_secs(1));
    result
}

impl Command {
    async fn run(self, connector: &Connector, output: Output) -> Result {
        match self {
            Self::Serve(file) => Ok(serve::run(Config::load(file.path().as_deref())?).await?),
            Self::Client(command) => command.run(connector, output).await,

            Self::Doctor { file, models } => doctor::run(file.path().as_deref(), models, output).await,
            Self::Image(command) => {
                let config = config_from_environment().map(|file| Config::load(Some(&file))).transpose()?;
                command.run(config.and_then(|config| config.docker.host), output)
            }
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
