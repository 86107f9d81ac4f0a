//! What can go wrong with a session's repository.

use cairn_shared::Reason;

use crate::support::error::{ErrorKind, LayerError};
use crate::support::tls;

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
    /// Its certificate was refused.
    Untrusted,
    BranchNotFound,
    CommitNotFound,
    /// The host's API would not do what was asked about a pull request.
    Refused,
    Internal,
}

impl RemoteError {
    pub fn unreachable(server: impl std::fmt::Display, cause: Box<dyn std::error::Error + Send + Sync>) -> Self {
        let (kind, remedy) = if tls::is_untrusted(&*cause) {
            (RemoteErrorKind::Untrusted, tls::UNTRUSTED_REMEDY)
        } else {
            (RemoteErrorKind::Unreachable, "check the URL and the coordinator's network")
        };
        kind.because(format!("cannot reach {server}")).caused_by(cause).with_remedy(remedy)
    }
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
            Self::Unreachable | Self::Untrusted => Reason::RepositoryUnreachable,
            Self::BranchNotFound => Reason::BranchNotFound,
            Self::CommitNotFound => Reason::CommitNotFound,
            Self::Refused => Reason::PullRequestFailed,
            Self::Internal => Reason::Internal,
        }
    }
}
