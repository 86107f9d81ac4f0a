//! The patterns of `.gitignore` and `.gitattributes`. See gitignore(5).
//!
//! An agent writes them, so matching never backtracks further than the last star, and counts its steps.

use cairn_shared::archive::split;

pub struct Pattern {
    /// One glob for each segment of the path. A pattern with no slash has one, which is matched against the last.
    segments: Vec<Vec<u8>>,
    is_anchored: bool,
    wants_folder: bool,
}

impl Pattern {
    pub fn new(text: &[u8]) -> Self {
        let path = text.strip_suffix(b"/").unwrap_or(text);
        let mut segments: Vec<_> =
            path.strip_prefix(b"/").unwrap_or(path).split(|byte| *byte == b'/').map(Vec::from).collect();
        let is_anchored = path.contains(&b'/');
        // At the end, `**` stands for at least one segment.
        if is_anchored && segments.last().is_some_and(|last| is_any_depth(last)) {
            segments.push(b"*".into());
        }
        Self { segments, is_anchored, wants_folder: path.len() < text.len() }
    }

    /// `path` is relative to the folder of the pattern's file.
    pub fn matches(&self, path: &[u8], is_folder: bool, steps: &mut u64) -> bool {
        *steps += 1;
        match &self.segments[..] {
            _ if self.wants_folder && !is_folder => false,
            [glob] if !self.is_anchored => matches_name(glob, split(path).1, steps),
            globs => {
                let names: Vec<_> = path.split(|byte| *byte == b'/').collect();
                *steps += path.len() as u64;
                let step = |at: usize, name: &&[u8]| matches_name(&globs[at], name, steps).then_some(at + 1);
                matches_with_stars(globs.len(), &names, |at| is_any_depth(&globs[at]), step)
            }
        }
    }
}

fn is_any_depth(glob: &[u8]) -> bool {
    glob.len() > 1 && glob.iter().all(|byte| *byte == b'*')
}

fn matches_name(glob: &[u8], name: &[u8], steps: &mut u64) -> bool {
    let step = |at: usize, byte: &u8| {
        *steps += if glob[at] == b'[' { glob.len() as u64 } else { 1 };
        match glob[at] {
            b'?' => Some(at + 1),
            b'\\' => (glob.get(at + 1) == Some(byte)).then_some(at + 2),
            b'[' => matches_class(&glob[at + 1..], *byte).map(|length| at + 1 + length),
            literal => (literal == *byte).then_some(at + 1),
        }
    };
    matches_with_stars(glob.len(), name, |at| glob[at] == b'*', step)
}

/// Matches `items` against a pattern of `length` positions, in which a star stands for any number of items. `step` says
/// where the pattern goes on if its element at a position matches an item.
fn matches_with_stars<T>(
    length: usize,
    items: &[T],
    is_star: impl Fn(usize) -> bool,
    mut step: impl FnMut(usize, &T) -> Option<usize>,
) -> bool {
    let (mut at, mut next, mut last_star) = (0, 0, None);
    while let Some(item) = items.get(next) {
        if at < length && is_star(at) {
            at += 1;
            last_star = Some((at, next));
        } else if let Some(following) = (at < length).then(|| step(at, item)).flatten() {
            (at, next) = (following, next + 1);
        } else if let Some((after_star, taken)) = last_star {
            (at, next, last_star) = (after_star, taken + 1, Some((after_star, taken + 1)));
        } else {
            return false;
        }
    }
    (at..length).all(is_star)
}

/// If the class that `glob` begins with, after its `[`, has the byte: its length, with the `]`.
fn matches_class(glob: &[u8], byte: u8) -> Option<usize> {
    let is_negated = matches!(glob.first(), Some(b'!' | b'^'));
    let (mut rest, mut is_found, mut is_first) = (&glob[usize::from(is_negated)..], false, true);
    while std::mem::take(&mut is_first) || *rest.first()? != b']' {
        let named = rest
            .strip_prefix(b"[:")
            .and_then(|name| Some(name.split_at(name.iter().take(8).position(|end| *end == b':')?)));
        if let Some((name, [b':', b']', after @ ..])) = named {
            (is_found, rest) = (is_found | is_in_named_class(name, byte)?, after);
            continue;
        }
        let low = take_literal(&mut rest)?;
        let high = match rest {
            [b'-', end, ..] if *end != b']' => {
                rest = &rest[1..];
                take_literal(&mut rest)?
            }
            _ => low,
        };
        is_found |= byte == low || (low..=high).contains(&byte);
    }
    (is_found != is_negated).then_some(glob.len() - rest.len() + 1)
}

fn take_literal(glob: &mut &[u8]) -> Option<u8> {
    let (byte, rest) = glob.strip_prefix(b"\\").unwrap_or(glob).split_first()?;
    *glob = rest;
    Some(*byte)
}

fn is_in_named_class(name: &[u8], byte: u8) -> Option<bool> {
    Some(match name {
        b"alnum" => byte.is_ascii_alphanumeric(),
        b"alpha" => byte.is_ascii_alphabetic(),
        b"blank" => b" \t".contains(&byte),
        b"cntrl" => byte.is_ascii_control(),
        b"digit" => byte.is_ascii_digit(),
        b"graph" => byte.is_ascii_graphic(),
        b"lower" => byte.is_ascii_lowercase(),
        b"print" => byte.is_ascii_graphic() || byte == b' ',
        b"punct" => byte.is_ascii_punctuation(),
        b"space" => byte.is_ascii_whitespace(),
        b"upper" => byte.is_ascii_uppercase(),
        b"xdigit" => byte.is_ascii_hexdigit(),
        _ => return None,
    })
}

#[cfg(test)]
mod properties {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn matching_costs_no_more_than_the_pattern_times_the_path(
            pattern in r"([ab*?/!^\\\[\]:-]|\[:alpha:\]){0,30}",
            path in "[ab]{1,20}(/[ab]{1,20}){0,5}",
        ) {
            let mut steps = 0;
            Pattern::new(pattern.as_bytes()).matches(path.as_bytes(), true, &mut steps);
            prop_assert!(steps <= ((pattern.len() + 2).pow(2) * (path.len() + 2)) as u64);
        }
    }
}
