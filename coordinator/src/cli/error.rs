//! How a command ends badly.

use std::io;
use std::path::Path;

use cairn_shared::failure::chain;
use cairn_shared::proto::v1::RunError;
use cairn_shared::{Failure, Reason};
use tonic::{Code, Status};
use tonic_types::StatusExt;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Error {
    /// Exit 1. The reason is text, since a newer server may know more reasons than this client.
    Failed(RunError),
    /// Exit 1, from a command that has already said why.
    Reported,
    /// Exit 2.
    Misuse(String),
    /// Exit 0 and say nothing: whoever read the output has had enough.
    PipeClosed,
}

impl Error {
    /// For `map_err`: "cannot read notes.txt: No such file or directory".
    pub fn file(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Self + use<> {
        let action = format!("cannot {verb} {}", path.display());
        move |error| Reason::FileError.because(format!("{action}: {error}")).into()
    }

    /// Whether the same call may succeed later, on this replica or another.
    pub fn is_transient(&self) -> bool {
        let Self::Failed(error) = self else { return false };
        Reason::from_name(&error.reason).is_some_and(|reason| reason.code() == Code::Unavailable)
    }

    pub fn is(&self, reason: Reason) -> bool {
        matches!(self, Self::Failed(error) if error.reason == reason.name())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure.into())
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        if let Some(info) = status.get_details_error_info() {
            return Self::Failed(RunError { reason: info.reason, message: status.message().to_owned() });
        }
        let source = std::error::Error::source(&status);
        let cause = source.map_or_else(|| status.message().to_owned(), chain);
        let failure = match status.code() {
            Code::OutOfRange | Code::ResourceExhausted if source.is_none() => {
                Reason::InvalidArgument.because(format!("the request is too large: {cause}"))
            }
            Code::Unimplemented => Reason::InvalidArgument
                .because("the server does not know this call; check that CAIRN_SERVER names Cairn, and upgrade it"),
            _ => Reason::ServerUnreachable.because(format!(
                "the connection to the server failed: {cause}; check that it is up, and whether it wants https:// \
                 or a client certificate"
            )),
        };
        failure.into()
    }
}
