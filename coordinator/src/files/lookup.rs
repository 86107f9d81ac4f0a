//! Finds files and lists folders in a checkpoint, reading only the directories on the way.

use cairn_shared::archive::{normalize, quoted};
use cairn_shared::format::{Body, Entry, Link};
use cairn_shared::{Failure, Reason};

use crate::storage::Reader;

/// Normalises a path from a request, removing `.` and empty components. It may begin with `/workspace`.
pub fn parse_path(path: &[u8]) -> Result<Vec<u8>, Failure> {
    let inside = path.strip_prefix(b"/workspace").filter(|rest| rest.is_empty() || rest.starts_with(b"/"));
    normalize(&inside.map_or_else(|| path.to_vec(), |rest| [b".", rest].concat()))
        .ok_or_else(|| Reason::InvalidArgument.because(format!("{} is not a path within the workspace", quoted(path))))
}

pub async fn find(reader: &Reader, root: &Entry, path: &[u8]) -> Result<Entry, Failure> {
    reader.find(root, path).await?.ok_or_else(|| not_found(path))
}

pub(super) fn not_found(path: &[u8]) -> Failure {
    let path = quoted(path);
    Reason::PathNotFound.because(format!("there is no {path} in this checkpoint, where links are not followed"))
}

/// Up to `limit` entries of a folder, after the name `after`, each with its path. For any other path, that one entry.
pub async fn list(
    reader: &Reader,
    root: &Entry,
    path: &[u8],
    after: &[u8],
    limit: usize,
) -> Result<Vec<(Vec<u8>, Entry)>, Failure> {
    let entry = find(reader, root, path).await?;
    let (folder, entries) = match &entry.body {
        Body::Directory(listing) if path.is_empty() => (Vec::new(), reader.list(listing, after, limit).await?),
        Body::Directory(listing) => ([path, b"/"].concat(), reader.list(listing, after, limit).await?),
        _ if entry.name.as_slice() <= after => return Ok(Vec::new()),
        _ => (path[..path.len() - entry.name.len()].to_vec(), vec![entry]),
    };
    Ok(entries.into_iter().map(|entry| ([&folder[..], &entry.name].concat(), entry)).collect())
}

/// Finds the content of the regular file at `path`. `None` if the file is empty.
pub async fn find_file(reader: &Reader, root: &Entry, path: &[u8]) -> Result<Option<Link>, Failure> {
    let what = match find(reader, root, path).await?.body {
        Body::File(content) => return Ok(content),
        Body::Directory(_) => "a folder; list it or export it".to_owned(),
        Body::Symlink(target) => format!("a link to {}, and links are not followed", quoted(&target)),
        Body::Fifo => "a named pipe, which has no content".to_owned(),
    };
    Err(Reason::NotAFile.because(format!("{} is {what}", quoted(path))))
}
