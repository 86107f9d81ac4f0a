//! Checks that a conversation's transcript exists before a turn, and holds that turn afterwards. Both CLIs would
//! silently carry on without one.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use cairn_shared::attachment::image_type;
use cairn_shared::format::Conversation;
use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::KIB;
use cairn_shared::{Failure, Reason};
use rustix::fs::{Mode, OFlags};

use super::Prompt;
use crate::job::blocking;
use crate::layout;

const WINDOW_BYTES: usize = 64 * KIB;
/// How long to wait for a turn's last record. Both CLIs write it before they announce the end of the turn, so normally
/// there is no wait.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Fails unless the conversation can be resumed by this harness. It blocks.
pub fn require(kind: HarnessKind, conversation: &Conversation) -> Result<(), Failure> {
    if conversation.harness != kind.name() {
        return Err(Reason::HarnessMismatch.because(format!(
            "the conversation belongs to {}, not {kind}; to change harness, fork only the session's files",
            conversation.harness
        )));
    }
    let is_below_root =
        Path::new(&conversation.transcript).components().all(|part| matches!(part, Component::Normal(_)));
    let length =
        open(&path(kind, conversation), OFlags::RDONLY).and_then(|file| file.metadata()).map(|file| file.len());
    match length {
        Ok(1..) if is_below_root => Ok(()),
        _ => Err(missing(conversation, "is missing or empty")),
    }
}

/// Returns once the transcript holds `marker`, which only the turn's last record has, and ends with a whole line.
pub(super) async fn await_record(
    kind: HarnessKind,
    conversation: &Conversation,
    marker: String,
) -> Result<(), Failure> {
    let (path, began) = (path(kind, conversation), Instant::now());
    blocking(move || {
        loop {
            match find_record(&path, marker.as_bytes(), 0) {
                Err(_) if began.elapsed() < FLUSH_TIMEOUT => std::thread::sleep(FLUSH_TIMEOUT / 50),
                found => return found.map_err(|error| lost(kind, error)),
            }
        }
    })
    .await
}

/// Whether the transcript holds `marker` somewhere after the offset `from`, and ends with a whole line.
pub async fn holds(kind: HarnessKind, conversation: &Conversation, marker: String, from: u64) -> bool {
    let path = path(kind, conversation);
    blocking(move || Ok(find_record(&path, marker.as_bytes(), from).is_ok())).await.unwrap_or(false)
}

/// The transcript's length before a turn, if its prompt has images.
pub async fn length_if_images(kind: HarnessKind, conversation: &Conversation, prompt: &Prompt) -> Option<u64> {
    prompt.attachments.iter().find_map(|file| image_type(&file.content))?;
    Some(tokio::fs::metadata(path(kind, conversation)).await.map_or(0, |file| file.len()))
}

/// Whether the harness left out an image since the transcript had the length `from`. Both CLIs replace one that they
/// cannot decode with a note to the model, and say nothing else.
pub async fn lacks_an_image(kind: HarnessKind, conversation: &Conversation, from: Option<u64>) -> bool {
    let note = match kind {
        HarnessKind::Claude => "\"text\":\"[Image could not be processed",
        HarnessKind::Codex => "\"text\":\"image content omitted",
        HarnessKind::Shell => return false,
    };
    let Some(from) = from else { return false };
    holds(kind, conversation, note.to_owned(), from).await
}

/// Searches backwards from the end of the file to the offset `from`, so the cost does not grow with the conversation.
fn find_record(path: &Path, marker: &[u8], from: u64) -> io::Result<()> {
    let file = open(path, OFlags::RDONLY)?;
    let length = file.metadata()?.len();
    let mut buffer = vec![0; WINDOW_BYTES + marker.len()];
    let mut start = length;
    while start > from {
        let is_last_window = start == length;
        start = start.saturating_sub(WINDOW_BYTES as u64).max(from);
        let read = file.read_at(&mut buffer, start)?;
        if is_last_window && !buffer[..read].ends_with(b"\n") {
            return Err(io::Error::other("its last line is incomplete"));
        }
        if memchr::memmem::rfind(&buffer[..read], marker).is_some() {
            return Ok(());
        }
    }
    Err(io::Error::other("the turn's last record is missing"))
}

/// The failure for a transcript that cannot be resumed from.
pub fn missing(conversation: &Conversation, fault: &str) -> Failure {
    Reason::NativeStateMissing.because(format!(
        "the transcript of the {} conversation {} {fault}; rewind to an earlier turn, or fork only the session's files",
        conversation.harness, conversation.native_id
    ))
}

/// The failure for a transcript that was damaged during this turn. The copy in the head checkpoint is still intact.
pub(super) fn lost(kind: HarnessKind, cause: impl std::fmt::Display) -> Failure {
    let folder = layout::native_root(kind);
    Reason::NativeStateMissing.because(format!(
        "the turn is not in the transcript ({cause}); run it again, and keep the agent out of {}",
        folder.display()
    ))
}

pub(super) fn path(kind: HarnessKind, conversation: &Conversation) -> PathBuf {
    layout::native_root(kind).join(&conversation.transcript)
}

/// Opens a regular file. If the agent has replaced it with a symlink or a FIFO, this fails instead of following the
/// link or blocking.
pub(super) fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o644))?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a file")) }
}
