//! The commands that read a checkpoint's files, and the one that imports local files as a new session.

mod browse;
pub mod diff;
mod export;
pub mod import;
pub mod pack;
mod unpack;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use cairn_client::Client;
pub use diff::Diff;
pub use import::import_path;
pub use unpack::unpack;

use crate::error::Result;
use crate::output::Output;

const NAMED_PATHS: usize = 6;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List a folder of a completed turn
    Ls(browse::Ls),
    /// Print a file of a completed turn
    Cat(browse::Cat),
    /// Show what a turn changed, or compare two turns
    Diff(diff::Diff),
    /// Write a turn's workspace to a folder or a tar archive
    Export(export::Export),
    /// Start a session from a folder or a tar archive
    Import(import::Import),
}

impl Command {
    pub async fn run(self, client: &Client, output: Output) -> Result {
        match self {
            Self::Ls(command) => command.run(client, output).await,
            Self::Cat(command) => command.run(client, output).await,
            Self::Diff(command) => command.run(client, output).await,
            Self::Export(command) => command.run(client, output).await,
            Self::Import(command) => command.run(client, output).await,
        }
    }
}

fn path_bytes(path: Option<OsString>) -> Vec<u8> {
    path.unwrap_or_default().into_vec()
}

/// A path as one line that is safe to print. Control characters and invalid UTF-8 are escaped.
pub fn shown(path: &[u8]) -> String {
    let mut text = String::new();
    for chunk in path.utf8_chunks() {
        text += &chunk.valid().escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"");
        text += &chunk.invalid().escape_ascii().to_string();
    }
    text
}

/// The first few paths, and how many more there are.
pub fn listed<P: AsRef<[u8]>>(paths: impl IntoIterator<Item = P>) -> String {
    let mut paths = paths.into_iter();
    let named: Vec<_> = paths.by_ref().take(NAMED_PATHS).map(|path| shown(path.as_ref())).collect();
    match paths.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}
