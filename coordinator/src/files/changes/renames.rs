//! Pairs deleted files with the added files that they have become: first those with the same content, then those that
//! share at least half of it, as git does.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use cairn_shared::Failure;
use cairn_shared::archive::split;
use cairn_shared::format::{Body, Entry};
use cairn_shared::limits::MIB;

use super::ChangedFile;
use crate::files::content::read_whole;
use crate::files::diff::patch::{Rename, lines};
use crate::storage::Reader;

const MIN_SIMILARITY: u64 = 50;
/// On each side, only this many files and bytes are compared by their lines. The rest stay deleted and added.
const MAX_COMPARED_FILES: usize = 400;
const MAX_COMPARED_BYTES: u64 = 4 * MIB as u64;

/// Indexes into the list of files, and their similarity in percent.
type Pair = (usize, usize, u64);

pub async fn pair(files: Vec<ChangedFile>, readers: &[Reader; 2]) -> Result<Vec<ChangedFile>, Failure> {
    let mut files: Vec<_> = files.into_iter().map(Some).collect();
    let same = identical(&files);
    join(&mut files, same);
    if deleted(&files).next().is_some() && added(&files).next().is_some() {
        let alike = similar(&files, readers).await?;
        join(&mut files, alike);
    }
    Ok(files.into_iter().flatten().collect())
}

fn deleted(files: &[Option<ChangedFile>]) -> impl Iterator<Item = (usize, &Entry)> {
    let gone = files.iter().enumerate().filter_map(|(index, file)| Some((index, &file.as_ref()?.change)));
    gone.filter_map(|(index, change)| Some((index, change.before.as_ref().filter(|_| change.after.is_none())?)))
}

fn added(files: &[Option<ChangedFile>]) -> impl Iterator<Item = (usize, &Entry)> {
    let new = files.iter().enumerate().filter_map(|(index, file)| Some((index, &file.as_ref()?.change)));
    new.filter_map(|(index, change)| Some((index, change.after.as_ref().filter(|_| change.before.is_none())?)))
}

/// Pairs with the same name come first. Empty files are all alike, and are not paired.
fn identical(files: &[Option<ChangedFile>]) -> Vec<Pair> {
    let name = |index: usize| files[index].as_ref().map(|file| split(&file.change.path).1);
    let mut pairs = Vec::new();
    for by_name in [true, false] {
        let mut sources: HashMap<_, Vec<_>> = HashMap::new();
        for (index, entry) in deleted(files).filter(|(_, entry)| entry.body != Body::File(None)) {
            sources.entry((&entry.body, name(index).filter(|_| by_name))).or_default().push(index);
        }
        sources.values_mut().for_each(|indexes| indexes.reverse());
        for (index, entry) in added(files) {
            let source = sources.get_mut(&(&entry.body, name(index).filter(|_| by_name))).and_then(Vec::pop);
            pairs.extend(source.map(|source| (source, index, 100)));
        }
    }
    pairs
}

async fn similar(files: &[Option<ChangedFile>], [older, newer]: &[Reader; 2]) -> Result<Vec<Pair>, Failure> {
    let (hasher, mut pairs) = (RandomState::new(), Vec::new());
    let sources = line_counts(older, deleted(files).collect(), &hasher).await?;
    for (target, new_size, new_lines) in line_counts(newer, added(files).collect(), &hasher).await? {
        for (source, old_size, old_lines) in &sources {
            let larger = new_size.max(*old_size);
            if 100 * new_size.min(*old_size) >= MIN_SIMILARITY * larger {
                let shared: u64 =
                    new_lines.iter().filter_map(|(line, bytes)| Some(old_lines.get(line)?.min(bytes))).sum();
                pairs.extend(
                    Some((*source, target, (100 * shared / larger).min(99))).filter(|pair| pair.2 >= MIN_SIMILARITY),
                );
            }
        }
        tokio::task::yield_now().await;
    }
    pairs.sort_by_key(|(.., similarity)| Reverse(*similarity));
    Ok(pairs)
}

/// For each file: its index, its size, and how many of its bytes are in each distinct line.
async fn line_counts(
    reader: &Reader,
    files: Vec<(usize, &Entry)>,
    hasher: &RandomState,
) -> Result<Vec<(usize, u64, HashMap<u64, u64>)>, Failure> {
    let (mut counted, mut room) = (Vec::new(), MAX_COMPARED_BYTES);
    for (index, entry) in files.into_iter().take(MAX_COMPARED_FILES) {
        let Body::File(Some(content)) = entry.body else { continue };
        let Some(left) = room.checked_sub(content.length()) else { continue };
        let mut counts = HashMap::new();
        for line in lines(&read_whole(reader, Some(content)).await?) {
            *counts.entry(hasher.hash_one(line)).or_default() += line.len() as u64;
        }
        room = left;
        counted.push((index, content.length(), counts));
    }
    Ok(counted)
}

/// Makes one change of each pair, in order, unless one of its files is taken.
fn join(files: &mut [Option<ChangedFile>], pairs: Vec<Pair>) {
    for (source, target, similarity) in pairs {
        if let Ok([source, Some(target)]) = files.get_disjoint_mut([source, target])
            && let Some(ChangedFile { change, .. }) = source.take_if(|_| target.rename.is_none())
        {
            target.change.before = change.before;
            target.rename = Some(Rename { from: change.path, similarity });
        }
    }
}
