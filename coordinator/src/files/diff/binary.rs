//! git's binary patches: the new content, or a delta that copies the chunks which the old content has too, deflated
//! and written in base 85.

use std::collections::HashMap;
use std::io::Write;
use std::ops::Range;

use bytes::Bytes;
use cairn_shared::Failure;
use cairn_shared::format::Kind;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use prost::encoding::encode_varint;

use super::blob::Blob;
use crate::files::content::{FileBytes, Leaves};
use crate::support::compute::DIFFS;
use crate::support::reply::ReplyWriter;

/// The largest file that can be patched, since a delta's offsets have 32 bits.
pub const MAX_BYTES: u64 = u32::MAX as u64;
const DIGITS: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const LINE_BYTES: usize = 52;
const INSERT_BYTES: usize = 127;
const COPY_BYTES: u32 = 0xff_ffff;

enum Step {
    /// Copies this range of the old content.
    Copy(Range<u64>),
    /// Inserts this range of the new content.
    Insert(Range<u64>),
}

pub async fn write<M>(
    before: Option<&Blob<'_>>,
    after: Option<&Blob<'_>>,
    output: &mut ReplyWriter<M>,
) -> Result<(), Failure> {
    let length = after.map_or(0, Blob::length);
    let delta = match before.zip(after) {
        Some((before, after)) => Some((before, after, plan(before, after).await?)),
        None => None,
    };
    match delta.filter(|(.., steps)| steps.iter().any(|step| matches!(step, Step::Copy(_)))) {
        Some((before, after, steps)) => {
            let mut sizes = Vec::new();
            [before.length(), length].into_iter().for_each(|size| encode_varint(size, &mut sizes));
            let total = sizes.len() as u64 + steps.iter().map(Step::encoded_bytes).sum::<u64>();
            let mut hunk = Hunk::start("delta", total, output).await?;
            hunk.add(sizes.into()).await?;
            for step in steps {
                match step {
                    Step::Copy(range) => hunk.add(copy_instructions(range).into()).await?,
                    Step::Insert(range) => hunk.insert(after, range).await?,
                }
            }
            hunk.finish().await
        }
        None => {
            let mut hunk = Hunk::start("literal", length, output).await?;
            match after {
                Some(Blob { bytes: Some(bytes), .. }) => hunk.add(bytes.clone()).await?,
                Some(blob) => {
                    let mut file = FileBytes::new(blob.reader, blob.content, 0, length);
                    while let Some(bytes) = file.next().await? {
                        hunk.add(bytes).await?;
                    }
                }
                None => {}
            }
            hunk.finish().await
        }
    }
}

/// Plans a delta by comparing the digests of the two files' chunks, without reading any chunk. A hole in the new file
/// is copied from the old file's widest hole, if it fits.
async fn plan(before: &Blob<'_>, after: &Blob<'_>) -> Result<Vec<Step>, Failure> {
    let (mut old, mut offsets, mut widest_hole) = (Leaves::new(before.reader, before.content), HashMap::new(), 0..0);
    while let Some((offset, leaf)) = old.next().await? {
        if leaf.kind == Kind::Chunk {
            offsets.entry(leaf.digest).or_insert(offset);
        } else if leaf.hole_bytes > widest_hole.end - widest_hole.start {
            widest_hole = offset..offset + leaf.hole_bytes;
        }
    }
    let (mut new, mut steps) = (Leaves::new(after.reader, after.content), Vec::new());
    while let Some((offset, leaf)) = new.next().await? {
        let fits_hole = leaf.kind == Kind::Hole && leaf.hole_bytes <= widest_hole.end - widest_hole.start;
        let source = if fits_hole { Some(widest_hole.start) } else { offsets.get(&leaf.digest).copied() };
        match (steps.last_mut(), source) {
            (Some(Step::Copy(last)), Some(source)) if last.end == source => last.end += leaf.length(),
            (Some(Step::Insert(last)), None) => last.end += leaf.length(),
            (_, Some(source)) => steps.push(Step::Copy(source..source + leaf.length())),
            (_, None) => steps.push(Step::Insert(offset..offset + leaf.length())),
        }
    }
    Ok(steps)
}

impl Step {
    fn encoded_bytes(&self) -> u64 {
        match self {
            Self::Copy(range) => copy_instructions(range.clone()).len() as u64,
            Self::Insert(range) => (range.end - range.start) + (range.end - range.start).div_ceil(INSERT_BYTES as u64),
        }
    }
}

/// Encodes a copy as git's instructions. Each is the byte 0xff, which says that every operand byte is present, then
/// four bytes of offset and three of length.
fn copy_instructions(range: Range<u64>) -> Vec<u8> {
    let instruction = |start: u64| {
        let length = (range.end - start).min(COPY_BYTES.into());
        [&[0xff], &start.to_le_bytes()[..4], &length.to_le_bytes()[..3]].concat()
    };
    range.clone().step_by(COPY_BYTES as usize).flat_map(instruction).collect()
}

struct Hunk<'a, M> {
    output: &'a mut ReplyWriter<M>,
    /// `None` before the first write, and while a compute thread is using it.
    deflater: Option<ZlibEncoder<Vec<u8>>>,
}

impl<'a, M> Hunk<'a, M> {
    async fn start(kind: &str, length: u64, output: &'a mut ReplyWriter<M>) -> Result<Self, Failure> {
        output.write(format!("GIT binary patch\n{kind} {length}\n").as_bytes()).await?;
        Ok(Self { output, deflater: None })
    }

    /// Writes `range` of `blob` as insert instructions. Each is a length and that many bytes.
    async fn insert(&mut self, blob: &Blob<'_>, range: Range<u64>) -> Result<(), Failure> {
        let mut file = FileBytes::new(blob.reader, blob.content, range.start, range.end - range.start);
        let mut waiting = Vec::new();
        loop {
            let next = file.next().await?;
            waiting.extend_from_slice(next.as_deref().unwrap_or_default());
            let ready = waiting.len() - if next.is_some() { waiting.len() % INSERT_BYTES } else { 0 };
            let mut instructions = Vec::new();
            for part in waiting[..ready].chunks(INSERT_BYTES) {
                instructions.push(part.len().to_le_bytes()[0]);
                instructions.extend_from_slice(part);
            }
            waiting.drain(..ready);
            self.add(instructions.into()).await?;
            if next.is_none() {
                return Ok(());
            }
        }
    }

    async fn add(&mut self, bytes: Bytes) -> Result<(), Failure> {
        let mut deflater = self.take_deflater();
        let deflate = move || {
            deflater.write_all(&bytes)?;
            let deflated = deflater.get_mut();
            let whole = deflated.len() - deflated.len() % LINE_BYTES;
            let text = base85_lines(deflated.drain(..whole).as_slice());
            std::io::Result::Ok((deflater, text))
        };
        let (deflater, text) = DIFFS.run(|_| deflate()).await?.map_err(Failure::internal)?;
        self.deflater = Some(deflater);
        self.output.write(&text).await
    }

    async fn finish(mut self) -> Result<(), Failure> {
        let rest = self.take_deflater().finish().map_err(Failure::internal)?;
        self.output.write(&base85_lines(&rest)).await?;
        self.output.write(b"\n").await
    }

    fn take_deflater(&mut self) -> ZlibEncoder<Vec<u8>> {
        self.deflater.take().unwrap_or_else(|| ZlibEncoder::new(Vec::new(), Compression::fast()))
    }
}

/// Encodes bytes in git's base 85. Each line begins with a letter for how many bytes it encodes.
fn base85_lines(bytes: &[u8]) -> Vec<u8> {
    let mut text = Vec::new();
    for line in bytes.chunks(LINE_BYTES) {
        text.push(DIGITS[9 + line.len()]);
        for group in line.chunks(4) {
            let number = (0..4).fold(0, |number, at| number << 8 | u32::from(group.get(at).copied().unwrap_or(0)));
            text.extend((0..5).rev().map(|power| DIGITS[(number / 85u32.pow(power) % 85) as usize]));
        }
        text.push(b'\n');
    }
    text
}
