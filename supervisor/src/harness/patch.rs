//! Shows an edit as a unified diff, for a person to read before or after it is made.

use std::time::Duration;

use cairn_shared::limits::REQUEST_TEXT_BYTES;
use similar::TextDiff;

use crate::layout;

/// After this long, the diff is finished roughly. It runs on the supervisor's only async thread.
const DIFF_TIMEOUT: Duration = Duration::from_millis(50);

/// Replacing `old` with `new` somewhere in a file. The line numbers count from the start of those texts.
pub fn of_replacement(path: &str, old: &str, new: &str) -> String {
    // One byte over the limit, so that the patch is marked as cut.
    let [old, new] = [old, new].map(|text| &text[..text.ceil_char_boundary(text.len().min(REQUEST_TEXT_BYTES + 1))]);
    let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(old, new);
    with_heading(path, path, &diff.unified_diff().missing_newline_hint(false).to_string())
}

pub fn with_heading(old_path: &str, new_path: &str, hunks: &str) -> String {
    let [old_path, new_path] = [old_path, new_path].map(|path| {
        path.strip_prefix(layout::WORKSPACE).and_then(|rest| rest.strip_prefix('/')).unwrap_or(path).escape_debug()
    });
    format!("--- {old_path}\n+++ {new_path}\n{}\n", hunks.trim_end_matches('\n'))
}
