//! Reads a conversation and decides what the model does next, whichever API asked.

use std::str::FromStr;

use serde_json::Value;

/// How the notes begin that the CLIs themselves send as the user.
const HARNESS_NOTES: &[&str] = &[
    "<system-reminder",
    "<environment_context",
    "<user_instructions",
    "<turn_aborted",
    "<image",
    "</image",
    "# AGENTS.md instructions",
    "[Request interrupted",
    "[Image ",
    "[Image:",
];

const PIECE_CHARS: usize = 16;

#[derive(Default)]
pub struct Conversation {
    earlier: Vec<String>,
    prompt: Option<String>,
    images: usize,
    tool_outputs: Vec<String>,
}

pub enum Action {
    Shell(String),
    Tool { name: String, input: Value },
    Answer { reasoning: Option<String>, text: String },
}

/// A response, whole and as server-sent events.
pub struct Reply {
    pub whole: Value,
    pub events: Vec<Event>,
}

pub enum Event {
    /// Carries a piece of the answer's text.
    Piece(Value),
    Other(Value),
}

impl Conversation {
    /// Every text is a prompt of its own, since Claude Code joins unanswered prompts into one message.
    pub fn add_user_message(&mut self, content: &Value) {
        if let Some(text) = content.as_str() {
            self.add_prompt(text, 0);
        }
        let is_image = |part: &&Value| part["type"] == "image" || part["type"] == "input_image";
        for part in items(content) {
            if part["type"] == "tool_result" {
                self.add_tool_output(&part["content"]);
            } else if let Some(text) = part["text"].as_str() {
                self.add_prompt(text, items(content).filter(is_image).count());
            }
        }
    }

    fn add_prompt(&mut self, text: &str, images: usize) {
        let text = text.trim();
        if !HARNESS_NOTES.iter().any(|note| text.starts_with(note)) {
            self.earlier.extend(self.prompt.replace(text.to_owned()));
            self.images = images;
            self.tool_outputs.clear();
        }
    }

    pub fn add_tool_output(&mut self, content: &Value) {
        let texts: Vec<&str> =
            items(content).filter_map(|part| part["text"].as_str()).chain(content.as_str()).collect();
        self.tool_outputs.push(texts.join("\n"));
    }

    pub fn prompt(&self) -> &str {
        self.prompt.as_deref().unwrap_or_default()
    }

    fn directives(&self) -> impl Iterator<Item = (&str, &str)> {
        self.prompt().lines().filter_map(|line| line.split_once(':')).map(|(name, rest)| (name, rest.trim_start()))
    }

    pub fn directive(&self, wanted: &str) -> Option<&str> {
        self.directives().find(|(name, _)| *name == wanted).map(|(_, argument)| argument)
    }

    /// The word at `index` of a directive's argument, if the directive is there.
    pub fn number<T: FromStr>(&self, name: &str, index: usize) -> Result<Option<T>, String> {
        let parse = |argument: &str| {
            let number = argument.split_whitespace().nth(index).and_then(|word| word.parse().ok());
            number.ok_or_else(|| format!("`{name}: {argument}` lacks a number"))
        };
        self.directive(name).map(parse).transpose()
    }

    pub fn next_action(&self) -> Result<Action, String> {
        let mut calls = self.directives().filter(|(name, _)| matches!(*name, "RUN" | "TOOL"));
        Ok(match calls.nth(self.tool_outputs.len()) {
            Some(("RUN", command)) => Action::Shell(command.to_owned()),
            Some((_, call)) => {
                let (name, input) = call.split_once(' ').unwrap_or((call, "{}"));
                let input = serde_json::from_str(input).map_err(|error| format!("`TOOL: {call}`: {error}"))?;
                Action::Tool { name: name.to_owned(), input }
            }
            None => Action::Answer { reasoning: self.directive("THINK").map(str::to_owned), text: self.answer() },
        })
    }

    fn answer(&self) -> String {
        let output = (!self.tool_outputs.is_empty()).then(|| format!("OUTPUT: {}", self.tool_outputs.join("\n")));
        let memory = self.prompt().contains("RECALL").then(|| {
            let quoted: Vec<String> = self.earlier.iter().map(|text| Value::from(text.as_str()).to_string()).collect();
            format!("RECALLED: [{}]", quoted.join(", "))
        });
        if let Some(text) = self.directive("SAY") {
            text.to_owned()
        } else if let Some(report) = output.into_iter().chain(memory).reduce(|first, last| first + "\n" + &last) {
            report
        } else if self.images > 0 {
            format!("ECHO: {} [images: {}]", self.prompt(), self.images)
        } else {
            format!("ECHO: {}", self.prompt())
        }
    }
}

/// Text as a model would stream it. Even a short one comes in two pieces, so that it can be held halfway.
pub fn pieces(text: &str) -> Vec<String> {
    let chars: Vec<char> = text.chars().collect();
    chars.chunks(chars.len().div_ceil(2).clamp(1, PIECE_CHARS)).map(String::from_iter).collect()
}

/// Empty for anything but an array.
pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn fresh_id(prefix: &str) -> String {
    format!("{prefix}_{}", uuid::Uuid::new_v4().simple())
}
