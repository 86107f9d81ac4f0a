//! One file's change as a patch in git's format.

use std::time::{Duration, Instant};

use bytes::Bytes;
use cairn_shared::Failure;
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline};

use super::binary;
use super::blob::{Blob, SYMLINK};
use crate::support::compute::DIFFS;
use crate::support::reply::ReplyWriter;

const CONTEXT_LINES: usize = 3;
/// A file with more lines than this is patched as if it were binary.
const TEXT_LINES: usize = 250_000;
/// How long to search for the shortest diff. After that the patch is still correct, but may be longer than need be.
const COMPARE_TIME: Duration = Duration::from_secs(2);

/// Writes one file's patch, or nothing if git cannot express the change, as for a named pipe or a group's permissions.
pub async fn write<M>(
    path: &[u8],
    before: Option<Blob<'_>>,
    after: Option<Blob<'_>>,
    output: &mut ReplyWriter<M>,
) -> Result<(), Failure> {
    match (before, after) {
        (Some(before), Some(after)) if (before.mode == SYMLINK) != (after.mode == SYMLINK) => {
            write_section(path, None, Some(before), None, output).await?;
            write_section(path, None, None, Some(after), output).await
        }
        (before, after) => write_section(path, None, before, after, output).await,
    }
}

/// Where a renamed file was, and what percentage of it is the same.
pub struct Rename {
    pub from: Vec<u8>,
    pub similarity: u64,
}

/// Both sides must be files, or both links.
pub async fn write_section<M>(
    path: &[u8],
    rename: Option<&Rename>,
    mut before: Option<Blob<'_>>,
    mut after: Option<Blob<'_>>,
    output: &mut ReplyWriter<M>,
) -> Result<(), Failure> {
    let (a, b) = (quote("a/", rename.map_or(path, |rename| &rename.from)), quote("b/", path));
    let modes = match (&before, &after) {
        (None, None) => return Ok(()),
        (None, Some(new)) => format!("new file mode {:o}\n", new.mode),
        (Some(old), None) => format!("deleted file mode {:o}\n", old.mode),
        (Some(old), Some(new)) if old.mode != new.mode => format!("old mode {:o}\nnew mode {:o}\n", old.mode, new.mode),
        _ => String::new(),
    };
    let moved = rename.map_or_else(String::new, |Rename { from, similarity }| {
        format!("similarity index {similarity}%\nrename from {}\nrename to {}\n", quote("", from), quote("", path))
    });
    let heading = format!("diff --git {a} {b}\n{modes}{moved}");
    let is_plain = modes.is_empty() && moved.is_empty();
    let is_same = |(old, new): (&Blob<'_>, &Blob<'_>)| old.content == new.content && old.bytes == new.bytes;
    if before.as_ref().zip(after.as_ref()).is_some_and(is_same) {
        return if is_plain { Ok(()) } else { output.write(heading.as_bytes()).await };
    }
    let name = |name: String, side: &Option<_>| if side.is_some() { name } else { "/dev/null".to_owned() };
    let (a, b) = (name(a, &before), name(b, &after));
    if before.iter().chain(&after).any(|blob| blob.length() > binary::MAX_BYTES) {
        return output.write(format!("{heading}Binary files {a} and {b} differ\n").as_bytes()).await;
    }

    let mut ids = ["0".repeat(40), "0".repeat(40)];
    for (blob, id) in [&mut before, &mut after].into_iter().zip(&mut ids) {
        if let Some(blob) = blob {
            blob.read_if_small().await?;
            *id = blob.id().await?;
        }
    }
    if ids[0] == ids[1] {
        // The bytes are the same, and only the holes differ.
        return if is_plain { Ok(()) } else { output.write(heading.as_bytes()).await };
    }
    let mode = after.as_ref().filter(|_| modes.is_empty()).map(|blob| format!(" {:o}", blob.mode)).unwrap_or_default();
    let Some((old, new)) = text(before.as_ref()).zip(text(after.as_ref())) else {
        output.write(format!("{heading}index {}..{}{mode}\n", ids[0], ids[1]).as_bytes()).await?;
        return binary::write(before.as_ref(), after.as_ref(), output).await;
    };
    output.write(format!("{heading}index {:.12}..{:.12}{mode}\n", ids[0], ids[1]).as_bytes()).await?;
    if old.is_empty() && new.is_empty() {
        return Ok(());
    }
    // The tab tells where a name with spaces ends.
    let end = |name: &str| if name.contains(' ') && !name.ends_with('"') { "\t" } else { "" };
    output.write(format!("--- {a}{}\n+++ {b}{}\n", end(&a), end(&b)).as_bytes()).await?;
    output.write(&DIFFS.run(move |_| hunks(&old, &new)).await?).await
}

/// The content, if it can be compared line by line: small enough, and with no NUL. An absent side is empty text.
fn text(blob: Option<&Blob<'_>>) -> Option<Bytes> {
    let bytes = blob.map_or(Some(Bytes::new()), |blob| blob.bytes.clone())?;
    (!bytes.contains(&0) && lines(&bytes).nth(TEXT_LINES).is_none()).then_some(bytes)
}

/// Only `\n` ends a line, as in git.
pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}

/// The hunks of a unified diff.
fn hunks(old: &[u8], new: &[u8]) -> Vec<u8> {
    let (old, new): (Vec<_>, Vec<_>) = (lines(old).collect(), lines(new).collect());
    let mut marked: Vec<(u8, &[u8])> = Vec::new();
    for operation in capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(Instant::now() + COMPARE_TIME)) {
        let (tag, in_old, in_new) = operation.as_tag_tuple();
        let is_equal = tag == DiffTag::Equal;
        marked.extend(old[in_old].iter().map(|line| (if is_equal { b' ' } else { b'-' }, *line)));
        marked.extend(new[in_new].iter().filter(|_| !is_equal).map(|line| (b'+', *line)));
    }

    // Changed lines whose contexts touch share a hunk. `done` is where the last hunk ended in `marked`, and `passed`
    // counts the old and the new file's lines up to there, for the line numbers in each `@@` header.
    let changed: Vec<usize> = (0..marked.len()).filter(|at| marked[*at].0 != b' ').collect();
    let (mut patch, mut done, mut passed) = (Vec::new(), 0, [0, 0]);
    for group in changed.chunk_by(|a, b| b - a <= 2 * CONTEXT_LINES + 1) {
        let start = group[0].saturating_sub(CONTEXT_LINES);
        let end = marked.len().min(group[group.len() - 1] + CONTEXT_LINES + 1);
        let [from, to] = [(0, b'+'), (1, b'-')].map(|(side, foreign)| {
            let count = marked[start..end].iter().filter(|(mark, _)| *mark != foreign).count();
            let first = passed[side] + (start - done) + usize::from(count > 0);
            passed[side] += start - done + count;
            if count == 1 { first.to_string() } else { format!("{first},{count}") }
        });
        patch.extend(format!("@@ -{from} +{to} @@\n").as_bytes());
        for (mark, line) in &marked[start..end] {
            patch.push(*mark);
            patch.extend_from_slice(line);
            if !line.ends_with(b"\n") {
                patch.extend(b"\n\\ No newline at end of file\n");
            }
        }
        done = end;
    }
    patch
}

/// A path as a patch writes it: quoted and escaped as in C, if git needs that or it is unsafe to print on a terminal.
fn quote(prefix: &str, path: &[u8]) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || c == ' ' || (c.is_ascii_graphic() && c != '"' && c != '\\');
    if let Some(text) = str::from_utf8(path).ok().filter(|text| text.chars().all(is_plain) && !text.ends_with(' ')) {
        return format!("{prefix}{text}");
    }
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' | b'\n' | b'\t' => byte.escape_ascii().to_string(),
        b' '..=b'~' => char::from(*byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{prefix}{}\"", path.iter().map(escape).collect::<String>())
}
