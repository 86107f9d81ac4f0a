//! HTML as readable text, with headings, lists and links marked as in Markdown.
//!
//! It works on tokens and builds no tree: a page of nested elements could otherwise overflow the coordinator's stack.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use cairn_shared::limits::{KIB, MIB};
use html5ever::tokenizer::states::RawKind;
use html5ever::tokenizer::{BufferQueue, Tag, TagKind, Token, TokenSink, TokenSinkResult, Tokenizer, TokenizerOpts};
use tokio_util::sync::CancellationToken;
use url::Url;

/// Bounds a conversion, since the tokenizer takes quadratic time on a tag with very many attributes.
const CONVERSION_TIMEOUT: Duration = Duration::from_secs(10);
/// Bounds the output, which can outgrow the page because relative links are made absolute.
const MAX_TEXT_BYTES: usize = 8 * MIB;
/// How much input is tokenized between checks of the limits.
const STEP_BYTES: usize = KIB;

struct Sink<'a>(RefCell<Writer<'a>>);

struct Writer<'a> {
    base: &'a Url,
    text: String,
    /// The element whose content is being left out, and how many of it are open.
    hidden: Option<(String, usize)>,
    link: Option<Url>,
    is_preformatted: bool,
}

pub fn to_text(mut html: &str, base: &Url, abandoned: &CancellationToken) -> Result<String, String> {
    let writer = Writer { base, text: String::new(), hidden: None, link: None, is_preformatted: false };
    let tokenizer = Tokenizer::new(Sink(RefCell::new(writer)), TokenizerOpts::default());
    let (input, started) = (BufferQueue::default(), Instant::now());
    while !html.is_empty() {
        let is_too_long = tokenizer.sink.0.borrow().text.len() > MAX_TEXT_BYTES;
        if is_too_long || started.elapsed() > CONVERSION_TIMEOUT || abandoned.is_cancelled() {
            return Err("the page is too large or complex to turn into text; download it with curl instead".to_owned());
        }
        let step;
        (step, html) = html.split_at(html.floor_char_boundary(STEP_BYTES));
        input.push_back(step.into());
        // `feed` stops early only to run a script or to change encoding, and the sink asks for neither.
        let _ = tokenizer.feed(&input);
    }
    tokenizer.end();
    Ok(tokenizer.sink.0.into_inner().text.trim().to_owned())
}

impl TokenSink for Sink<'_> {
    type Handle = ();

    fn process_token(&self, token: Token, _line: u64) -> TokenSinkResult<()> {
        let mut writer = self.0.borrow_mut();
        match token {
            Token::CharacterTokens(text) if writer.hidden.is_none() => writer.characters(&text),
            Token::TagToken(tag) => {
                writer.tag(&tag);
                match &*tag.name {
                    _ if tag.kind == TagKind::EndTag || tag.self_closing => {}
                    "script" => return TokenSinkResult::RawData(RawKind::ScriptData),
                    "style" => return TokenSinkResult::RawData(RawKind::Rawtext),
                    _ => {}
                }
            }
            _ => {}
        }
        TokenSinkResult::Continue
    }
}

impl Writer<'_> {
    fn characters(&mut self, text: &str) {
        for character in text.chars() {
            if self.is_preformatted || !character.is_whitespace() {
                self.text.push(character);
            } else if !self.text.ends_with([' ', '\n']) {
                self.text.push(' ');
            }
        }
    }

    fn tag(&mut self, tag: &Tag) {
        match (self.hidden.take(), tag.kind) {
            (None, TagKind::StartTag) => self.open(tag),
            (None, TagKind::EndTag) => self.close(&tag.name),
            (Some((name, open)), kind) if *name == *tag.name => {
                let open = if kind == TagKind::StartTag { open + 1 } else { open - 1 };
                self.hidden = (open > 0).then_some((name, open));
            }
            (hidden, _) => self.hidden = hidden,
        }
    }

    fn open(&mut self, tag: &Tag) {
        let attribute =
            |name: &str| tag.attrs.iter().find(|found| *found.name.local == *name).map(|found| &*found.value);
        self.break_line(&tag.name);
        match &*tag.name {
            name @ ("script" | "style" | "svg" | "template") if !tag.self_closing => {
                self.hidden = Some((name.to_owned(), 1));
            }
            name @ ("h1" | "h2" | "h3" | "h4" | "h5" | "h6") => {
                self.text.push_str(&"#".repeat(name[1..].parse().unwrap_or(1)));
                self.text.push(' ');
            }
            "li" => self.text.push_str("- "),
            "td" | "th" if !self.text.ends_with('\n') => self.characters(" | "),
            "pre" => self.is_preformatted = true,
            "img" => self.characters(attribute("alt").unwrap_or_default()),
            "a" => {
                self.close("a");
                let target = attribute("href").filter(|href| !href.starts_with('#'));
                self.link = target.and_then(|href| self.base.join(href).ok()).filter(Url::has_host);
                self.text.extend(self.link.is_some().then_some('['));
            }
            _ => {}
        }
    }

    fn close(&mut self, name: &str) {
        self.break_line(name);
        match name {
            "pre" => self.is_preformatted = false,
            "a" => self.text.extend(self.link.take().map(|url| format!("]({url})"))),
            _ => {}
        }
    }

    /// Ends the line or the paragraph at the start or end of a block element.
    fn break_line(&mut self, element: &str) {
        let ending = match element {
            "title" | "h1" | "h2" | "h3" | "h4" | "h5" | "h6" | "p" | "pre" | "blockquote" | "table" | "hr" => "\n\n",
            "article" | "aside" | "br" | "dd" | "div" | "dt" | "figure" | "footer" | "form" | "header" | "li"
            | "main" | "nav" | "ol" | "option" | "section" | "summary" | "tr" | "ul" => "\n",
            _ => return,
        };
        if self.text.ends_with("\n- ") {
            return;
        }
        self.text.truncate(self.text.trim_end_matches(' ').len());
        while !self.text.ends_with(ending) {
            self.text.push('\n');
        }
    }
}

#[cfg(test)]
mod properties {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_markup_becomes_text_and_keeps_the_words_before_it(
            html in "(</?(a|p|li|td|pre|h1|svg|script|style|img)( href=['/#x]{0,3}| alt=y)?/?>|\
                     <!--|-->|&[a-z#0-9]{1,5};?|\\PC|\\s){0,40}",
        ) {
            let base = Url::parse("https://example.org/").unwrap();
            let text = to_text(&format!("first {html}"), &base, &CancellationToken::new()).unwrap();
            prop_assert!(text.starts_with("first"));
        }
    }
}
