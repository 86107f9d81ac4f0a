//! The arguments and the output of `cairn image`.

use std::path::PathBuf;

use cairn_cli::{Output, Result};

use super::command::HOST;
use super::{Build, Platform};
use crate::sandbox::provider::docker::find_host;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Build the sandbox image: a base, Claude Code, Codex and the supervisor
    Build {
        /// Add to this image, which needs bash and glibc [default: Debian with git, ripgrep, curl, make and Python]
        #[arg(long, value_name = "IMAGE")]
        base: Option<String>,
        /// The name to give the image
        #[arg(long, short, default_value = "cairn-sandbox:latest")]
        tag: String,
        /// Another platform than the host's needs emulation, and --supervisor
        #[arg(long, default_value_t = Platform::HOST)]
        platform: Platform,
        /// A statically linked cairn-supervisor [default: the one beside cairn]
        #[arg(long, value_name = "FILE")]
        supervisor: Option<PathBuf>,
    },
}

impl Command {
    /// `configured_host` is `docker.host`. The image is built where the server will look for it.
    pub fn run(self, configured_host: Option<String>, output: Output) -> Result {
        let host = find_host(configured_host);
        HOST.get_or_init(|| if host.starts_with('/') { format!("unix://{host}") } else { host });
        let Self::Build { base, tag, platform, supervisor } = self;
        let announce = &|step: &str| output.note(step);
        let built =
            Build { base: base.as_deref(), tag: &tag, platform, supervisor: supervisor.as_deref(), announce }.run()?;
        if output.json {
            return output.value(&built);
        }
        built.versions.iter().for_each(|version| output.note(format_args!("  {version}")));
        output.line(format_args!("built {} for {}", built.tag, built.platform))
    }
}
