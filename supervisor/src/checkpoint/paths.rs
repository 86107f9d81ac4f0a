//! Tells the three roots apart, and shows paths in error messages.

use cairn_shared::format::Chunking;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RootKind {
    Workspace,
    Home,
    /// The harness's transcripts.
    Native,
}

impl RootKind {
    pub fn chunking(self) -> Chunking {
        if self == Self::Native { Chunking::TRANSCRIPTS } else { Chunking::FILES }
    }
}

/// A path as text for an error message, shortened if it is long.
pub fn shown(path: &[u8]) -> String {
    let mut text = String::from_utf8_lossy(path).into_owned();
    if cairn_shared::limits::truncate(&mut text, 200) {
        text.push('…');
    }
    text
}
