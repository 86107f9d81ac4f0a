//! What can go wrong with a session's repository.

use cairn_shared::Reason;

use crate::support::error::{ErrorKind, LayerError};

pub type RemoteError = LayerError<RemoteErrorKind>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemoteErrorKind {
    /// The agent's settings do not allow this repository.
    NotAllowed,
    /// No usable repository is at that URL.
    Invalid,
    /// The server wants a token, or another one.
    Denied,
    Unreachable,
    BranchNotFound,
    CommitNotFound,
    /// The host's API would not do what was asked about a pull request.
    Refused,
    Internal,
}

impl ErrorKind for RemoteErrorKind {
    const INTERNAL: Self = Self::Internal;

    fn is_transient(self) -> bool {
        self == Self::Unreachable
    }

    fn reason(self) -> Reason {
        match self {
            Self::NotAllowed => Reason::RepositoryNotAllowed,
            Self::Invalid => Reason::RepositoryInvalid,
            Self::Denied => Reason::RepositoryDenied,
            Self::Unreachable => Reason::RepositoryUnreachable,
            Self::BranchNotFound => Reason::BranchNotFound,
            Self::CommitNotFound => Reason::CommitNotFound,
            Self::Refused => Reason::PullRequestFailed,
            Self::Internal => Reason::Internal,
        }
    }
}
