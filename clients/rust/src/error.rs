//! Why a call failed. The messages name no command or option, so that each program can add its own advice.

use tonic::{Code, Status};
use tonic_types::StatusExt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The server's own answer. docs/errors.md lists the reasons, and a newer server may have more.
    #[error("{message}")]
    Refused { reason: String, message: String, code: Code },
    /// The URL or the TLS settings are invalid, so no connection was attempted.
    #[error("cannot use {server}")]
    Unusable { server: String, source: tonic::transport::Error },
    #[error("cannot reach a server at {server}")]
    Unreachable { server: String, source: tonic::transport::Error },
    #[error("the {0} must be printable ASCII")]
    NotAscii(&'static str),
    #[error("the request is too large: {0}")]
    TooLarge(String),
    #[error("the server does not know this call")]
    UnknownCall,
    /// A call failed without one of Cairn's reasons, so the fault is in the network or a proxy.
    #[error("the connection to the server failed")]
    Disconnected(#[source] Box<Status>),
    #[error("the server ended the stream early")]
    EndedEarly,
    #[error("the server's reply is incomplete")]
    IncompleteReply,
}

impl Error {
    /// A stable name for the error, from the same list as the server's.
    pub fn reason(&self) -> &str {
        match self {
            Self::Refused { reason, .. } => reason,
            Self::Unusable { .. } | Self::NotAscii(_) | Self::TooLarge(_) | Self::UnknownCall => "invalid_argument",
            Self::Unreachable { .. } | Self::Disconnected(_) | Self::EndedEarly => "server_unreachable",
            Self::IncompleteReply => "internal",
        }
    }

    /// Whether the same call may succeed later, on this replica or another.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Refused { code: Code::Unavailable, .. }
                | Self::Unreachable { .. }
                | Self::Disconnected(_)
                | Self::EndedEarly
        )
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let (code, message) = (status.code(), status.message().to_owned());
        if let Some(info) = status.get_details_error_info() {
            return Self::Refused { reason: info.reason, message, code };
        }
        let is_from_transport = std::error::Error::source(&status).is_some();
        match code {
            Code::OutOfRange | Code::ResourceExhausted if !is_from_transport => Self::TooLarge(message),
            Code::Unimplemented => Self::UnknownCall,
            _ => Self::Disconnected(status.into()),
        }
    }
}
