//! Opens completed turns: lists folders, reads files and compares checkpoints, each from only the objects it needs.

mod binary;
mod diff;
mod patch;

use std::collections::HashMap;

use bytes::Bytes;
use cairn_shared::format::{Body, Digest, Entry, Kind, Link};
use cairn_shared::proto::v1;
use cairn_shared::{Failure, Reason};
pub use diff::{Diff, Side};

use crate::archive::{normalize, quoted};
use crate::checkpoint::{Content, Piece, Reader};

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// A path from a request, without `.` and empty steps. It may also be written as the agent sees it.
pub fn parse_path(path: &[u8]) -> Result<Vec<u8>, Failure> {
    let inside = path.strip_prefix(b"/workspace").filter(|rest| rest.is_empty() || rest.starts_with(b"/"));
    normalize(&inside.map_or_else(|| path.to_vec(), |rest| [b".", rest].concat()))
        .ok_or_else(|| Reason::InvalidArgument.because(format!("{} is not a path within the workspace", quoted(path))))
}

pub async fn find(reader: &Reader, root: &Entry, path: &[u8]) -> Result<Entry, Failure> {
    reader.find(root, path).await?.ok_or_else(|| not_found(path))
}

fn not_found(path: &[u8]) -> Failure {
    let path = quoted(path);
    Reason::PathNotFound
        .because(format!("there is no {path} in this checkpoint, where links are not followed; see `cairn ls`"))
}

/// Up to `limit` entries of a folder, after the name `after`, each with its name. For any other path, that one entry.
pub async fn list(
    reader: &Reader,
    root: &Entry,
    path: &[u8],
    after: &[u8],
    limit: usize,
) -> Result<Vec<(Vec<u8>, v1::File)>, Failure> {
    let entry = find(reader, root, path).await?;
    let (folder, entries) = match &entry.body {
        Body::Directory(listing) if path.is_empty() => (Vec::new(), reader.list(listing, after, limit).await?),
        Body::Directory(listing) => ([path, b"/"].concat(), reader.list(listing, after, limit).await?),
        _ if entry.name.as_slice() <= after => return Ok(Vec::new()),
        _ => (path[..path.len() - entry.name.len()].to_vec(), vec![entry]),
    };
    Ok(entries.iter().map(|entry| (entry.name.clone(), describe([&folder[..], &entry.name].concat(), entry))).collect())
}

/// `None` for an empty file.
pub async fn find_file(reader: &Reader, root: &Entry, path: &[u8]) -> Result<Option<Link>, Failure> {
    let what = match find(reader, root, path).await?.body {
        Body::File(content) => return Ok(content),
        Body::Directory(_) => "a folder; use `cairn ls` or `cairn export`".to_owned(),
        Body::Symlink(target) => format!("a link to {}, and links are not followed", quoted(&target)),
        Body::Fifo => "a named pipe, which has no content".to_owned(),
    };
    Err(Reason::NotAFile.because(format!("{} is {what}", quoted(path))))
}

fn describe(path: Vec<u8>, entry: &Entry) -> v1::File {
    let (kind, size, link_target) = match &entry.body {
        Body::File(content) => (v1::FileType::File, content.map_or(0, |content| content.length()), Vec::new()),
        Body::Directory(listing) => (v1::FileType::Directory, listing.data_bytes, Vec::new()),
        Body::Symlink(target) => (v1::FileType::Symlink, target.len() as u64, target.clone()),
        Body::Fifo => (v1::FileType::Fifo, 0, Vec::new()),
    };
    // A Timestamp holds the years 1 to 9999, and a file's time may be any.
    let seconds = entry.mtime.seconds.clamp(-62_135_596_800, 253_402_300_799);
    v1::File {
        path,
        r#type: kind.into(),
        mode: entry.mode.cast_signed(),
        size_bytes: size.cast_signed(),
        modify_time: Some(prost_types::Timestamp { seconds, nanos: entry.mtime.nanos.cast_signed() }),
        link_target,
    }
}

/// A range of a file, with its holes as zeros.
pub struct FileBytes {
    content: Content,
    zeros: u64,
}

impl FileBytes {
    pub fn new(reader: &Reader, content: Option<Link>, offset: u64, length: u64) -> Self {
        Self { content: Content::new(reader, content, offset, length), zeros: 0 }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        if self.zeros == 0 {
            match self.content.next().await? {
                Some(Piece::Hole(length)) => self.zeros = length,
                Some(Piece::Data(data)) => return Ok(Some(data)),
                None => return Ok(None),
            }
        }
        tokio::task::consume_budget().await;
        let zeros = &ZEROS[..ZEROS.len().min(self.zeros.try_into().unwrap_or(usize::MAX))];
        self.zeros -= zeros.len() as u64;
        Ok(Some(Bytes::from_static(zeros)))
    }
}

/// A file's chunks and holes, each with its offset. It reads no chunk.
pub struct Leaves {
    reader: Reader,
    /// Last first.
    parts: Vec<Link>,
    offset: u64,
}

impl Leaves {
    pub fn new(reader: &Reader, content: Option<Link>) -> Self {
        Self { reader: reader.clone(), parts: Vec::from_iter(content), offset: 0 }
    }

    pub async fn next(&mut self) -> Result<Option<(u64, Link)>, Failure> {
        while let Some(part) = self.parts.pop() {
            if part.kind != Kind::Extents {
                self.offset += part.length();
                return Ok(Some((self.offset - part.length(), part)));
            }
            self.parts.extend(self.reader.node(&part).await?.links().into_iter().rev());
        }
        Ok(None)
    }
}

/// Chunks that were read together.
pub struct Fetched(HashMap<Digest, Bytes>);

impl Fetched {
    pub fn get(&self, digest: &Digest) -> Result<&Bytes, Failure> {
        self.0.get(digest).ok_or_else(|| Failure::internal(format!("chunk {digest} was not read")))
    }
}

/// The caller bounds how much that is.
pub async fn fetch(reader: &Reader, digests: impl Iterator<Item = Digest>) -> Result<Fetched, Failure> {
    let mut digests: Vec<_> = digests.collect();
    digests.sort_unstable();
    digests.dedup();
    Ok(Fetched(if digests.is_empty() { HashMap::new() } else { reader.contents(&digests).await? }))
}
