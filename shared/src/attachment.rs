//! The rules for attachments, which the coordinator and the supervisor both apply.

use std::collections::HashSet;

use crate::limits::MIB;
use crate::{Failure, Reason};

/// Leaves room in a 255-byte file name for the number that keeps duplicates apart.
const NAME_BYTES: usize = 240;

/// A file that is sent with a prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub filename: String,
    pub content: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub struct AttachmentLimits {
    pub count: usize,
    pub bytes: usize,
}

impl AttachmentLimits {
    /// The most that a coordinator can be configured to accept, and so what a supervisor enforces.
    pub const CEILING: Self = Self { count: 256, bytes: 3 * MIB };
}

pub fn validate(attachments: &[Attachment], limits: AttachmentLimits) -> Result<(), Failure> {
    if attachments.len() > limits.count {
        return Err(Reason::AttachmentsTooLarge.because(format!(
            "there are {} attachments and limits.attachments is {}; send fewer, or import a folder",
            attachments.len(),
            limits.count
        )));
    }
    let bytes: usize = attachments.iter().map(|attachment| attachment.content.len()).sum();
    if bytes > limits.bytes {
        return Err(Reason::AttachmentsTooLarge.because(format!(
            "the attachments hold {bytes} bytes and limits.attachment_size is {}; send less, or import a folder",
            limits.bytes
        )));
    }
    attachments.iter().try_for_each(|attachment| validate_name(&attachment.filename))
}

fn validate_name(name: &str) -> Result<(), Failure> {
    let fault = if matches!(name, "" | "." | "..") {
        "names no file"
    } else if name.len() > NAME_BYTES {
        "is longer than 240 bytes"
    } else if name.contains(['/', '\\']) {
        "has a path separator"
    } else if name.contains(char::is_control) {
        "has a control character"
    } else {
        return Ok(());
    };
    let shown = &name[..name.floor_char_boundary(NAME_BYTES)];
    Err(Reason::AttachmentInvalid.because(format!("the attachment name {shown:?} {fault}; give a plain file name")))
}

/// One file name for each attachment. A second `a.txt` becomes `a-2.txt`.
pub fn distinct_names(attachments: &[Attachment]) -> Vec<String> {
    let mut taken = HashSet::new();
    let distinct = |attachment: &Attachment| {
        let wanted = &attachment.filename;
        let (stem, extension) = wanted.split_at(wanted.rfind('.').filter(|dot| *dot > 0).unwrap_or(wanted.len()));
        let (mut name, mut number) = (wanted.clone(), 1);
        while !taken.insert(name.clone()) {
            number += 1;
            name = format!("{stem}-{number}{extension}");
        }
        name
    };
    attachments.iter().map(distinct).collect()
}

/// The media type of an image that models can see, judged by content alone.
pub fn image_type(content: &[u8]) -> Option<&'static str> {
    match content {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(names: &[&str]) -> Vec<Attachment> {
        names.iter().map(|name| Attachment { filename: (*name).to_owned(), content: vec![0; 10] }).collect()
    }

    #[test]
    fn only_plain_names_pass() {
        for name in ["", ".", "..", "../a", "/etc/passwd", "a\\b", "a\0b", "a\nb", &"é".repeat(121)] {
            let failure = validate(&named(&[name]), AttachmentLimits::CEILING).unwrap_err();
            assert_eq!(failure.reason, Reason::AttachmentInvalid, "{name:?}");
        }
        validate(&named(&["my notes.txt", "café.md", "資料.pdf", "..a", "-rf"]), AttachmentLimits::CEILING).unwrap();
    }

    #[test]
    fn limits_are_inclusive() {
        let two = named(&["a", "b"]);
        assert!(validate(&two, AttachmentLimits { count: 2, bytes: 20 }).is_ok());
        assert!(validate(&two, AttachmentLimits { count: 1, bytes: 20 }).is_err());
        assert!(validate(&two, AttachmentLimits { count: 2, bytes: 19 }).is_err());
    }

    #[test]
    fn duplicates_are_kept_apart() {
        let names = distinct_names(&named(&["a.txt", "a.txt", "a-2.txt", ".env", ".env"]));
        assert_eq!(names, ["a.txt", "a-2.txt", "a-2-2.txt", ".env", ".env-2"]);
    }
}
