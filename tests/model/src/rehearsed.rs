//! The scripts in `rehearsed.txt`. Each follows its prompt, which is marked `>`. A line that begins with `|` continues the
//! directive above it.

use std::sync::LazyLock;

/// A continued line is joined with a carriage return, which keeps it apart from the next directive.
static SCRIPTS: LazyLock<Vec<Vec<String>>> = LazyLock::new(|| {
    let text = include_str!("../rehearsed.txt").replace("\n| ", "\r").replace("\n|", "\r");
    text.split("\n> ").skip(1).map(|script| script.split('\n').map(|line| line.replace('\r', "\n")).collect()).collect()
});

/// The directives for a prompt that begins as a rehearsed one does.
pub fn script(prompt: &str) -> Option<Vec<&'static str>> {
    let found = SCRIPTS.iter().find(|lines| prompt.starts_with(&lines[0]))?;
    Some(found[1..].iter().map(String::as_str).collect())
}
