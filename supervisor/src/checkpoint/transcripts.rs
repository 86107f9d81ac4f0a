//! Reads a long transcript that has grown. Every byte is still hashed, but the chunks that it had are checked in
//! parallel, and only the rest is cut into new ones.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;

use cairn_shared::format::{Chunking, ContentBuilder, Digest, Kind, Link, Sink};
use cairn_shared::sync::lock;
use rayon::prelude::*;

use super::access::Opened;
use super::known::ObjectSender;
use super::tree::{Inode, Stamp};

const MIN_CHUNKS: usize = 16;
/// Bounds the memory, whatever an agent puts beside its transcripts.
const MAX_FILES: usize = 16;

/// The chunks that each long transcript began with when it was last read.
#[derive(Default)]
pub struct Transcripts(Mutex<HashMap<Inode, Vec<Link>>>);

impl Transcripts {
    /// Returns the link to the file's content, and the number of bytes that were read.
    pub fn read(&self, file: &Opened, stamp: &Stamp, sender: &ObjectSender<'_>) -> io::Result<(Option<Link>, u64)> {
        let mut chunks = lock(&self.0).remove(&stamp.inode).unwrap_or_default();
        // Another name of a hard link waits for this one on its own thread, so this must not wait for other threads.
        chunks.truncate(if stamp.is_hard_link() { 0 } else { count_unchanged(file, &chunks, sender) });
        let unchanged_bytes = chunks.iter().map(Link::length).sum();

        let mut builder = ContentBuilder::new(sender, Chunking::TRANSCRIPTS).after(chunks);
        let read_bytes = unchanged_bytes + file.read_into(&mut builder, unchanged_bytes..stamp.size, stamp)?;
        let mut chunks: Vec<_> = builder.parts().iter().take_while(|part| part.kind == Kind::Chunk).copied().collect();
        // The last was cut only because the data ended.
        chunks.pop();
        if chunks.len() >= MIN_CHUNKS {
            let mut files = lock(&self.0);
            if files.len() >= MAX_FILES {
                files.clear();
            }
            files.insert(stamp.inode, chunks);
        }
        Ok((builder.finish()?, read_bytes))
    }
}

/// How many of `chunks` the file still begins with. Those are sent too, unless the coordinator has them.
fn count_unchanged(file: &Opened, chunks: &[Link], sender: &ObjectSender<'_>) -> usize {
    let starts = chunks.iter().scan(0, |start, chunk| Some(std::mem::replace(start, *start + chunk.data_bytes)));
    let is_unchanged = |buffer: &mut Vec<u8>, (chunk, start): (&Link, u64)| {
        buffer.resize(usize::try_from(chunk.data_bytes).unwrap_or_default(), 0);
        file.read_exact_at(buffer, start).is_ok()
            && Digest::of(Kind::Chunk, buffer) == chunk.digest
            && sender.put(Kind::Chunk, chunk.digest, buffer).is_ok()
    };
    let located: Vec<_> = chunks.iter().zip(starts).collect();
    located.into_par_iter().map_init(Vec::new, is_unchanged).position_first(|it| !it).unwrap_or(chunks.len())
}
