//! The tar format, which the server uses for imports and exports, and the command line for local folders.
//!
//! The `tar` crate lays out the headers that are written. The rest is here, because that crate neither writes nor
//! reads pax sparse files, holds a header of any length in memory, and reads some headers unlike GNU tar.

pub mod conversation;
mod header;
mod pax;
#[cfg(test)]
mod properties;
mod read;
pub mod write;

use std::io;
use std::ops::Range;

pub use header::Header;
pub use read::ArchiveReader;

use crate::format::{Mtime, is_valid_name};
use crate::{Failure, Reason};

pub const BLOCK: usize = 512;

/// One entry of an archive: a file, a folder or a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Valid names joined by `/`. Empty for the top folder.
    pub path: Vec<u8>,
    pub mode: u32,
    pub mtime: Mtime,
    pub kind: MemberKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemberKind {
    /// `runs` are the parts that are not holes, in order. Their bytes follow the header.
    File {
        size: u64,
        runs: Vec<Range<u64>>,
    },
    Folder,
    Symlink(Vec<u8>),
    /// Another name for the earlier member at this path.
    HardLink(Vec<u8>),
    Fifo,
    /// A block or character device, which a checkpoint cannot hold.
    Device,
}

impl MemberKind {
    pub fn dense_file(size: u64) -> Self {
        Self::File { size, runs: std::iter::once(0..size).filter(|run| !run.is_empty()).collect() }
    }

    pub fn data_bytes(&self) -> u64 {
        match self {
            Self::File { runs, .. } => runs.iter().map(|run| run.end - run.start).sum(),
            _ => 0,
        }
    }
}

/// Drops `.` and empty components. `None` if the path is absolute, or has `..` or a name that no file can have.
pub fn normalize(path: &[u8]) -> Option<Vec<u8>> {
    let names: Vec<_> = steps(path).filter(|name| *name != b".").collect();
    (!path.starts_with(b"/") && names.iter().all(|name| is_valid_name(name))).then(|| names.join(&b'/'))
}

/// A path in quotes, for a message.
pub fn quoted(path: &[u8]) -> String {
    let ellipsis = if path.len() > 300 { "…" } else { "" };
    format!("{:?}{ellipsis}", String::from_utf8_lossy(&path[..path.len().min(300)]))
}

/// The components of a path, without empty ones.
pub fn steps(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !name.is_empty())
}

/// Splits a path into its parent folder and its last component.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|byte| *byte == b'/').map_or((&[], path), |at| (&path[..at], &path[at + 1..]))
}

/// `path` relative to `folder`. It is empty for the folder itself, and `None` for a path outside it.
pub fn below<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(folder)?;
    if rest.is_empty() || folder.is_empty() { Some(rest) } else { rest.strip_prefix(b"/") }
}

/// The zeros that fill the last block of `length` bytes.
pub fn padding(length: u64) -> &'static [u8] {
    &[0; BLOCK][..usize::try_from(length.wrapping_neg() % BLOCK as u64).unwrap_or(0)]
}

/// Converts an error from reading an archive. A `Failure` inside it is kept, and any other error blames the archive.
pub fn failure(error: io::Error) -> Failure {
    match error.downcast::<Failure>() {
        Ok(failure) => failure,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            invalid("the archive ends too early; send a whole tar archive")
        }
        Err(error) => invalid(format!("the archive is damaged: {error}; make it again")),
    }
}

fn damaged(what: &str) -> io::Error {
    io::Error::other(what)
}

pub fn invalid(cause: impl std::fmt::Display) -> Failure {
    Reason::ArchiveInvalid.because(cause.to_string())
}
