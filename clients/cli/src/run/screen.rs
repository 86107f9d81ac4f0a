//! Shows a turn as it happens.

use std::time::Duration;

use cairn_client::v1::event::Kind;
use cairn_client::v1::{Event, HostRefused, Phase, Run, RunState, Status, Text, ToolCall, ToolResult};
use console::{Style, Term};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use super::show;
use crate::error::{Error, Result};
use crate::output::Output;
use crate::text::{self, Cleaner};

/// The keys of a tool call's input that best summarise the call, in order of preference.
const SUMMARY_KEYS: &[&str] = &["command", "cmd", "file_path", "pattern", "path", "url", "query", "description"];
/// The width to which a tool's call or result is cut when stderr is not a terminal.
const LOG_COLUMNS: usize = 200;

#[derive(clap::Args, Clone, Copy)]
pub struct Detail {
    /// Print only the final answer, and errors
    #[arg(long, short, conflicts_with = "verbose")]
    quiet: bool,
    /// Also show each phase, the agent's reasoning, and tool calls in full
    #[arg(long, short)]
    verbose: bool,
}

pub struct Screen {
    output: Output,
    detail: Detail,
    only_the_answer: bool,
    agent: String,
    phase: Phase,
    spinner: Option<ProgressBar>,
    cleaner: Cleaner,
    /// The id of the message whose text was last printed to stdout.
    message: Option<String>,
    /// Whether the last line on stdout has no newline yet.
    mid_line: bool,
    /// Reasoning that does not yet make a whole line.
    reasoning: String,
}

impl Screen {
    pub fn new(output: Output, detail: Detail) -> Self {
        Self {
            output,
            detail,
            only_the_answer: detail.quiet,
            agent: String::new(),
            phase: Phase::Queued,
            spinner: None,
            cleaner: Cleaner::default(),
            message: None,
            mid_line: false,
            reasoning: String::new(),
        }
    }

    pub fn print_only_the_answer(&mut self) {
        self.only_the_answer = true;
    }

    pub fn begin(&mut self, run: &Run) {
        let [agent, session, id] = [&run.agent, &run.session, &run.name].map(|name| text::id(name));
        self.agent = agent.to_owned();
        self.note(Style::new().dim(), &format!("{agent} · session {session} · run {id}"));
        self.spin();
    }

    pub fn show(&mut self, event: &Event) -> Result {
        if self.output.json {
            return self.output.message(event);
        }
        if !matches!(event.kind, Some(Kind::Reasoning(_))) {
            self.finish_reasoning();
        }
        match &event.kind {
            Some(Kind::Text(piece)) if !self.only_the_answer => return self.text(piece),
            Some(Kind::Reasoning(piece)) if self.detail.verbose => self.reasoning(piece),
            Some(Kind::Status(status)) => self.status(status)?,
            Some(Kind::Discarded(discarded)) if self.message.as_ref() == Some(&discarded.message_id) => {
                self.finish_line()?;
                self.warn("the agent was cut off; its last message, above, is withdrawn");
            }
            Some(Kind::ToolCall(call)) => self.tool_call(call)?,
            Some(Kind::ToolResult(result)) => self.tool_result(result),
            Some(Kind::HostRefused(refusal)) => self.host_refused(refusal),
            _ => {}
        }
        self.spin();
        Ok(())
    }

    pub fn end(&mut self, run: &Run) -> Result {
        let printed = self.finish_line().and_then(|()| self.print_answer(run));
        self.spinner = None;
        if run.state() == RunState::Completed {
            show::remarks(run).iter().for_each(|remark| self.warn(remark));
            self.note(Style::new().green(), &format!("✓ {}", show::summary(run)));
            return printed;
        }
        match &run.error {
            Some(error) if run.state() == RunState::Failed => self.output.error(error),
            _ => self.warn("cancelled"),
        }
        self.warn(&show::continuation(run));
        Err(Error::Reported)
    }

    /// Shown even with `--quiet`.
    pub fn warn(&mut self, warning: &str) {
        self.print_to_stderr(Style::new().yellow(), warning);
    }

    fn note(&mut self, style: Style, note: &str) {
        if !self.detail.quiet {
            self.print_to_stderr(style, note);
        }
    }

    fn print_to_stderr(&mut self, style: Style, lines: &str) {
        self.spinner = None;
        if self.mid_line && self.output.stdout_is_terminal && self.output.stderr_is_terminal {
            self.mid_line = false;
            self.output.note("");
        }
        self.output.note(style.for_stderr().apply_to(text::clean(lines).trim_end_matches('\n')));
    }

    fn print_to_stdout(&mut self, text: &str) -> Result {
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
        if self.mid_line { self.print_to_stdout("\n") } else { Ok(()) }
    }

    fn print_answer(&mut self, run: &Run) -> Result {
        if self.output.json || run.state() != RunState::Completed {
            return Ok(());
        }
        if !run.structured_output.is_empty() {
            self.print_to_stdout(&run.structured_output)?;
        } else if self.only_the_answer {
            self.print_to_stdout(&run.answer)?;
            if run.answer_truncated {
                self.warn(&format!("the answer is cut short; `cairn watch {}` prints all of it", text::id(&run.name)));
            }
        }
        self.finish_line()
    }

    fn text(&mut self, piece: &Text) -> Result {
        if self.message.as_ref() != Some(&piece.message_id) {
            self.finish_line()?;
            self.message = Some(piece.message_id.clone());
        }
        self.print_to_stdout(&piece.delta)
    }

    fn reasoning(&mut self, piece: &Text) {
        self.reasoning += &piece.delta;
        if let Some(end) = self.reasoning.rfind('\n') {
            let lines: String = self.reasoning.drain(..=end).collect();
            self.note(Style::new().dim().italic(), &lines);
        }
    }

    fn finish_reasoning(&mut self) {
        let rest = std::mem::take(&mut self.reasoning);
        if !rest.is_empty() {
            self.note(Style::new().dim().italic(), &rest);
        }
    }

    fn status(&mut self, status: &Status) -> Result {
        if status.phase() != self.phase {
            self.phase = status.phase();
            self.spinner = None;
            self.finish_line()?;
            if self.detail.verbose {
                self.note(Style::new().dim(), activity(self.phase));
            }
        }
        if !status.message.is_empty() {
            self.note(Style::new().dim(), &status.message);
        }
        Ok(())
    }

    fn tool_call(&mut self, call: &ToolCall) -> Result {
        self.finish_line()?;
        let tool = text::one_line(&call.tool);
        let line = if self.detail.verbose {
            format!("● {tool} {}", call.input)
        } else {
            fit(&format!("● {tool} {}", text::one_line(&summarize_input(&call.input))), "")
        };
        self.note(Style::new().cyan(), &line);
        Ok(())
    }

    fn tool_result(&mut self, result: &ToolResult) {
        let style = if result.is_error { Style::new().red() } else { Style::new().dim() };
        let mut lines = result.output.trim().lines();
        let Some(first) = lines.next().or(result.is_error.then_some("failed")) else { return };
        if self.detail.verbose {
            let rest: String = lines.map(|line| format!("\n    {line}")).collect();
            return self.note(style, &format!("  └ {first}{rest}"));
        }
        let more = match lines.count() {
            0 => String::new(),
            1 => " (+1 line)".to_owned(),
            more => format!(" (+{more} lines)"),
        };
        self.note(style, &fit(&format!("  └ {}", text::one_line(first)), &more));
    }

    fn host_refused(&mut self, refusal: &HostRefused) {
        let HostRefused { message, remedy, .. } = refusal;
        self.warn(&text::one_line(&format!("blocked: {message}")));
        if !remedy.is_empty() {
            self.warn(&format!("  to allow it, put this under [agents.{}]:\n    {remedy}", self.agent));
        }
    }

    /// Shows the phase on the last line of a terminal, while nothing else is using that line.
    fn spin(&mut self) {
        let is_wanted = self.output.stderr_is_terminal && !self.output.json && !self.detail.quiet;
        if is_wanted && !self.mid_line && self.spinner.is_none() {
            let template = ProgressStyle::with_template("{spinner:.cyan} {msg:.dim} {elapsed:.dim}");
            let spinner = ProgressBar::new_spinner()
                .with_style(template.unwrap_or_else(|_| ProgressStyle::default_spinner()))
                .with_message(activity(self.phase))
                .with_finish(ProgressFinish::AndClear);
            spinner.enable_steady_tick(Duration::from_millis(100));
            self.spinner = Some(spinner);
        }
    }
}

fn activity(phase: Phase) -> &'static str {
    match phase {
        Phase::Queued => "queued",
        Phase::Starting => "starting the sandbox",
        Phase::Restoring => "restoring the last checkpoint",
        Phase::Preparing => "preparing",
        Phase::Executing | Phase::Unspecified => "working",
        Phase::Capturing => "saving the checkpoint",
    }
}

/// The part of a tool's input that a person wants to see.
fn summarize_input(input: &str) -> String {
    let Ok(parsed) = serde_json::from_str::<Value>(input) else { return input.to_owned() };
    let changed: Vec<&str> =
        parsed["changes"].as_array().into_iter().flatten().filter_map(|change| change["path"].as_str()).collect();
    match SUMMARY_KEYS.iter().find_map(|key| parsed[key].as_str()).or(parsed.as_str()) {
        Some(summary) => unwrap_shell(summary).to_owned(),
        None if changed.is_empty() => input.to_owned(),
        None => changed.join(", "),
    }
}

/// Codex reports `ls -l` as `/bin/bash -c 'ls -l'`.
fn unwrap_shell(command: &str) -> &str {
    let Some(script) = ["/bin/bash -c ", "/bin/bash -lc "].iter().find_map(|shell| command.strip_prefix(shell)) else {
        return command;
    };
    let quoted = script.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
    quoted.filter(|inner| !inner.contains('\'')).unwrap_or(script)
}

/// `line` and then `ending`, with `line` cut so that both fit the width of stderr.
fn fit(line: &str, ending: &str) -> String {
    let columns = Term::stderr().size_checked().map_or(LOG_COLUMNS, |(_, columns)| columns.into());
    text::cut(line, columns.saturating_sub(ending.len()).max(20)).into_owned() + ending
}
