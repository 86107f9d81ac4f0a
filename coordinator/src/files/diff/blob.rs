//! One side of a change, as git would hold it: a mode and content.

use bytes::Bytes;
use cairn_shared::Failure;
use cairn_shared::format::{Body, Entry, Kind, Link};
use cairn_shared::limits::MIB;
use sha1::{Digest as _, Sha1};

use crate::files::content::{Fetched, FileBytes, read_whole};
use crate::storage::Reader;
use crate::support::compute::DIFFS;

/// git's mode for a symbolic link.
pub const SYMLINK: u32 = 0o120_000;
/// Lines are compared in memory, so a file larger than this is patched as if it were binary.
const TEXT_BYTES: u64 = 8 * MIB as u64;

/// A file or link as git sees it.
pub struct Blob<'a> {
    pub mode: u32,
    pub reader: &'a Reader,
    /// The link to a file's content. `None` for an empty file or a symbolic link.
    pub content: Option<Link>,
    /// The whole content, once it has been read.
    pub bytes: Option<Bytes>,
}

impl<'a> Blob<'a> {
    /// The blob for an entry, or `None` for a folder or a named pipe. If the file is a single chunk, `fetched` must
    /// have that chunk.
    pub fn of(entry: Option<Entry>, reader: &'a Reader, fetched: &Fetched) -> Result<Option<Self>, Failure> {
        let Some(Entry { mode, body, .. }) = entry else { return Ok(None) };
        let file_mode = if mode & 0o100 == 0 { 0o100_644 } else { 0o100_755 };
        let (mode, content, bytes) = match body {
            Body::File(None) => (file_mode, None, Some(Bytes::new())),
            Body::File(Some(link)) if link.kind == Kind::Chunk => {
                (file_mode, Some(link), Some(fetched.get(&link.digest)?.clone()))
            }
            Body::File(content) => (file_mode, content, None),
            Body::Symlink(target) => (SYMLINK, None, Some(target.into())),
            Body::Directory(_) | Body::Fifo => return Ok(None),
        };
        Ok(Some(Self { mode, reader, content, bytes }))
    }

    pub fn length(&self) -> u64 {
        self.bytes.as_ref().map(|bytes| bytes.len() as u64).or(self.content.map(|link| link.length())).unwrap_or(0)
    }

    pub async fn read_if_small(&mut self) -> Result<(), Failure> {
        if self.bytes.is_none() && self.length() <= TEXT_BYTES {
            self.bytes = Some(read_whole(self.reader, self.content).await?.into());
        }
        Ok(())
    }

    /// git's object id for the content, without which git refuses a binary patch.
    pub async fn id(&self) -> Result<String, Failure> {
        let mut hasher = Sha1::new_with_prefix(format!("blob {}\0", self.length()));
        if let Some(bytes) = &self.bytes {
            return Ok(hex::encode(hasher.chain_update(bytes).finalize()));
        }
        let mut file = FileBytes::new(self.reader, self.content, 0, u64::MAX);
        while let Some(bytes) = file.next().await? {
            hasher = DIFFS.run(move |_| hasher.chain_update(bytes)).await?;
        }
        Ok(hex::encode(hasher.finalize()))
    }
}
