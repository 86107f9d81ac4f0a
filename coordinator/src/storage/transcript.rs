//! Checks that a checkpoint's conversation is there, and that it continues its parent's.

use bytes::{Buf, Bytes};
use cairn_shared::format::{Body, Kind, Link, Manifest};

use super::{Content, Piece, Reader};
use crate::storage::{StorageError, StorageErrorKind};
use crate::support::error::ErrorKind;

/// Fails unless the checkpoint has a transcript that begins with its parent's. Claude Code and Codex silently resume a
/// shortened or altered transcript, so nothing else would notice one.
pub async fn verify_transcript(
    reader: &Reader,
    manifest: &Manifest,
    parent: Option<&Manifest>,
) -> Result<(), StorageError> {
    let transcript = find(reader, manifest).await?;
    let Some(parent) = parent.filter(|parent| parent.conversation.is_some()) else { return Ok(()) };
    let identity = |manifest: &Manifest| manifest.conversation.clone().map(|it| (it.harness, it.native_id));
    if identity(manifest) == identity(parent) && begins_with(reader, transcript, find(reader, parent).await?).await? {
        return Ok(());
    }
    Err(StorageErrorKind::TranscriptRewritten.because(
        "the transcript no longer begins with the earlier turns, so this turn was not kept; \
         send it again, and keep the agent out of /state",
    ))
}

async fn find(reader: &Reader, manifest: &Manifest) -> Result<Link, StorageError> {
    let path = manifest.conversation.as_ref().map(|conversation| conversation.transcript.as_bytes());
    match reader.find(&manifest.roots.native, path.unwrap_or_default()).await?.map(|entry| entry.body) {
        Some(Body::File(Some(content))) if content.hole_bytes == 0 => Ok(content),
        _ => Err(StorageErrorKind::TranscriptMissing.because(
            "the harness's transcript is missing, so this turn was not kept; \
             send it again, and keep the agent out of /state",
        )),
    }
}

async fn begins_with(reader: &Reader, whole: Link, start: Link) -> Result<bool, StorageError> {
    let shared = shared_length(reader, whole, start).await?;
    let mut sides =
        [whole, start].map(|link| (Content::new(reader, Some(link), shared, start.length() - shared), Bytes::new()));
    loop {
        for (content, bytes) in &mut sides {
            if bytes.is_empty()
                && let Some(Piece::Data(next)) = content.next().await?
            {
                *bytes = next;
            }
        }
        let [(_, new), (_, old)] = &mut sides;
        let length = new.len().min(old.len());
        if length == 0 || new[..length] != old[..length] {
            return Ok(old.is_empty());
        }
        new.advance(length);
        old.advance(length);
    }
}

/// The length of the prefix that two files are known to share from their digests alone, without reading any chunk.
async fn shared_length(reader: &Reader, a: Link, b: Link) -> Result<u64, StorageError> {
    let (mut a, mut b, mut shared) = (vec![a], vec![b], 0);
    while let (Some(next_a), Some(next_b)) = (a.last().copied(), b.last().copied()) {
        if next_a == next_b {
            a.pop();
            b.pop();
            shared += next_a.length();
            continue;
        }
        let (taller, link) = if next_a.height >= next_b.height { (&mut a, next_a) } else { (&mut b, next_b) };
        if link.kind != Kind::Extents {
            break;
        }
        taller.pop();
        taller.extend(reader.node(&link).await?.links().into_iter().rev());
    }
    Ok(shared)
}
