//! The ids that people give to sessions, runs, agents, schedules and owners.

use std::fmt;

use cairn_shared::{Failure, Reason};

const NAME_BYTES: usize = 128;

/// 1 to 128 letters, digits, `.`, `_` and `-`, starting with a letter or digit. It is safe as a file name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(String);

impl Name {
    /// Parses `{collection}/{id}` or the bare id.
    pub fn parse(collection: &str, text: &str) -> Result<Self, Failure> {
        let id = text.strip_prefix(collection).and_then(|rest| rest.strip_prefix('/')).unwrap_or(text);
        let is_valid = id.len() <= NAME_BYTES
            && id.starts_with(|first: char| first.is_ascii_alphanumeric())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if is_valid {
            return Ok(Self(id.to_owned()));
        }
        Err(Reason::InvalidArgument.because(format!(
            "{:?} is not a valid name for {collection}; use 1 to {NAME_BYTES} letters, digits, '.', '_' and '-', \
             starting with a letter or digit",
            &text[..text.floor_char_boundary(2 * NAME_BYTES)]
        )))
    }

    /// Like [`Self::parse`], but empty text gives `None`.
    pub fn parse_optional(collection: &str, text: &str) -> Result<Option<Self>, Failure> {
        (!text.is_empty()).then(|| Self::parse(collection, text)).transpose()
    }

    /// A random name of 16 hexadecimal digits: short enough to type, and long enough not to collide.
    pub fn random() -> Self {
        Self(hex::encode(rand::random::<[u8; 8]>()))
    }

    /// Wraps a name without checking it. Use it only for one that was checked before it was stored.
    pub(crate) fn trusted(id: String) -> Self {
        Self(id)
    }

    /// `{collection}/{id}`, as the API writes it.
    pub fn within(&self, collection: &str) -> String {
        format!("{collection}/{self}")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod properties {
    use proptest::prelude::*;

    use super::*;
    use crate::model::CheckpointRef;

    proptest! {
        #[test]
        fn a_reference_is_refused_or_names_something_safe(text in "(sessions/|run:|salvage:)?[a0._/@:é\0 -]{0,6}(/checkpoints/|@)?-?[0-9]{0,20}") {
            match CheckpointRef::parse(&text) {
                Ok(CheckpointRef::Head(name) | CheckpointRef::Turn(name, _) | CheckpointRef::Run(name) | CheckpointRef::Salvage(name)) => {
                    prop_assert!(cairn_shared::format::is_valid_name(name.as_str().as_bytes()));
                    prop_assert_eq!(Name::parse("sessions", name.as_str()), Ok(name));
                }
                Err(failure) => prop_assert_eq!(failure.reason, Reason::InvalidArgument),
            }
        }
    }
}
