//! What `chat` shows around the input line. The conversation scrolls by above it, in the terminal's own history.
//!
//! The chat writes here, and the editor's thread paints it.

use std::borrow::Cow;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cairn_client::v1::Request;
use cairn_shared::sync::lock;
use console::{Style, Term, measure_text_width};
use reedline::{ExternalOutput, Highlighter, Prompt, PromptEditMode, PromptHistorySearch, StyledText};

use crate::error::Result;
use crate::requests::describe;
use crate::run::Printer;
use crate::run::tools::{fit, paint};
use crate::text::{self, Cleaner};

/// With this many lines unpainted, the chat stops reading events until the terminal has caught up.
const MAX_WAITING_LINES: usize = 1000;
const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];
pub const FRAME_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct Pane(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    /// Finished lines that are not painted yet.
    lines: Vec<String>,
    /// The line of the agent's text that is still growing.
    unfinished: String,
    cleaner: Cleaner,
    /// What the turn is doing, and since when.
    activity: Option<(String, Instant)>,
    /// Replaces the activity while a request waits for the person.
    question: Option<Request>,
    /// Whether the input line holds anything.
    is_typing: bool,
    /// The name of the request that was on the screen when the typing began.
    typing_for: Option<String>,
}

impl Pane {
    pub fn has_room(&self) -> bool {
        lock(&self.0).lines.len() < MAX_WAITING_LINES
    }

    pub fn take_lines(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.0).lines)
    }

    pub fn ask(&self, question: Option<&Request>) {
        lock(&self.0).question = question.cloned();
    }

    /// The request that the line just entered was meant to answer, if any.
    pub fn typed_for(&self) -> Option<String> {
        lock(&self.0).typing_for.clone()
    }
}

/// It colours nothing. Reedline calls it before it paints the prompt, which is how the pane learns of typing.
impl Highlighter for Pane {
    fn highlight(&self, line: &str, _: usize) -> StyledText {
        lock(&self.0).is_typing = !line.is_empty();
        StyledText { buffer: vec![(Default::default(), line.to_owned())] }
    }
}

impl Printer for Pane {
    fn text(&mut self, text: &str) -> Result {
        let (contents, columns) = (&mut *lock(&self.0), usize::from(Term::stderr().size().1));
        for word in contents.cleaner.clean(text).split_inclusive([' ', '\n']) {
            contents.unfinished += word.trim_end_matches('\n');
            // Wraps between words, which the terminal would not. A word that is wider than a line is left to it.
            if measure_text_width(contents.unfinished.trim_end()) >= columns
                && let Some(space) = contents.unfinished.trim_end().rfind(' ')
            {
                let last_word = contents.unfinished.split_off(space + 1);
                contents.lines.push(std::mem::replace(&mut contents.unfinished, last_word).trim_end().to_owned());
            }
            if word.ends_with('\n') || contents.unfinished.len() > 16 * columns {
                contents.lines.push(std::mem::take(&mut contents.unfinished));
            }
        }
        Ok(())
    }

    fn finish_line(&mut self) -> Result {
        let contents = &mut *lock(&self.0);
        contents.lines.extend(Some(std::mem::take(&mut contents.unfinished)).filter(|line| !line.is_empty()));
        Ok(())
    }

    fn note(&mut self, lines: &str) {
        let _ = self.finish_line();
        lock(&self.0).lines.extend(lines.split('\n').map(str::to_owned));
    }

    fn activity(&mut self, activity: Option<&str>) {
        let shown = &mut lock(&self.0).activity;
        if shown.as_ref().map(|(shown, _)| &**shown) != activity {
            *shown = activity.map(|activity| (activity.to_owned(), Instant::now()));
        }
    }
}

impl ExternalOutput for Pane {
    fn drain(&mut self) -> io::Result<Vec<String>> {
        Ok(self.take_lines())
    }
}

/// Without a pane, it is the bare prompt that stays in the history once a line is entered.
pub struct InputPrompt(pub Option<Pane>);

impl Prompt for InputPrompt {
    fn render_prompt_left(&self) -> Cow<'_, str> {
        let Some(mut contents) = self.0.as_ref().map(|pane| lock(&pane.0)) else { return "\n".into() };
        if !contents.is_typing {
            contents.typing_for = contents.question.as_ref().map(|request| request.name.clone());
        }
        let activity = contents.activity.as_ref().map(|(activity, since)| {
            let frame = SPINNER[(since.elapsed().as_millis() / FRAME_TIME.as_millis()) as usize % SPINNER.len()];
            let time = humantime::format_duration(Duration::from_secs(since.elapsed().as_secs()));
            paint(Style::new().dim(), &fit(&format!("{frame} {activity} {time} · type to steer · Esc stops it"), ""))
        });
        let unfinished = Some(contents.unfinished.clone()).filter(|line| !line.is_empty());
        let status = contents.question.as_ref().map(describe::prompt).or(activity);
        let lines = unfinished.into_iter().chain([String::new()]).chain(status);
        lines.map(|line| line + "\n").collect::<String>().into()
    }

    fn render_prompt_right(&self) -> Cow<'_, str> {
        "".into()
    }

    fn render_prompt_indicator(&self, _: PromptEditMode) -> Cow<'_, str> {
        "› ".into()
    }

    fn render_prompt_multiline_indicator(&self) -> Cow<'_, str> {
        "  ".into()
    }

    fn render_prompt_history_search_indicator(&self, search: PromptHistorySearch) -> Cow<'_, str> {
        format!("search {} › ", text::one_line(&search.term)).into()
    }

    fn get_prompt_color(&self) -> reedline::Color {
        reedline::Color::Default
    }
}
