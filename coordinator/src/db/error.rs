//! What can go wrong in the database layer.

use cairn_shared::Reason;
use cairn_shared::format::FormatError;

use crate::support::error::{ErrorKind, LayerError};

pub type DbError = LayerError<DbErrorKind>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DbErrorKind {
    /// The database is down, full or out of reach. A write may or may not have happened.
    Unavailable,
    /// Its URL is invalid, or leads to a database that Cairn cannot use as it is set up.
    Misconfigured,
    SchemaTooNew,
    /// A row or a feature needs replicas of a newer release.
    UpgradeUnfinished,
    /// The session's epoch has moved on: the run was cancelled, or another replica has taken it over.
    LeaseLost,
    SandboxRetired,
    ManifestDamaged,
    ManifestInvalid,
    QueueFull,
    SessionNotFound,
    SessionExists,
    SessionBusy,
    RunNotFound,
    RunIdConflict,
    PreviousRunUnfinished,
    CheckpointNotFound,
    CheckpointExpired,
    ScheduleNotFound,
    ScheduleExists,
    TokenNotFound,
    ShareNotFound,
    WebhookNotFound,
    WebhookExists,
    DeliveryNotFound,
    RequestNotFound,
    RequestResolved,
    SalvageNotFound,
    HeadMoved,
    /// The request makes no sense for what the database holds.
    Unsuitable,
    Internal,
}

impl ErrorKind for DbErrorKind {
    const INTERNAL: Self = Self::Internal;

    fn is_transient(self) -> bool {
        self == Self::Unavailable
    }

    fn reason(self) -> Reason {
        match self {
            Self::Unavailable => Reason::DatabaseUnavailable,
            Self::Misconfigured => Reason::ConfigInvalid,
            Self::SchemaTooNew => Reason::DatabaseTooNew,
            Self::UpgradeUnfinished => Reason::UpgradeUnfinished,
            Self::LeaseLost => Reason::Superseded,
            Self::SandboxRetired => Reason::SandboxLost,
            Self::ManifestDamaged => Reason::ObjectDamaged,
            Self::ManifestInvalid => Reason::CheckpointInvalid,
            Self::QueueFull => Reason::QueueFull,
            Self::SessionNotFound => Reason::SessionNotFound,
            Self::SessionExists => Reason::SessionExists,
            Self::SessionBusy => Reason::SessionBusy,
            Self::RunNotFound => Reason::RunNotFound,
            Self::RunIdConflict => Reason::RunIdConflict,
            Self::PreviousRunUnfinished => Reason::PreviousRunUnfinished,
            Self::CheckpointNotFound => Reason::CheckpointNotFound,
            Self::CheckpointExpired => Reason::CheckpointExpired,
            Self::ScheduleNotFound => Reason::ScheduleNotFound,
            Self::ScheduleExists => Reason::ScheduleExists,
            Self::TokenNotFound => Reason::TokenNotFound,
            Self::ShareNotFound => Reason::ShareNotFound,
            Self::WebhookNotFound => Reason::WebhookNotFound,
            Self::WebhookExists => Reason::WebhookExists,
            Self::DeliveryNotFound => Reason::DeliveryNotFound,
            Self::RequestNotFound => Reason::RequestNotFound,
            Self::RequestResolved => Reason::RequestResolved,
            Self::SalvageNotFound => Reason::SalvageNotFound,
            Self::HeadMoved => Reason::HeadMoved,
            Self::Unsuitable => Reason::InvalidArgument,
            Self::Internal => Reason::Internal,
        }
    }
}

impl From<FormatError> for DbError {
    fn from(error: FormatError) -> Self {
        DbErrorKind::ManifestInvalid.because("a stored manifest cannot be read").caused_by(error)
    }
}
