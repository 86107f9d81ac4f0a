//! Credentials from the coordinator's environment, in a form that cannot be printed by accident.

use std::collections::HashMap;

use http::HeaderValue;

/// The variables that secrets are looked up in.
#[derive(Default)]
pub struct Secrets(HashMap<String, String>);

/// A credential. It has neither `Debug` nor `Display`, so it cannot be logged.
#[derive(Clone)]
pub struct Secret {
    /// Where it came from, for messages.
    pub variable: String,
    value: String,
}

impl Secrets {
    pub fn from_environment() -> Self {
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())).collect()
    }

    /// The secret in `variable`, without the white space that pasting adds. An empty variable counts as unset.
    pub fn get(&self, variable: &str) -> Option<Secret> {
        let value = self.0.get(variable).map(|value| value.trim()).filter(|value| !value.is_empty())?;
        Some(Secret { variable: variable.to_owned(), value: value.to_owned() })
    }
}

impl<Name: Into<String>, Value: Into<String>> FromIterator<(Name, Value)> for Secrets {
    fn from_iter<I: IntoIterator<Item = (Name, Value)>>(variables: I) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Secret {
    /// A credential that was made from this one.
    pub fn derive(&self, value: String) -> Self {
        Self { variable: self.variable.clone(), value }
    }

    pub fn expose(&self) -> &str {
        &self.value
    }

    /// A sensitive header value that `format` makes from the secret. `None` if that is not valid in a header.
    pub fn header(&self, format: impl FnOnce(&str) -> String) -> Option<HeaderValue> {
        let mut header = HeaderValue::try_from(format(&self.value)).ok()?;
        header.set_sensitive(true);
        Some(header)
    }

    /// Removes the secret from `text`. A server that was sent the secret may quote it in its reply.
    pub fn redact(&self, text: &str) -> String {
        text.replace(&self.value, "[redacted]")
    }

    pub fn is_in(&self, text: &[u8]) -> bool {
        String::from_utf8_lossy(text).contains(&self.value)
    }
}

/// A new bearer token. The prefix lets secret scanners find one that has leaked.
pub fn new_token() -> String {
    format!("cairn_{}", hex::encode(rand::random::<[u8; 32]>()))
}
