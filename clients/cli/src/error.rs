//! The ways in which a command can fail, and the exit code of each.

use std::io;
use std::path::Path;
use std::process::ExitCode;

use cairn_client::v1::RunError;
use cairn_shared::failure::chain;
use cairn_shared::{Failure, Reason};
use tonic::Status;

use crate::output::Output;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Error {
    /// Exit 1. The reason is text, since a newer server may know more reasons than this client.
    Failed(RunError),
    /// Exit 1, from a command that has already said why.
    Reported,
    /// Exit 2, for options or arguments that cannot be used.
    Misuse(String),
    /// Exit with this code, and print nothing. It passes on the outcome of a command in a sandbox.
    Exit(u8),
    /// Exit 0 and print nothing. The reader of stdout has closed it, as `head` does.
    PipeClosed,
}

impl Error {
    /// A closure for `map_err`, with a message such as "cannot read notes.txt: No such file or directory".
    pub fn file(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Self + use<> {
        let action = format!("cannot {verb} {}", path.display());
        move |error| Reason::FileError.because(format!("{action}: {error}")).into()
    }

    /// Adds what to do next to the message of a failure.
    pub(crate) fn with_remedy(mut self, remedy: &str) -> Self {
        if let Self::Failed(error) = &mut self {
            error.message += &format!("; {remedy}");
        }
        self
    }

    /// Prints the error, and returns the command's exit code.
    pub fn report(self, output: Output) -> ExitCode {
        match self {
            Self::PipeClosed => ExitCode::SUCCESS,
            Self::Reported => ExitCode::FAILURE,
            Self::Exit(code) => code.into(),
            Self::Failed(error) => {
                output.error(&error);
                ExitCode::FAILURE
            }
            Self::Misuse(message) => {
                output.error(&RunError { reason: Reason::InvalidArgument.to_string(), message });
                ExitCode::from(2)
            }
        }
    }

    pub fn is(&self, reason: Reason) -> bool {
        matches!(self, Self::Failed(error) if error.reason == reason.name())
    }
}

impl From<Failure> for Error {
    fn from(Failure { reason, message }: Failure) -> Self {
        Self::Failed(RunError { reason: reason.to_string(), message })
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        cairn_client::Error::from(status).into()
    }
}

impl From<cairn_client::Error> for Error {
    fn from(error: cairn_client::Error) -> Self {
        use cairn_client::Error::{Disconnected, NotAscii, UnknownCall, Unreachable, Unusable};
        let failed = |message| Self::Failed(RunError { reason: error.reason().to_owned(), message });
        match &error {
            Unusable { .. } => Self::Misuse(chain(&error)),
            NotAscii(_) => Self::Misuse(format!("{error}; check CAIRN_TOKEN and --owner")),
            UnknownCall => failed(format!("{error}; check that CAIRN_SERVER names Cairn, and upgrade it")),
            Disconnected(status) => {
                // A status prints as a debugging dump, so only its cause is shown.
                let cause = std::error::Error::source(status).map_or_else(|| status.message().to_owned(), chain);
                failed(format!(
                    "{error}: {cause}; check that it is up, and whether it wants https:// or a client certificate"
                ))
            }
            Unreachable { .. } => failed(chain(&error).replace("transport error: ", "")),
            _ => failed(error.to_string()),
        }
    }
}
