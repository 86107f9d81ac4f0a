//! What one folder's `.gitignore` and `.gitattributes` say.

use super::pattern::Pattern;

/// git ignores longer lines of attributes, and no path is longer.
const MAX_LINE_BYTES: usize = 2048;

#[derive(Default)]
pub struct Rules {
    /// Each with whether it ignores what it matches, or takes it back in.
    ignores: Vec<(Pattern, bool)>,
    attributes: Vec<(Pattern, Attributes)>,
}

/// The attributes that decide what git stores for a file. `None` where a rule says nothing.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub text: Option<Text>,
    /// Whether a checkout has CRLF, as against LF.
    pub wants_crlf: Option<bool>,
    pub is_lfs: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Text {
    Always,
    Never,
    IfItLooksSo,
    Unspecified,
}

impl Rules {
    pub fn parse(ignore: &[u8], attributes: &[u8]) -> Self {
        let ignore_rule = |line: &[u8]| match without_trailing_spaces(line) {
            [b'!', pattern @ ..] => (Pattern::new(pattern), false),
            pattern => (Pattern::new(pattern), true),
        };
        Self {
            ignores: lines(ignore).map(ignore_rule).collect(),
            attributes: lines(attributes).filter_map(attribute_rule).collect(),
        }
    }

    /// The last matching line wins. `None` if there is none.
    pub fn ignores(&self, path: &[u8], is_folder: bool, steps: &mut u64) -> Option<bool> {
        self.ignores.iter().rfind(|(pattern, _)| pattern.matches(path, is_folder, steps)).map(|(_, ignores)| *ignores)
    }

    /// Lays what these rules say of a file over `found`.
    pub fn apply(&self, path: &[u8], found: Attributes, steps: &mut u64) -> Attributes {
        let matching = self.attributes.iter().filter(|(pattern, _)| pattern.matches(path, false, steps));
        matching.fold(found, |earlier, (_, later)| Attributes {
            text: later.text.or(earlier.text),
            wants_crlf: later.wants_crlf.or(earlier.wants_crlf),
            is_lfs: later.is_lfs.or(earlier.is_lfs),
        })
    }
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).split(|byte| *byte == b'\n');
    let lines = lines.map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    lines.filter(|line| !line.is_empty() && !line.starts_with(b"#") && line.len() < MAX_LINE_BYTES)
}

fn without_trailing_spaces(mut line: &[u8]) -> &[u8] {
    while let Some(shorter) = line.strip_suffix(b" ").filter(|shorter| !shorter.ends_with(b"\\")) {
        line = shorter;
    }
    line
}

fn attribute_rule(line: &[u8]) -> Option<(Pattern, Attributes)> {
    let (quote, line) =
        line.trim_ascii_start().strip_prefix(b"\"").map_or((None, line.trim_ascii_start()), |rest| (Some(b'"'), rest));
    let end = line.iter().position(|byte| quote.map_or(byte.is_ascii_whitespace(), |quote| *byte == quote))?;
    let mut attributes = Attributes::default();
    for word in line[end + 1..].split(u8::is_ascii_whitespace) {
        match word {
            b"text" | b"crlf" => attributes.text = Some(Text::Always),
            b"-text" | b"-crlf" | b"binary" => attributes.text = Some(Text::Never),
            b"text=auto" => attributes.text = Some(Text::IfItLooksSo),
            b"!text" => attributes.text = Some(Text::Unspecified),
            b"eol=crlf" | b"eol=lf" => attributes.wants_crlf = Some(word == b"eol=crlf"),
            _ if word.starts_with(b"filter=") || matches!(word, b"-filter" | b"!filter") => {
                attributes.is_lfs = Some(word == b"filter=lfs")
            }
            _ => {}
        }
    }
    Some((Pattern::new(&line[..end]), attributes)).filter(|_| !line.starts_with(b"#"))
}
