//! Credentials from the coordinator's environment and its `secrets`, in a form that cannot be printed by accident.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use cairn_shared::{Failure, Reason};

use http::HeaderValue;

/// The variables that secrets are looked up in.
#[derive(Default, PartialEq)]
pub struct Secrets(HashMap<String, String>);

/// A credential. It has neither `Debug` nor `Display`, so it cannot be logged.
#[derive(Clone)]
pub struct Secret {
    /// Where it came from, for messages.
    pub variable: String,
    value: String,
}

impl Secrets {
    /// The environment, and over it the file or the folder that `secrets` names. It blocks.
    pub fn load(path: Option<&Path>) -> Result<Self, Failure> {
        let environment =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let read = |path: &Path| {
            let variables = if path.is_dir() { read_folder(path) } else { read_file(path) };
            variables.map_err(|error| Reason::ConfigInvalid.because(format!("secrets {}: {error}", path.display())))
        };
        Ok(environment.chain(path.map(read).transpose()?.into_iter().flatten()).collect())
    }

    /// A variable exactly as it is, for one that is passed on.
    pub fn verbatim(&self, variable: &str) -> Option<&str> {
        self.0.get(variable).map(String::as_str)
    }

    /// The secret in `variable`, without the white space that pasting adds. An empty variable counts as unset.
    pub fn get(&self, variable: &str) -> Option<Secret> {
        let value = self.0.get(variable).map(|value| value.trim()).filter(|value| !value.is_empty())?;
        Some(Secret::new(variable, value))
    }
}

type Variables = Result<Vec<(String, String)>, Box<dyn std::error::Error>>;

fn read_file(path: &Path) -> Variables {
    let text = fs::read_to_string(path)?.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    // The parser's own error would quote the secret.
    let explain = |error| match error {
        dotenvy::Error::LineParse(wrong, _) => {
            let line = text[..text.rfind(wrong.trim_end()).unwrap_or(0)].matches('\n').count() + 1;
            format!("line {line} must be NAME=value, with quotes around a value that has spaces")
        }
        other => other.to_string(),
    };
    Ok(dotenvy::from_read_iter(text.as_bytes()).collect::<Result<_, _>>().map_err(explain)?)
}

/// The names that begin with a dot are Kubernetes's own links in a mounted Secret.
fn read_folder(folder: &Path) -> Variables {
    let mut variables = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !name.starts_with('.') && entry.path().is_file() {
            let value = fs::read_to_string(entry.path()).map_err(|error| format!("cannot read {name}: {error}"))?;
            variables.push((name, value.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()));
        }
    }
    Ok(variables)
}

impl<Name: Into<String>, Value: Into<String>> FromIterator<(Name, Value)> for Secrets {
    fn from_iter<I: IntoIterator<Item = (Name, Value)>>(variables: I) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Secret {
    pub fn new(variable: &str, value: &str) -> Self {
        Self { variable: variable.to_owned(), value: value.to_owned() }
    }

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
