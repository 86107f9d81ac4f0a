//! `cairn diff`.

use std::ffi::OsString;
use std::fmt;

use cairn_client::Client;
use cairn_client::v1::diff_checkpoints_response::Item;
use cairn_client::v1::{ChangeType, DiffCheckpointsRequest, FileChange};
use console::{Style, style};

use super::{path_bytes, shown};
use crate::error::Result;
use crate::output::Output;
use crate::text;

#[derive(clap::Args)]
pub struct Diff {
    /// SESSION, SESSION@N, run:ID or salvage:RUN. Alone, it is compared with its parent
    #[arg(value_name = "REF")]
    first: String,
    /// The newer side, if the first is to be the older
    #[arg(value_name = "REF")]
    second: Option<String>,
    /// Compare only this file or folder
    #[arg(long)]
    path: Option<OsString>,
    /// List the changed files, with no patch
    #[arg(long, visible_alias = "stat")]
    summary: bool,
    /// Compare .git folders too
    #[arg(long)]
    include_git: bool,
}

impl Diff {
    /// What one turn changed.
    pub fn of_turn(reference: String) -> Self {
        Self { first: reference, second: None, path: None, summary: false, include_git: false }
    }

    pub async fn run(self, client: &Client, output: Output) -> Result {
        let (base, checkpoint) = match self.second {
            Some(second) => (self.first, second),
            None => (String::new(), self.first),
        };
        let (path, summary_only, include_git) = (path_bytes(self.path), self.summary, self.include_git);
        let request = DiffCheckpointsRequest { checkpoint, base, path, summary_only, include_git };
        let mut replies = client.checkpoints().diff_checkpoints(request).await?.into_inner();
        let (mut painter, mut tally, mut ignored) = (Painter::default(), Tally::default(), 0);
        while let Some(reply) = replies.message().await? {
            match &reply.item {
                _ if output.json => output.message(&reply)?,
                Some(Item::Change(change)) => {
                    tally.add(change);
                    ignored += i64::from(change.ignored);
                    if summary_only {
                        output.line(summary_line(change))?;
                    }
                }
                Some(Item::Patch(patch)) if output.stdout_is_terminal => {
                    output.data(painter.paint(patch).as_bytes())?
                }
                Some(Item::Patch(patch)) => output.data(patch)?,
                None => {}
            }
        }
        output.note(tally);
        if ignored > 0 {
            let files = text::count(ignored, "file");
            output.warn(&format!(
                "this includes {files} that git ignores; `cairn changes` and `cairn apply` leave those out"
            ));
        }
        Ok(())
    }
}

/// Counts changed files by what became of them.
#[derive(Default)]
pub struct Tally([i64; 5]);

impl Tally {
    pub fn add(&mut self, change: &FileChange) {
        self.0[change.r#type() as usize] += 1;
    }

    pub fn total(&self) -> i64 {
        self.0.iter().sum()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [_, added, modified, deleted, renamed] = self.0;
        write!(
            formatter,
            "{} changed: {added} added, {modified} modified, {deleted} deleted",
            text::count(self.total(), "file")
        )?;
        if renamed > 0 { write!(formatter, ", {renamed} renamed") } else { Ok(()) }
    }
}

pub fn summary_line(change: &FileChange) -> String {
    let letter = match change.r#type() {
        ChangeType::Added => style('A').green(),
        ChangeType::Deleted => style('D').red(),
        ChangeType::Renamed => style('R').cyan(),
        ChangeType::Modified | ChangeType::Unspecified => style('M').yellow(),
    };
    let moved = change.before.as_ref().filter(|before| before.path != change.path);
    format!(
        "{letter} {}{}",
        moved.map(|before| format!("{} → ", shown(&before.path))).unwrap_or_default(),
        shown(&change.path)
    )
}

/// Colours a patch for a terminal, and leaves binary data out.
#[derive(Default)]
pub struct Painter {
    unfinished_line: Vec<u8>,
    section: Section,
}

/// The part of one file's patch that a line is in.
#[derive(Default, PartialEq)]
enum Section {
    #[default]
    Heading,
    Hunks,
    Binary,
}

impl Painter {
    pub fn paint(&mut self, piece: &[u8]) -> String {
        let mut painted = String::new();
        for part in piece.split_inclusive(|byte| *byte == b'\n') {
            self.unfinished_line.extend_from_slice(part);
            if let Some(b'\n') = part.last() {
                let line = std::mem::take(&mut self.unfinished_line);
                painted.extend(self.paint_line(&String::from_utf8_lossy(&line[..line.len() - 1])));
            }
        }
        painted
    }

    fn paint_line(&mut self, line: &str) -> Option<String> {
        if line.starts_with("diff --git ") {
            self.section = Section::Heading;
        }
        let line_style = match self.section {
            Section::Binary => return None,
            Section::Heading if line == "GIT binary patch" => {
                self.section = Section::Binary;
                return Some(format!(
                    "{}\n",
                    style("(binary or very large; redirect the output to get its patch)").dim()
                ));
            }
            _ if line.starts_with("@@") => {
                self.section = Section::Hunks;
                Style::new().cyan()
            }
            Section::Heading => Style::new().bold(),
            Section::Hunks if line.starts_with('+') => Style::new().green(),
            Section::Hunks if line.starts_with('-') => Style::new().red(),
            Section::Hunks => Style::new(),
        };
        Some(format!("{}\n", line_style.apply_to(text::clean(line))))
    }
}
