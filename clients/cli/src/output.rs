//! All of the commands' printing. Data goes to stdout, and progress, hints and errors go to stderr.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use cairn_client::v1::{DESCRIPTOR, RunError};
use cairn_shared::{Failure, Reason};
use console::{measure_text_width, style};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::{remedy, text};

static API: LazyLock<Option<DescriptorPool>> = LazyLock::new(|| DescriptorPool::decode(DESCRIPTOR).ok());

/// These methods do not remove terminal control sequences, unless they say so. Pass anything that an agent wrote
/// through [`text::clean`] first.
#[derive(Clone, Copy)]
pub struct Output {
    /// Print one JSON object per line, instead of text for people.
    pub json: bool,
    pub stdout_is_terminal: bool,
    pub stderr_is_terminal: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, stdout_is_terminal: io::stdout().is_terminal(), stderr_is_terminal: io::stderr().is_terminal() }
    }

    /// Writes to stdout, and flushes it.
    pub fn data(&self, bytes: &[u8]) -> Result {
        let mut stdout = io::stdout().lock();
        stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => Error::PipeClosed,
            _ => Reason::FileError.because(format!("cannot write to stdout: {error}")).into(),
        })
    }

    pub fn line(&self, line: impl Display) -> Result {
        self.data(format!("{line}\n").as_bytes())
    }

    /// Prints progress or a hint to stderr, except with `--json`. A failed write is ignored.
    pub fn note(&self, line: impl Display) {
        if !self.json {
            let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
        }
    }

    /// A note that a person should not miss.
    pub fn warn(&self, warning: &str) {
        self.note(style(warning).for_stderr().yellow());
    }

    /// A note that says what was done, and then what the person may want to do next.
    pub fn succeeded(&self, done: &str, next: &str) {
        self.note(style(format!("✓ {done}")).for_stderr().green());
        self.suggest(next);
    }

    pub fn suggest(&self, next: &str) {
        self.note(format_args!("{} {next}", style("next:").for_stderr().cyan()));
    }

    pub fn error(&self, error: &RunError) {
        let _ = io::stderr().write_all(format!("{}\n", self.describe_error(error)).as_bytes());
    }

    /// An error with the command that may help. It cleans the message, which may quote an agent.
    pub fn describe_error(&self, RunError { reason, message }: &RunError) -> String {
        let hint = remedy::hint(reason);
        if self.json {
            let message = hint.map_or_else(|| message.clone(), |hint| format!("{message}; {hint}"));
            let error = serde_json::json!({ "error": { "reason": reason, "message": message } });
            return text::escape_json(&error.to_string());
        }
        let reason = style(format!("({})", text::one_line(reason))).for_stderr().dim();
        let hint = hint.map(|hint| format!("\n{} {hint}", style("hint:").for_stderr().cyan())).unwrap_or_default();
        format!("{} {} {reason}{hint}", style("error:").for_stderr().red().bold(), text::clean(message).trim_end())
    }

    /// Whether a person is there to read a question and to type its answer.
    pub fn can_ask(&self) -> bool {
        !self.json && self.stderr_is_terminal && io::stdin().is_terminal()
    }

    /// One line of JSON, with the API's field names and with every field present.
    pub fn message<M: prost::Name>(&self, message: &M) -> Result {
        let descriptor = API.as_ref().and_then(|pool| pool.get_message_by_name(&M::full_name()));
        let descriptor = descriptor.ok_or_else(|| Failure::internal(format!("{} is not in the API", M::NAME)))?;
        let message = DynamicMessage::decode(descriptor, &message.encode_to_vec()[..]).map_err(Failure::internal)?;
        let options = SerializeOptions::new()
            .use_proto_field_name(true)
            .skip_default_fields(false)
            .stringify_64_bit_integers(false);
        let mut serializer = serde_json::Serializer::new(Vec::new());
        message.serialize_with_options(&mut serializer, &options).map_err(Failure::internal)?;
        self.line(text::escape_json(&String::from_utf8_lossy(&serializer.into_inner())))
    }

    /// One line of JSON, for what is not a message of the API.
    pub fn value(&self, value: &impl Serialize) -> Result {
        self.line(text::escape_json(&serde_json::to_string(value).map_err(Failure::internal)?))
    }

    /// Reports that a change was made: as `message` on stdout with `--json`, or else as `sentence` on stderr.
    pub fn done(&self, message: &impl prost::Name, sentence: impl Display) -> Result {
        self.note(sentence);
        if self.json { self.message(message) } else { Ok(()) }
    }

    /// A line of JSON for each item, or else a table. `if_empty` tells a person why there is none.
    pub fn list<M: prost::Name, const N: usize>(
        &self,
        items: &[M],
        if_empty: &str,
        headings: [&str; N],
        row: impl Fn(&M) -> [String; N],
    ) -> Result {
        if self.json {
            return items.iter().try_for_each(|item| self.message(item));
        }
        self.table(if_empty, headings, items.iter().map(row).collect())
    }

    /// Prints aligned columns. On a terminal, the last column is cut to fit the width.
    pub fn table<const N: usize>(&self, if_empty: &str, headings: [&str; N], rows: Vec<[String; N]>) -> Result {
        if rows.is_empty() {
            self.note(if_empty);
            return Ok(());
        }
        let headings = headings.map(|heading| style(heading).dim().to_string());
        let rows = || std::iter::once(&headings).chain(&rows);
        let width = |column: usize| rows().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
        let widths: [usize; N] = std::array::from_fn(width);
        let screen = console::Term::stdout().size_checked().map(|(_, columns)| usize::from(columns));
        let before_last: usize = widths.iter().take(N - 1).map(|width| width + 2).sum();
        let room = screen.map_or(usize::MAX, |screen| screen.saturating_sub(before_last).max(20));
        rows().try_for_each(|row| {
            let padded = |(cell, width): (&String, &usize)| {
                console::pad_str(cell, width + 2, console::Alignment::Left, None).into_owned()
            };
            let line: String = row.iter().zip(&widths).take(N - 1).map(padded).collect();
            self.line((line + &text::cut(&row[N - 1], room)).trim_end())
        })
    }

    /// Labelled values, one under the other. Empty values are left out.
    pub fn fields(&self, fields: &[(&str, String)]) -> Result {
        let shown = || fields.iter().filter(|(_, value)| !value.is_empty());
        let width = shown().map(|(label, _)| label.len() + 2).max().unwrap_or(0);
        shown().try_for_each(|(label, value)| {
            let value = value.trim_end().replace('\n', &format!("\n{:width$}", ""));
            self.line(format_args!("{}{value}", style(format!("{label:width$}")).dim()))
        })
    }

    /// Like `progress`, for work of unknown length.
    pub fn spinner(&self, label: &str) -> ProgressBar {
        let spinner = if self.json { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
        spinner.enable_steady_tick(Duration::from_millis(100));
        spinner.with_message(label.to_owned()).with_finish(ProgressFinish::AndClear)
    }

    /// A bar on stderr that counts bytes. It shows only on a terminal, and is erased when it is dropped.
    pub fn progress(&self, label: &str, total_bytes: u64) -> ProgressBar {
        if self.json {
            return ProgressBar::hidden();
        }
        let template = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
        ProgressBar::new(total_bytes)
            .with_style(template.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_message(label.to_owned())
            .with_finish(ProgressFinish::AndClear)
    }
}
