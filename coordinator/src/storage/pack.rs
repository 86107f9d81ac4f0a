//! Packs: a header, then objects one after another. docs/format.md has the layout.

use bytes::{Buf, BufMut, Bytes};
use cairn_shared::format::{Digest, FormatError, Kind, Object};
use cairn_shared::limits::MIB;
use sha2::{Digest as _, Sha256};

use crate::db::{Location, Pack};
use crate::model::PackId;

pub const FOLDER: &str = "packs";
pub const FULL_BYTES: usize = 16 * MIB;
/// The number of objects at which a pack is full. It is small because a pack's rows are written in one transaction, and
/// a commit has to wait for those of the last pack.
pub const FULL_OBJECTS: usize = 2048;
pub const HEADER_BYTES: usize = 24;

const MAGIC: &[u8; 8] = b"CAIRNPK1";
const RECORD_HEADER_BYTES: usize = 42;

pub fn key(pack: &Pack) -> String {
    format!("{FOLDER}/{}", pack.name)
}

pub struct PackWriter {
    bytes: Vec<u8>,
    objects: Vec<Location>,
}

pub struct FinishedPack {
    pub pack: Pack,
    pub bytes: Bytes,
    pub objects: Vec<Location>,
}

impl Default for PackWriter {
    fn default() -> Self {
        // The nonce makes every name new, so a late delete can never remove a later upload.
        Self { bytes: [&MAGIC[..], &rand::random::<[u8; 16]>()].concat(), objects: Vec::new() }
    }
}

impl PackWriter {
    pub fn push(&mut self, object: &Object, facts: Vec<u8>) {
        // A pack that has passed 1 MiB will probably fill up, so reserve its full size once instead of growing
        // repeatedly.
        if (MIB..FULL_BYTES).contains(&self.bytes.len()) {
            self.bytes.reserve_exact(FULL_BYTES + MIB - self.bytes.len());
        }
        let start = self.bytes.len() as u64;
        self.bytes.put_u8(object.kind as u8);
        self.bytes.put_u8(object.compressed.into());
        self.bytes.put_u32_le(object.length);
        self.bytes.put_u32_le(u32::try_from(object.payload.len()).unwrap_or(u32::MAX));
        self.bytes.put_slice(&object.digest.0);
        self.bytes.put_slice(&object.payload);
        let size = self.bytes.len() as u64 - start;
        self.objects.push(Location {
            digest: object.digest,
            pack: PackId::default(),
            start,
            size,
            facts,
            damaged: false,
        });
    }

    /// Moves all of another's objects into this one.
    pub fn absorb(&mut self, other: Self) {
        let shift = (self.bytes.len() - HEADER_BYTES) as u64;
        self.bytes.extend_from_slice(&other.bytes[HEADER_BYTES..]);
        self.objects.extend(other.objects.into_iter().map(|object| Location { start: object.start + shift, ..object }));
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= FULL_BYTES || self.objects.len() >= FULL_OBJECTS
    }

    pub fn finish(self) -> FinishedPack {
        let pack = Pack::new(name_of(&self.bytes), self.bytes.len() as u64);
        FinishedPack { pack, bytes: self.bytes.into(), objects: self.objects }
    }
}

fn name_of(pack: &[u8]) -> String {
    hex::encode(Sha256::digest(pack))
}

/// The object at `location`, in `bytes` that were read from `offset` of its pack. Its content is not yet checked.
pub fn object_at(bytes: &Bytes, offset: u64, location: &Location) -> Result<Object, FormatError> {
    let cut_short = FormatError("its record is cut short");
    let bound = |position: u64| usize::try_from(position - offset).ok().filter(|position| *position <= bytes.len());
    let (start, end) = bound(location.start).zip(bound(location.start + location.size)).ok_or(cut_short.clone())?;
    if end - start < RECORD_HEADER_BYTES {
        return Err(cut_short);
    }
    let mut record = bytes.slice(start..end);
    let kind = Kind::try_from(i32::from(record.get_u8()))?;
    let (codec, length, stored) = (record.get_u8(), record.get_u32_le(), record.get_u32_le());
    let digest = Digest::try_from(&*record.split_to(32))?;
    if digest != location.digest || codec > 1 || stored as usize != record.len() {
        return Err(FormatError("its record has the wrong header"));
    }
    Ok(Object { kind, digest, length, compressed: codec == 1, payload: record })
}

/// The pack's name in a store key, or `None` if the key is not a pack's. The collector deletes no other keys.
pub fn name_in(key: &str) -> Option<&str> {
    let name = key.strip_prefix(FOLDER)?.strip_prefix('/')?;
    (name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(name)
}
