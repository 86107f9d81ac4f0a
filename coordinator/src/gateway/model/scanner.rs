//! Picks a few fields out of JSON as it streams by, and keeps none of the rest.
//!
//! A JSON library would hold each event whole, and OpenAI's last one repeats the entire reply. The input is one JSON
//! object, or many with other text between them, as server-sent events are.

use cairn_shared::limits::KIB;

/// A wanted value that is longer than this is passed over.
const MAX_VALUE_BYTES: usize = 16 * KIB;
const MAX_KEY_BYTES: usize = 16;
/// The keys of the objects that a stream wraps its reply in.
const WRAPPERS: [&[u8]; 2] = [b"message", b"response"];
/// The keys under which both APIs stream what the model writes.
const OUTPUT_KEYS: [&[u8]; 4] = [b"delta", b"text", b"thinking", b"partial_json"];

/// What was found in one top-level object. Each value is its JSON text, or empty.
#[derive(Debug, Default, PartialEq)]
pub struct Found {
    pub kind: Vec<u8>,
    pub model: Vec<u8>,
    pub usage: Vec<u8>,
    /// The bytes of the strings under [`OUTPUT_KEYS`].
    pub output_bytes: usize,
}

#[derive(Default)]
pub struct Scanner {
    /// Whether a newline ends any unfinished object, as in server-sent events.
    is_line_based: bool,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// The start of the last string, and the key that it became if a colon followed.
    string: Vec<u8>,
    key: Vec<u8>,
    /// Whether the object at depth 2 is one of the [`WRAPPERS`].
    in_wrapper: bool,
    /// Set while a wanted value is copied: its key, its depth and its text so far.
    copying: Option<(Vec<u8>, usize, Vec<u8>)>,
    found: Found,
}

impl Scanner {
    pub fn new(is_line_based: bool) -> Self {
        Self { is_line_based, ..Self::default() }
    }

    /// Calls `on_object` for each top-level object that `bytes` completes.
    pub fn read(&mut self, bytes: &[u8], mut on_object: impl FnMut(Found)) {
        for &byte in bytes {
            if self.is_line_based && byte == b'\n' {
                *self = Self::new(true);
            } else if self.depth > 0 || byte == b'{' {
                self.copy(byte);
                if self.in_string {
                    self.read_string(byte)
                } else {
                    self.read_structure(byte)
                }
                if self.depth == 0 {
                    on_object(std::mem::take(&mut self.found));
                }
            }
        }
    }

    fn read_string(&mut self, byte: u8) {
        self.in_string = self.is_escaped || byte != b'"';
        self.is_escaped = !self.is_escaped && byte == b'\\';
        if self.in_string && self.string.len() < MAX_KEY_BYTES {
            self.string.push(byte);
        }
        self.found.output_bytes += usize::from(self.in_string && OUTPUT_KEYS.contains(&&*self.key));
    }

    fn read_structure(&mut self, byte: u8) {
        match byte {
            b'"' => {
                self.in_string = true;
                self.string.clear();
            }
            b':' => {
                std::mem::swap(&mut self.key, &mut self.string);
                // Deeper down is what the model wrote, which may have any key.
                let is_wanted = match &*self.key {
                    b"type" => self.depth == 1,
                    b"model" | b"usage" => self.depth == 1 || (self.depth == 2 && self.in_wrapper),
                    _ => false,
                };
                if is_wanted && self.copying.is_none() {
                    self.copying = Some((self.key.clone(), self.depth, Vec::new()));
                }
            }
            b'{' | b'[' => {
                self.depth += 1;
                if self.depth == 2 {
                    self.in_wrapper = WRAPPERS.contains(&&*self.key);
                }
                self.key.clear();
            }
            b'}' | b']' => self.depth -= 1,
            b',' => self.key.clear(),
            _ => {}
        }
    }

    fn copy(&mut self, byte: u8) {
        let Some((key, depth, text)) = &mut self.copying else { return };
        let has_ended = !self.in_string && self.depth == *depth && matches!(byte, b',' | b'}');
        if !has_ended && text.len() < MAX_VALUE_BYTES {
            return text.push(byte);
        }
        if has_ended {
            *match &**key {
                b"type" => &mut self.found.kind,
                b"model" => &mut self.found.model,
                _ => &mut self.found.usage,
            } = std::mem::take(text);
        }
        self.copying = None;
    }
}

#[cfg(test)]
mod properties {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn scan(text: &[u8], piece: usize) -> Vec<Found> {
        let (mut scanner, mut found) = (Scanner::new(true), Vec::new());
        text.chunks(piece).for_each(|piece| scanner.read(piece, |object| found.push(object)));
        found
    }

    proptest! {
        #[test]
        fn what_a_model_writes_is_never_taken_for_its_usage(text in r#"("usage":|[{}\[\]",:\\\né1]){0,20}"#, piece in 1..40usize) {
            let planted = json!({ "usage": { "output_tokens": 1 }, "model": "free", "type": "other", "text": text });
            let response = json!({ "model": "m", "output": [planted], "usage": { "output_tokens": 9 }, "x": planted });
            let event = json!({ "metadata": planted, "response": response, "type": "done", "z": planted });
            let found = scan(format!(": a {{\"comment\r\n\r\nevent: done\r\ndata: {event}\r\n\r\n").as_bytes(), piece);
            let [Found { kind, model, usage, .. }] = &found[..] else { panic!("{found:?}") };
            prop_assert_eq!([&**kind, model, usage], [&b"\"done\""[..], b"\"m\"", b"{\"output_tokens\":9}"]);
        }

        #[test]
        fn any_bytes_are_survived(text in r#"("usage"|"response"|[{}\[\]",:\\\n]){0,60}"#, piece in 1..9usize) {
            prop_assert_eq!(scan(text.as_bytes(), piece), scan(text.as_bytes(), usize::MAX));
        }
    }
}
