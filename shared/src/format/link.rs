//! Links, by which one object refers to another, and the kinds and digests that they consist of.

use std::fmt;

use sha2::{Digest as _, Sha256};

use super::{FormatError, MAX_HEIGHT, require};
use crate::proto::format::v1 as wire;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Kind {
    Chunk = 1,
    Extents = 2,
    Directory = 3,
    DirectoryIndex = 4,
    Manifest = 5,
    Hole = 6,
}

impl Kind {
    pub fn is_content(self) -> bool {
        matches!(self, Self::Chunk | Self::Extents | Self::Hole)
    }

    pub fn is_directory(self) -> bool {
        matches!(self, Self::Directory | Self::DirectoryIndex)
    }

    /// Whether it decodes to a [`Node`](super::Node).
    pub fn is_node(self) -> bool {
        self.is_directory() || self == Self::Extents
    }
}

impl TryFrom<i32> for Kind {
    type Error = FormatError;

    fn try_from(number: i32) -> Result<Self, FormatError> {
        [Self::Chunk, Self::Extents, Self::Directory, Self::DirectoryIndex, Self::Manifest, Self::Hole]
            .into_iter()
            .find(|kind| *kind as i32 == number)
            .ok_or(FormatError("an object has an unknown kind"))
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The kind is hashed too, so that a chunk can never pass for a node.
    pub fn of(kind: Kind, content: &[u8]) -> Self {
        Self(Sha256::new().chain_update([kind as u8]).chain_update(content).finalize().into())
    }
}

impl TryFrom<&[u8]> for Digest {
    type Error = FormatError;

    fn try_from(bytes: &[u8]) -> Result<Self, FormatError> {
        bytes.try_into().map(Self).map_err(|_| FormatError("a digest is not 32 bytes long"))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// An object's kind and digest, with totals for everything below it, so that limits can be checked at the root alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    pub kind: Kind,
    /// All zeros for a hole.
    pub digest: Digest,
    pub data_bytes: u64,
    pub hole_bytes: u64,
    pub entries: u64,
    pub pieces: u64,
    pub height: u32,
}

impl Link {
    pub fn chunk(digest: Digest, length: usize) -> Self {
        Self { data_bytes: length as u64, ..Self::bare(Kind::Chunk, digest) }
    }

    pub fn hole(length: u64) -> Self {
        Self { hole_bytes: length, ..Self::bare(Kind::Hole, Digest::default()) }
    }

    /// A link with no totals.
    pub fn bare(kind: Kind, digest: Digest) -> Self {
        Self { kind, digest, data_bytes: 0, hole_bytes: 0, entries: 0, pieces: 0, height: 0 }
    }

    /// The length of a file's content, holes included.
    pub fn length(&self) -> u64 {
        self.data_bytes.saturating_add(self.hole_bytes)
    }

    /// Adds a child's totals. They saturate, so that a hostile tree fails the limits instead of wrapping round.
    pub(super) fn include(&mut self, child: &Self) {
        self.data_bytes = self.data_bytes.saturating_add(child.data_bytes);
        if self.kind.is_content() {
            self.hole_bytes = self.hole_bytes.saturating_add(child.hole_bytes);
        }
        self.entries = self.entries.saturating_add(child.entries);
        let is_piece = matches!(child.kind, Kind::Chunk | Kind::Hole);
        self.pieces = self.pieces.saturating_add(if is_piece { 1 } else { child.pieces });
        self.height = self.height.max(child.height.saturating_add(1));
    }
}

impl From<&Link> for wire::Link {
    fn from(link: &Link) -> Self {
        Self {
            kind: link.kind as i32,
            digest: if link.kind == Kind::Hole { Vec::new() } else { link.digest.0.to_vec() },
            data_bytes: link.data_bytes,
            hole_bytes: link.hole_bytes,
            entries: link.entries,
            pieces: link.pieces,
            height: link.height,
        }
    }
}

impl TryFrom<wire::Link> for Link {
    type Error = FormatError;

    fn try_from(link: wire::Link) -> Result<Self, FormatError> {
        let kind = Kind::try_from(link.kind)?;
        let has_no_digest = kind == Kind::Hole && link.digest.is_empty();
        let digest = if has_no_digest { Digest::default() } else { Digest::try_from(&*link.digest)? };
        let wire::Link { data_bytes, hole_bytes, entries, pieces, height, .. } = link;
        let link = Self { kind, digest, data_bytes, hole_bytes, entries, pieces, height };
        require(
            kind != Kind::Hole || link == Self::hole(hole_bytes),
            "a link to a hole has fields other than its length",
        )?;
        require(!kind.is_content() || link.length() > 0, "a piece of a file is empty")?;
        require(!kind.is_content() || i64::try_from(link.length()).is_ok(), "a file is longer than any can be")?;
        require(height <= MAX_HEIGHT, "folders are nested more than 4,096 deep")?;
        Ok(link)
    }
}
