//! Reads the content of files from a checkpoint.

use std::collections::HashMap;

use bytes::Bytes;
use cairn_shared::Failure;
use cairn_shared::format::{Digest, Kind, Link};

use crate::storage::{Content, Piece, Reader};

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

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

/// The caller must bound the file's size.
pub async fn read_whole(reader: &Reader, content: Option<Link>) -> Result<Vec<u8>, Failure> {
    let (mut file, mut all) = (FileBytes::new(reader, content, 0, u64::MAX), Vec::new());
    while let Some(bytes) = file.next().await? {
        all.extend_from_slice(&bytes);
    }
    Ok(all)
}

/// A file's chunks and holes, each with its offset. It reads no chunk.
pub struct Leaves {
    reader: Reader,
    /// The parts still to visit, as a stack with the next on top.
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

/// Reads these chunks into memory. The caller must bound their total size.
pub async fn fetch(reader: &Reader, digests: impl Iterator<Item = Digest>) -> Result<Fetched, Failure> {
    let mut digests: Vec<_> = digests.collect();
    digests.sort_unstable();
    digests.dedup();
    Ok(Fetched(if digests.is_empty() { HashMap::new() } else { reader.contents(&digests).await? }))
}
