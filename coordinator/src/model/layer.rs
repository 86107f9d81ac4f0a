//! A layer: a checkpoint's workspace and home, unpacked once on a host, which sandboxes mount copy-on-write.

use cairn_shared::format::{Digest, Kind, Link, Roots};

use crate::model::{LineageId, SessionId};

/// What each name is counted as, beside the data: a block on disk, and about as much time to restore as that.
pub const NAME_BYTES: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    /// 32 random hexadecimal digits, never reused.
    pub id: String,
    /// Keeps the agent from reading the layer other than through its overlays.
    pub secret: String,
    pub is_ready: bool,
    pub lineage: LineageId,
    pub session_id: SessionId,
    pub contents: LayerContents,
}

/// Stands for the files that a layer of some checkpoint has, or would have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerContents {
    pub digest: Digest,
    /// About what they take on disk.
    pub size: u64,
}

impl LayerContents {
    pub fn of(roots: &Roots) -> Self {
        let links = || [&roots.workspace, &roots.home].into_iter().filter_map(|root| root.link());
        let size = |link: &Link| link.entries.saturating_mul(NAME_BYTES).saturating_add(link.data_bytes);
        let digests: Vec<u8> = links().flat_map(|link| link.digest.0).collect();
        Self { digest: Digest::of(Kind::Manifest, &digests), size: links().map(size).fold(0, u64::saturating_add) }
    }
}
