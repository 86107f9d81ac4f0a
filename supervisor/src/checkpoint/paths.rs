//! Tells the three roots apart, and shows paths in error messages.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RootKind {
    Workspace,
    Home,
    /// The harness's transcripts.
    Native,
}

/// A path as text for an error message, shortened if it is long.
pub fn shown(path: &[u8]) -> String {
    let mut text = String::from_utf8_lossy(path).into_owned();
    if cairn_shared::limits::truncate(&mut text, 200) {
        text.push('…');
    }
    text
}
