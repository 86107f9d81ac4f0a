//! All that a session has changed since it began, as git sees it.
//!
//! `select` lists the files, `renames` pairs those that have moved, and this writes them out.

mod renames;
mod select;

use bytes::Bytes;
use cairn_shared::Failure;
use cairn_shared::format::Entry;

use self::select::Selection;
use super::content::{FileBytes, fetch};
use super::diff::blob::Blob;
use super::diff::patch::{self, Rename};
use super::diff::{Side, WINDOW_BYTES, WINDOW_FILES, sole_chunk};
use super::git::Conversion;
use crate::storage::{Change, Reader};
use crate::support::compute::DIFFS;
use crate::support::reply::ReplyWriter;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Patch,
    Summary,
    Contents { with_older: bool },
}

pub struct Changes {
    /// Both sides are in one lineage, but each is kept from the collector by its own reader.
    readers: [Reader; 2],
    files: Vec<ChangedFile>,
    format: Format,
    pub nested_repositories: Vec<Vec<u8>>,
}

pub struct ChangedFile {
    pub change: Change,
    pub rename: Option<Rename>,
    conversion: Conversion,
}

/// Makes the messages of a reply.
pub struct Messages<M> {
    pub change: fn(&ChangedFile) -> M,
    /// For the pieces of the older content, and of the newer.
    pub contents: [fn(Vec<u8>) -> M; 2],
}

impl Changes {
    /// Compares `newer` with the session's start, or with `since` if the caller has that checkpoint's changes already.
    pub async fn find(start: Side, since: Option<Side>, newer: Side, format: Format) -> Result<Self, Failure> {
        let find = async move {
            let Selection { mut files, nested_repositories } = select::changed_files(&start, &newer).await?;
            if let Some(since) = &since {
                files = select::beyond(select::changed_files(&start, since).await?.files, files, &newer).await?;
            }
            let readers = [since.unwrap_or(start).reader, newer.reader];
            if !matches!(format, Format::Contents { .. }) {
                files = renames::pair(files, &readers).await?;
            }
            Ok(Self { readers, files, format, nested_repositories })
        };
        DIFFS.drive(find).await?
    }

    pub async fn write<M>(&self, output: &mut ReplyWriter<M>, messages: &Messages<M>) -> Result<(), Failure> {
        let mut rest = &self.files[..];
        while !rest.is_empty() {
            let mut bytes = 0;
            let has_room = |file: &&ChangedFile| {
                let sides = self.sides_to_read(file).into_iter().filter_map(sole_chunk);
                let so_far = bytes;
                bytes += sides.map(|chunk| chunk.data_bytes).sum::<u64>();
                so_far < WINDOW_BYTES
            };
            let window;
            (window, rest) = rest.split_at(rest.iter().take(WINDOW_FILES).take_while(has_room).count());
            self.write_window(window, output, messages).await?;
        }
        Ok(())
    }

    /// A file's older and newer entry, each only if the format needs its content.
    fn sides_to_read<'a>(&self, file: &'a ChangedFile) -> [&'a Option<Entry>; 2] {
        let Change { before, after, .. } = &file.change;
        match self.format {
            Format::Summary => [&None, &None],
            Format::Contents { with_older: false } => [&None, after],
            Format::Contents { with_older: true } | Format::Patch => [before, after],
        }
    }

    async fn write_window<M>(
        &self,
        window: &[ChangedFile],
        output: &mut ReplyWriter<M>,
        messages: &Messages<M>,
    ) -> Result<(), Failure> {
        let digests = |side: usize| -> Vec<_> {
            window
                .iter()
                .filter_map(|file| sole_chunk(self.sides_to_read(file)[side]))
                .map(|chunk| chunk.digest)
                .collect()
        };
        let [older, newer] = &self.readers;
        let (old, new) = (digests(0), digests(1));
        let (old, new) = tokio::try_join!(fetch(older, old.into_iter()), fetch(newer, new.into_iter()))?;
        for file in window {
            output.send((messages.change)(file)).await?;
            if self.format == Format::Summary {
                continue;
            }
            let (path, [before, after]) = (&file.change.path, self.sides_to_read(file));
            let mut blobs = [Blob::of(before.clone(), older, &old)?, Blob::of(after.clone(), newer, &new)?];
            if matches!(self.format, Format::Contents { .. }) {
                for (blob, message) in blobs.into_iter().zip(messages.contents) {
                    write_content(blob, output, message).await?;
                }
                continue;
            }
            convert_line_ends(&mut blobs, file.conversion).await?;
            let [before, after] = blobs;
            match &file.rename {
                Some(rename) => patch::write_section(path, Some(rename), before, after, output).await?,
                None => patch::write(path, before, after, output).await?,
            }
        }
        Ok(())
    }
}

async fn write_content<M>(
    blob: Option<Blob<'_>>,
    output: &mut ReplyWriter<M>,
    message: fn(Vec<u8>) -> M,
) -> Result<(), Failure> {
    match blob {
        None => {}
        Some(Blob { bytes: Some(bytes), .. }) => output.send(message(bytes.into())).await?,
        Some(Blob { reader, content, .. }) => {
            let mut file = FileBytes::new(reader, content, 0, u64::MAX);
            while let Some(bytes) = file.next().await? {
                output.send(message(bytes.into())).await?;
            }
        }
    }
    Ok(())
}

/// Gives the older and the newer side the line ends that git would store.
async fn convert_line_ends(blobs: &mut [Option<Blob<'_>>; 2], conversion: Conversion) -> Result<(), Failure> {
    let (needs_text, checks_out_crlf) = match conversion {
        Conversion::None | Conversion::Lfs => return Ok(()),
        Conversion::LineEnds => (false, true),
        Conversion::LineEndsOfText { checks_out_crlf } => (true, checks_out_crlf),
    };
    for (side, blob) in blobs.iter_mut().enumerate() {
        let Some(blob) = blob.as_mut().filter(|blob| blob.content.is_some()) else { continue };
        blob.read_if_small().await?;
        let Some(bytes) = blob.bytes.clone().filter(|bytes| memchr::memmem::find(bytes, b"\r\n").is_some()) else {
            continue;
        };
        // A checkout would not have made these, so they were committed, and git then keeps them.
        if side == 0 && !checks_out_crlf {
            break;
        }
        let converted = DIFFS.run(move |_| with_lf(&bytes)).await?;
        if !needs_text || memchr::memchr2(0, b'\r', &converted).is_none() {
            (blob.content, blob.bytes) = (None, Some(converted));
        }
    }
    Ok(())
}

fn with_lf(text: &[u8]) -> Bytes {
    let mut converted = Vec::with_capacity(text.len());
    for line in patch::lines(text) {
        match line.strip_suffix(b"\r\n") {
            Some(start) => converted.extend([start, b"\n"].into_iter().flatten()),
            None => converted.extend_from_slice(line),
        }
    }
    converted.into()
}
