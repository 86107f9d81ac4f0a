//! Parses a line of JSON from a CLI. Such a line may be huge, and may contain invalid UTF-8 or unpaired surrogates.

use cairn_shared::limits::EVENT_BYTES;
use serde_json::Value;

/// Longer strings are clipped before parsing. An escape takes at most 6 bytes for each byte of text, so a clipped
/// string is still too long for an event, and the event is correctly marked as truncated.
const CLIP_BYTES: usize = 7 * EVENT_BYTES;
/// The fields that may hold the model's text. They are never clipped, because long text is split into several events.
const UNCLIPPED_KEYS: [&[u8]; 3] = [b"\"text\":", b"\"delta\":", b"\"thinking\":"];

/// Returns `None` if the line is not JSON. It is repaired and clipped in place, so a huge tool result is never copied.
pub fn parse(mut line: Vec<u8>) -> Option<Value> {
    if line.len() > CLIP_BYTES {
        clip_strings(&mut line, CLIP_BYTES);
        line.shrink_to_fit();
    }
    serde_json::from_slice(&line).ok().or_else(|| {
        replace_invalid_bytes(&mut line);
        replace_lone_surrogates(&mut line);
        serde_json::from_slice(&line).ok()
    })
}

/// Shortens each string in `line` to at most `limit` bytes, without cutting through an escape sequence.
fn clip_strings(line: &mut Vec<u8>, limit: usize) {
    let mut at = 0;
    while let Some(quote) = line.get(at..).and_then(|rest| memchr::memchr(b'"', rest)) {
        let start = at + quote + 1;
        let is_agent_text = UNCLIPPED_KEYS.iter().any(|key| line[..start - 1].trim_ascii_end().ends_with(key));
        let (mut end, mut keep) = (start, start + limit);
        while let Some(special) = line.get(end..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
            end += special;
            if line[end] == b'"' {
                break;
            }
            let escape_end = end + if line.get(end + 1) == Some(&b'u') { 6 } else { 2 };
            if (end..escape_end).contains(&keep) {
                keep = end;
            }
            end = escape_end;
        }
        if !is_agent_text && keep < end && end < line.len() {
            line.drain(keep..end);
            end = keep;
        }
        at = end + 1;
    }
}

fn replace_invalid_bytes(line: &mut [u8]) {
    let mut at = 0;
    while let Err(error) = str::from_utf8(&line[at..]) {
        at += error.valid_up_to();
        line[at] = b'?';
    }
}

/// JavaScript strings may hold half of a surrogate pair, and Rust's may not.
fn replace_lone_surrogates(line: &mut [u8]) {
    let unit = |line: &[u8], at: usize| {
        u16::from_str_radix(str::from_utf8(line.get(at..at + 6)?.strip_prefix(b"\\u")?).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(backslash) = line.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += backslash;
        match (unit(line, at), unit(line, at + 6)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at += 6,
            (Some(0xd800..=0xdfff), _) => line[at..at + 6].copy_from_slice(b"\\ufffd"),
            _ => {}
        }
        at += 2;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_that_is_not_unicode_is_mended() {
        let cases: [(&[u8], &str); 5] = [
            (br#""a\ud800b""#, "a\u{fffd}b"),
            (br#""\udc00\ud83d\ude00\ud83d""#, "\u{fffd}😀\u{fffd}"),
            (br#""\\ud800 \ud800""#, "\\ud800 \u{fffd}"),
            (br#""\u0000""#, "\0"),
            (b"\"a\xff\xfeb\xe2\x82\"", "a??b??"),
        ];
        for (line, expected) in cases {
            assert_eq!(parse(line.to_vec()), Some(json!(expected)));
        }
        assert_eq!(parse(b"warning: \"\\".to_vec()), None);
    }

    #[test]
    fn clipping_leaves_valid_json_wherever_it_falls() {
        let long = "a\"é\\\u{1}😀".repeat(4);
        for limit in 6..60 {
            let mut line = json!({ "output": long, "text": long, "z": [long, 1] }).to_string().into_bytes();
            clip_strings(&mut line, limit);
            let value = parse(line).unwrap();
            assert_eq!((&value["text"], &value["z"][1]), (&json!(long), &json!(1)));
            let output = value["output"].as_str().unwrap();
            assert!(output.len() <= limit && long.starts_with(output.trim_end_matches('?')), "{output:?}");
        }
    }
}

#[cfg(test)]
mod properties {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn clipping_keeps_the_start_of_each_string(strings in prop::collection::vec("[a\"\\\\é\\x01😀]{0,20}", 0..4), limit in 6..40_usize) {
            let mut line = serde_json::to_vec(&strings).unwrap();
            clip_strings(&mut line, limit);
            let clipped: Vec<String> = serde_json::from_value(parse(line).unwrap()).unwrap();
            prop_assert_eq!(clipped.len(), strings.len());
            prop_assert!(strings.iter().zip(&clipped).all(|(whole, start)| whole.starts_with(start.trim_end_matches('?'))));
        }

        #[test]
        fn a_string_with_any_escapes_and_bytes_is_read(
            text in prop::string::bytes_regex(r"(?-u)(\\u(d[8c]00|0041)|\\\\|[a\x80-\xff]){0,12}").unwrap(),
        ) {
            prop_assert!(parse([b"\"", &text[..], b"\""].concat()).is_some_and(|value| value.is_string()));
        }
    }
}
