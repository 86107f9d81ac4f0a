//! Reads a file's content in order.

use std::collections::VecDeque;

use bytes::Bytes;
use cairn_shared::format::{Kind, Link};
use cairn_shared::limits::BATCH_BYTES;

use super::Reader;
use crate::storage::StorageError;

const BATCH_PIECES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Data(Bytes),
    /// This many zeros.
    Hole(u64),
}

/// A range of one file. It reads only the nodes and chunks that the range touches.
pub struct Content {
    reader: Reader,
    /// The parts still to read, as a stack with the next on top.
    parts: Vec<Link>,
    /// How many bytes of `parts` come before the range.
    skip: u64,
    /// Bytes of the range that are not yet in `ready`.
    wanted: u64,
    ready: VecDeque<Piece>,
}

impl Content {
    /// `content` is `None` for an empty file. A range that runs past the end stops there.
    pub fn new(reader: &Reader, content: Option<Link>, offset: u64, length: u64) -> Self {
        Self {
            reader: reader.clone(),
            parts: Vec::from_iter(content),
            skip: offset,
            wanted: length,
            ready: VecDeque::new(),
        }
    }

    pub async fn next(&mut self) -> Result<Option<Piece>, StorageError> {
        if self.ready.is_empty() {
            self.read_ahead().await?;
        }
        Ok(self.ready.pop_front())
    }

    async fn read_ahead(&mut self) -> Result<(), StorageError> {
        let (mut leaves, mut bytes) = (Vec::new(), 0);
        while self.wanted > 0 && bytes < BATCH_BYTES as u64 && leaves.len() < BATCH_PIECES {
            let Some(part) = self.parts.pop() else { break };
            if part.length() <= self.skip {
                self.skip -= part.length();
            } else if part.kind == Kind::Extents {
                self.parts.extend(self.reader.node(&part).await?.links().into_iter().rev());
            } else {
                let (start, length) = (self.skip, (part.length() - self.skip).min(self.wanted));
                leaves.push((part, start, length));
                (self.skip, self.wanted, bytes) = (0, self.wanted - length, bytes + part.data_bytes);
            }
        }
        let chunks: Vec<_> =
            leaves.iter().filter(|(part, ..)| part.kind == Kind::Chunk).map(|(part, ..)| part.digest).collect();
        let contents = self.reader.contents(&chunks).await?;
        for (part, start, length) in leaves {
            let index = |position: u64| usize::try_from(position).map_err(StorageError::internal);
            self.ready.push_back(match contents.get(&part.digest) {
                Some(chunk) => Piece::Data(chunk.slice(index(start)?..index(start + length)?)),
                None => Piece::Hole(length),
            });
        }
        Ok(())
    }
}
