//! Reads a conversation and decides what the model does next, whichever API asked.

use std::str::FromStr;

use serde_json::{Value, json};

use crate::rehearsed;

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
    "[Your previous response",
    "Output token limit hit",
    "Another language model started",
];

/// What each CLI says when it asks for a summary of the conversation.
const COMPACTION_REQUESTS: [&str; 2] =
    ["create a detailed summary of the conversation", "CONTEXT CHECKPOINT COMPACTION"];
/// How Claude Code introduces a steer.
const STEER_PREFACE: &str = "The user sent a new message while you were working:\n";
const CALLS: [&str; 7] = ["RUN", "TOOL", "WRITE", "ASK", "PLAN", "TODO", "SPAWN"];

const PIECE_CHARS: usize = 16;

#[derive(Default)]
pub struct Conversation {
    earlier: Vec<String>,
    prompt: Option<String>,
    images: usize,
    tool_outputs: Vec<String>,
    heard: Vec<String>,
    /// What the model has said since the prompt.
    said: String,
}

pub struct Call {
    pub name: String,
    pub input: Value,
}

/// Turns a directive and its argument into the calls that an API's harness needs for it, each in a reply of its own.
pub type Translate = fn(request: &Value, directive: &str, argument: &str) -> Vec<Call>;

pub enum Action {
    Calls(Vec<Call>),
    Answer { reasoning: Option<String>, text: String, ending: Option<Ending> },
}

/// The odd ways in which a reply can end. `END:` takes these names in snake case.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// Half of the answer, up to the limit on length. The next reply has the rest.
    MaxTokens,
    /// Half, and then a content filter stops it.
    Filter,
    /// Half, and then an event that says the server is overloaded.
    Overloaded,
    /// Half, and then the stream just ends.
    Cut,
    /// An ordinary ending, with no text.
    Empty,
    /// All of it, with a reason that no client knows.
    Unknown,
}

impl FromStr for Ending {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        Ok(match name {
            "max_tokens" => Self::MaxTokens,
            "filter" => Self::Filter,
            "overloaded" => Self::Overloaded,
            "cut" => Self::Cut,
            "empty" => Self::Empty,
            "unknown" => Self::Unknown,
            _ => return Err(()),
        })
    }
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

    pub fn add_prompt(&mut self, text: &str, images: usize) {
        let text = text.trim();
        if let Some(note) = text.strip_prefix("<cairn_note>").and_then(|rest| rest.split_once("</cairn_note>")) {
            // Codex proposes a plan as text, so the verdict stands in for a tool's result.
            if note.0.starts_with("The plan is") { &mut self.tool_outputs } else { &mut self.heard }
                .push(note.0.to_owned());
        } else if text.starts_with("PS:") {
            self.heard.push(text.to_owned());
        } else if !HARNESS_NOTES.iter().any(|note| text.starts_with(note)) {
            self.earlier.extend(self.prompt.replace(text.to_owned()));
            (self.images, self.tool_outputs, self.heard, self.said) = (images, Vec::new(), Vec::new(), String::new());
        }
    }

    /// Reads the steers in a message that Claude Code sent as the system.
    pub fn add_system_message(&mut self, content: &Value) {
        for steer in texts(content).flat_map(|text| text.split(STEER_PREFACE).skip(1)) {
            self.add_prompt(steer.split("\n\n").next().unwrap_or(steer), 0);
        }
    }

    pub fn add_assistant_message(&mut self, content: &Value) {
        self.said.extend(texts(content));
    }

    pub fn add_tool_output(&mut self, content: &Value) {
        self.tool_outputs.push(texts(content).collect::<Vec<_>>().join("\n"));
    }

    pub fn prompt(&self) -> &str {
        self.prompt.as_deref().unwrap_or_default()
    }

    fn directives(&self) -> impl Iterator<Item = (&str, &str)> {
        let lines = rehearsed::script(self.prompt()).unwrap_or_else(|| self.prompt().lines().collect());
        lines.into_iter().filter_map(|line| line.split_once(':')).map(|(name, rest)| (name, rest.trim_start()))
    }

    pub fn directive(&self, wanted: &str) -> Option<&str> {
        self.directives().find(|(name, _)| *name == wanted).map(|(_, argument)| argument)
    }

    /// The word at `index` of a directive's argument, if the directive is there.
    pub fn word<T: FromStr>(&self, name: &str, index: usize) -> Result<Option<T>, String> {
        let parse = |argument: &str| {
            let word = argument.split_whitespace().nth(index).and_then(|word| word.parse().ok());
            word.ok_or_else(|| format!("`{name}: {argument}` lacks a value"))
        };
        self.directive(name).map(parse).transpose()
    }

    /// The calls that come next, or none if it is time to answer.
    pub fn next_calls(&self, request: &Value, translate: Translate) -> Result<Vec<Call>, String> {
        let mut replies: Vec<Vec<Call>> = Vec::new();
        for (name, argument) in self.directives() {
            let joined = argument.split_once(": ").filter(|_| name == "ALSO");
            let calls = match joined.unwrap_or((name, argument)) {
                ("TOOL", call) => {
                    let (name, input) = call.split_once(' ').unwrap_or((call, "{}"));
                    let input = serde_json::from_str(input).map_err(|error| format!("`TOOL: {call}`: {error}"))?;
                    vec![Call { name: name.to_owned(), input }]
                }
                (name, argument) if CALLS.contains(&name) => translate(request, name, argument),
                _ => continue,
            };
            match replies.last_mut().filter(|_| joined.is_some()) {
                Some(reply) => reply.extend(calls),
                None => replies.extend(calls.into_iter().map(|call| vec![call])),
            }
        }
        let mut made = 0;
        let is_to_come = |reply: &Vec<Call>| {
            made += reply.len();
            made > self.tool_outputs.len()
        };
        Ok(replies.into_iter().find(is_to_come).unwrap_or_default())
    }

    pub fn final_answer(&self, ending: Option<Ending>) -> Action {
        let whole = self.answer();
        let is_continued = self.directive("END").is_some_and(|how| how.starts_with("max_tokens"));
        let rest = whole.strip_prefix(&self.said).filter(|_| is_continued).unwrap_or(&whole);
        let text = match ending {
            None | Some(Ending::Unknown) => rest,
            Some(Ending::Empty) => "",
            Some(_) => &rest[..rest.ceil_char_boundary(rest.len() / 2)],
        };
        Action::Answer { reasoning: self.directive("THINK").map(str::to_owned), text: text.to_owned(), ending }
    }

    fn answer(&self) -> String {
        let output = (!self.tool_outputs.is_empty()).then(|| format!("OUTPUT: {}", self.tool_outputs.join("\n")));
        let memory = self.prompt().contains("RECALL").then(|| format!("RECALLED: {}", as_json(&self.earlier)));
        let heard = (!self.heard.is_empty()).then(|| format!("HEARD: {}", as_json(&self.heard)));
        if COMPACTION_REQUESTS.iter().any(|request| self.prompt().contains(request)) {
            "<summary>SUMMARY</summary>".to_owned()
        } else if let Some(text) = self.directive("SAY") {
            text.to_owned()
        } else if let Some(report) =
            output.into_iter().chain(memory).chain(heard).reduce(|first, last| first + "\n" + &last)
        {
            report
        } else if self.images > 0 {
            format!("ECHO: {} [images: {}]", self.prompt(), self.images)
        } else {
            format!("ECHO: {}", self.prompt())
        }
    }
}

fn as_json(texts: &[String]) -> String {
    format!("[{}]", texts.iter().map(|text| Value::from(text.as_str()).to_string()).collect::<Vec<_>>().join(", "))
}

/// The texts of a message's content, which is a string or a list of parts.
fn texts(content: &Value) -> impl Iterator<Item = &str> {
    items(content).filter_map(|part| part["text"].as_str()).chain(content.as_str())
}

/// The parts of `question; choice; choice`, as both harnesses' tools take them.
pub fn question(argument: &str) -> Value {
    let mut parts = argument.split("; ");
    let question = parts.next();
    let options: Vec<Value> =
        parts.map(|label| json!({ "label": label, "description": format!("Choose {label}") })).collect();
    json!({ "question": question, "header": "Question", "options": options })
}

/// The items of `item; item`, each with its status.
pub fn checklist(argument: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut next = "in_progress";
    argument.split("; ").map(move |item| match item.strip_prefix('+') {
        Some(done) => (done, "completed"),
        None => (item, std::mem::replace(&mut next, "pending")),
    })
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
