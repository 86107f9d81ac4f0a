//! Objects that recent turns wrote, so that checking the next turn against them reads nothing.

use std::sync::Mutex;

use bytes::Bytes;
use cairn_shared::format::Digest;
use cairn_shared::limits::MIB;
use cairn_shared::sync::lock;
use lru::LruCache;

const CAPACITY_BYTES: usize = 24 * MIB;
const ENTRY_OVERHEAD_BYTES: usize = 160;

/// Verified content by digest, with its total size. An object in the cache is not necessarily held.
pub struct Cache(Mutex<(LruCache<Digest, Bytes>, usize)>);

impl Default for Cache {
    fn default() -> Self {
        Self(Mutex::new((LruCache::unbounded(), 0)))
    }
}

impl Cache {
    pub fn get(&self, digest: &Digest) -> Option<Bytes> {
        lock(&self.0).0.get(digest).cloned()
    }

    pub fn put(&self, digest: Digest, content: &[u8]) {
        let (contents, bytes) = &mut *lock(&self.0);
        // A copy, since the original may be a slice that keeps a whole batch alive.
        if contents.put(digest, Bytes::copy_from_slice(content)).is_none() {
            *bytes += content.len() + ENTRY_OVERHEAD_BYTES;
        }
        while *bytes > CAPACITY_BYTES
            && let Some((_, oldest)) = contents.pop_lru()
        {
            *bytes -= oldest.len() + ENTRY_OVERHEAD_BYTES;
        }
    }
}
