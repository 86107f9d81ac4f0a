//! Lists the changed files that git would see.

use std::collections::BTreeMap;

use cairn_shared::format::{Body, Entry, Link};
use cairn_shared::limits::{KIB, LISTED_ITEMS, MIB};
use cairn_shared::{Failure, Reason};
use sha2::{Digest, Sha256};

use super::{ChangedFile, convert_line_ends};
use crate::files::content::{FileBytes, fetch, read_whole};
use crate::files::diff::blob::Blob;
use crate::files::diff::{Side, sole_chunk};
use crate::files::git::{Conversion, GitView};
use crate::storage::{Change, Walk};

/// The list is held in memory, for finding renames. This is room for about 100,000 files.
const MAX_LIST_BYTES: usize = 48 * MIB;
const MAX_LFS_POINTER_BYTES: u64 = KIB as u64;

#[derive(Default)]
pub struct Selection {
    pub files: Vec<ChangedFile>,
    pub nested_repositories: Vec<Vec<u8>>,
}

pub async fn changed_files(older: &Side, newer: &Side) -> Result<Selection, Failure> {
    let mut views = [
        GitView::new(&older.reader, older.workspace.clone()).await?,
        GitView::new(&newer.reader, newer.workspace.clone()).await?,
    ];
    let mut walk = Walk::new(
        (&older.reader.cached(), older.workspace.as_ref()),
        (&newer.reader.cached(), newer.workspace.as_ref()),
        b"",
    );
    let (mut selection, mut bytes) = (Selection::default(), 0);
    while let Some(change) = walk.next().await? {
        let (mut enters, mut is_nested, mut is_seen) = (false, false, false);
        for (view, entry) in views.iter_mut().zip([&change.before, &change.after]).filter(|_| !change.is_git_folder()) {
            match entry {
                Some(folder @ Entry { body: Body::Directory(_), .. }) if view.sees(&change.path, true).await? => {
                    is_nested |= view.is_repository(&change.path, folder).await?;
                    enters = true;
                }
                Some(Entry { body: Body::File(_) | Body::Symlink(_), .. }) => {
                    is_seen |= view.sees(&change.path, false).await?
                }
                _ => {}
            }
        }
        if !enters || is_nested {
            walk.skip_inside();
        }
        let Change { path, before, after } = change;
        if is_nested && selection.nested_repositories.len() < LISTED_ITEMS {
            let (older_reader, newer_reader) = ((&older.reader, before.as_ref()), (&newer.reader, after.as_ref()));
            if Walk::new(older_reader, newer_reader, b"").count_files().await? > 0 {
                selection.nested_repositories.push(path.clone());
            }
        }
        let change = Change { path, before: before.filter(is_blob), after: after.filter(is_blob) };
        if !is_seen || stored(&change.before) == stored(&change.after) {
            continue;
        }
        let conversion = views[usize::from(change.after.is_some())].conversion(&change.path).await?;
        if is_same_to_git(&change, conversion, [older, newer]).await? {
            continue;
        }
        let targets = [&change.before, &change.after].into_iter().flatten().map(|entry| match &entry.body {
            Body::Symlink(target) => target.len(),
            _ => 0,
        });
        bytes += size_of::<ChangedFile>() + 2 * change.path.len() + targets.sum::<usize>();
        if bytes > MAX_LIST_BYTES {
            return Err(Reason::CheckpointTooLarge
                .because("about 100,000 files or more have changed; have git ignore what was generated, or compare the checkpoints"));
        }
        selection.files.push(ChangedFile { change, rename: None, conversion });
    }
    Ok(selection)
}

/// The changes that lead from one checkpoint to `newer`, given each one's changes since the start. Comparing the two
/// directly would miss a file that was written while it was ignored, and is no longer.
pub async fn beyond(had: Vec<ChangedFile>, has: Vec<ChangedFile>, newer: &Side) -> Result<Vec<ChangedFile>, Failure> {
    let mut had: BTreeMap<_, _> = had.into_iter().map(|file| (file.change.path.clone(), file)).collect();
    let mut files = Vec::new();
    for mut file in has {
        if let Some(earlier) = had.remove(&file.change.path) {
            file.change.before = earlier.change.after;
        }
        files.push(file);
    }
    for (path, ChangedFile { change, conversion, .. }) in had {
        let now = newer.find(&path).await?.filter(is_blob);
        // Otherwise the file is still there, and has only come to be ignored.
        if change.before.is_some() || now.is_none() {
            files.push(ChangedFile {
                change: Change { path, before: change.after, after: now },
                rename: None,
                conversion,
            });
        }
    }
    files.retain(|file| stored(&file.change.before) != stored(&file.change.after));
    files.sort_by(|a, b| a.change.path.cmp(&b.change.path));
    Ok(files)
}

fn is_blob(entry: &Entry) -> bool {
    matches!(entry.body, Body::File(_) | Body::Symlink(_))
}

/// All that git keeps of a file or a link: whether it can be run, and its content.
fn stored(side: &Option<Entry>) -> Option<(bool, &Body)> {
    side.as_ref().map(|entry| (entry.mode & 0o100 != 0, &entry.body))
}

/// Whether two different contents come to the same once git has converted them.
async fn is_same_to_git(change: &Change, conversion: Conversion, [older, newer]: [&Side; 2]) -> Result<bool, Failure> {
    let (Some((was_executable, Body::File(Some(old)))), Some((is_executable, Body::File(Some(new))))) =
        (stored(&change.before), stored(&change.after))
    else {
        return Ok(false);
    };
    match conversion {
        _ if was_executable != is_executable => Ok(false),
        Conversion::None => Ok(false),
        Conversion::Lfs => {
            Ok(points_to((older, *old), (newer, *new)).await? || points_to((newer, *new), (older, *old)).await?)
        }
        Conversion::LineEnds | Conversion::LineEndsOfText { .. } => {
            let mut blobs = [None, None];
            for (blob, (side, entry)) in blobs.iter_mut().zip([(older, &change.before), (newer, &change.after)]) {
                let fetched = fetch(&side.reader, sole_chunk(entry).map(|chunk| chunk.digest).into_iter()).await?;
                *blob = Blob::of(entry.clone(), &side.reader, &fetched)?;
            }
            convert_line_ends(&mut blobs, conversion).await?;
            let [old, new] = blobs.map(|blob| blob.and_then(|blob| blob.bytes));
            Ok(old.is_some() && old == new)
        }
    }
}

/// Whether the first is the Git LFS pointer to the second, as after `git lfs pull`.
async fn points_to((side, pointer): (&Side, Link), (other, content): (&Side, Link)) -> Result<bool, Failure> {
    if pointer.length() > MAX_LFS_POINTER_BYTES || content.hole_bytes > 1 << 32 {
        return Ok(false);
    }
    let pointer = String::from_utf8_lossy(&read_whole(&side.reader, Some(pointer)).await?).into_owned();
    if !pointer.ends_with(&format!("\nsize {}\n", content.length())) {
        return Ok(false);
    }
    let (mut file, mut hasher) = (FileBytes::new(&other.reader, Some(content), 0, u64::MAX), Sha256::new());
    while let Some(bytes) = file.next().await? {
        hasher.update(bytes);
    }
    Ok(pointer.contains(&format!("\noid sha256:{}\n", hex::encode(hasher.finalize()))))
}
