//! The shape that every layer's errors have.
//!
//! A layer defines an enum of what can go wrong in it, such as `DbErrorKind`, and its callers decide what to do by that
//! kind. An error becomes a [`Failure`], with one of the released reasons, only where it leaves the server: in a reply,
//! in a failed run or in the log.

use std::error::Error;
use std::fmt;
use std::fmt::{Debug, Display};
use std::sync::Arc;

use cairn_shared::failure::chain;
use cairn_shared::{Failure, Reason};

pub trait ErrorKind: Copy + Debug + Eq + Send + Sync + 'static {
    /// The kind for a fault in Cairn itself.
    const INTERNAL: Self;

    /// Whether the same call may succeed if it is repeated.
    fn is_transient(self) -> bool;

    /// The reason that clients are given.
    fn reason(self) -> Reason;

    fn because(self, message: impl Into<String>) -> LayerError<Self> {
        LayerError { kind: self, message: message.into(), source: None, remedy: None }
    }
}

/// An error of one layer. `Display` gives only its own message, and [`Self::explain`] adds the cause and the remedy.
#[derive(Clone, Debug)]
pub struct LayerError<K> {
    pub kind: K,
    message: String,
    source: Option<Arc<dyn Error + Send + Sync>>,
    remedy: Option<String>,
}

impl<K: ErrorKind> LayerError<K> {
    pub fn internal(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        let cause = cause.into();
        K::INTERNAL.because(cause.to_string()).caused_by(cause)
    }

    pub fn caused_by(self, source: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { source: Some(source.into().into()), ..self }
    }

    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// The same error as another kind, which may be another layer's.
    pub fn into_kind<Other>(self, kind: Other) -> LayerError<Other> {
        LayerError { kind, message: self.message, source: self.source, remedy: self.remedy }
    }

    pub fn is_transient(&self) -> bool {
        self.kind.is_transient()
    }

    /// The message, its causes and the remedy, on one line.
    pub fn explain(&self) -> String {
        self.remedy.iter().fold(chain(self), |text, remedy| format!("{text}; {remedy}"))
    }
}

impl<K> Display for LayerError<K> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl<K: Debug> Error for LayerError<K> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

impl<K: ErrorKind> From<tokio::task::JoinError> for LayerError<K> {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(error)
    }
}

impl<K: ErrorKind> From<LayerError<K>> for Failure {
    fn from(error: LayerError<K>) -> Self {
        error.kind.reason().because(error.explain())
    }
}
