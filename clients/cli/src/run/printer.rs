//! Where a turn is shown: on stdout and stderr, or above the input line of `chat`.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::error::Result;
use crate::output::Output;
use crate::text::Cleaner;

pub trait Printer {
    /// Prints more of the agent's text, which is cleaned if it is bound for a terminal.
    fn text(&mut self, text: &str) -> Result;
    /// Ends the line of text, if one is open.
    fn finish_line(&mut self) -> Result;
    /// Prints whole lines that are already clean.
    fn note(&mut self, lines: &str);
    /// Shows what the turn is doing, until that changes.
    fn activity(&mut self, activity: Option<&str>);
}

/// The agent's text goes to stdout, and all else to stderr.
pub struct Streams {
    output: Output,
    cleaner: Cleaner,
    spinner: Option<ProgressBar>,
    /// Whether the last line on stdout has no newline yet.
    mid_line: bool,
}

impl Streams {
    pub fn new(output: Output) -> Self {
        Self { output, cleaner: Cleaner::default(), spinner: None, mid_line: false }
    }
}

impl Printer for Streams {
    fn text(&mut self, text: &str) -> Result {
        let cleaned = self.output.stdout_is_terminal.then(|| self.cleaner.clean(text));
        let text = cleaned.as_deref().unwrap_or(text);
        if text.is_empty() {
            return Ok(());
        }
        self.spinner = None;
        self.mid_line = !text.ends_with('\n');
        self.output.data(text.as_bytes())
    }

    fn finish_line(&mut self) -> Result {
        if self.mid_line { self.text("\n") } else { Ok(()) }
    }

    fn note(&mut self, lines: &str) {
        self.spinner = None;
        if self.mid_line && self.output.stdout_is_terminal && self.output.stderr_is_terminal {
            self.mid_line = false;
            self.output.note("");
        }
        self.output.note(lines);
    }

    /// It takes the last line of a terminal, while nothing else is using that line.
    fn activity(&mut self, activity: Option<&str>) {
        let can_show = self.output.stderr_is_terminal && !self.output.json && !self.mid_line;
        self.spinner.take_if(|spinner| Some(&*spinner.message()) != activity);
        if let Some(activity) = activity.filter(|_| can_show && self.spinner.is_none()) {
            let template = ProgressStyle::with_template("{spinner:.cyan} {msg:.dim} {elapsed:.dim}");
            let spinner = ProgressBar::new_spinner()
                .with_style(template.unwrap_or_else(|_| ProgressStyle::default_spinner()))
                .with_message(activity.to_owned())
                .with_finish(ProgressFinish::AndClear);
            spinner.enable_steady_tick(Duration::from_millis(100));
            self.spinner = Some(spinner);
        }
    }
}
