//! What can go wrong with stored checkpoints.

use cairn_shared::Reason;
use cairn_shared::format::FormatError;

use super::store::StoreError;
use crate::db::{DbError, DbErrorKind};
use crate::support::error::{ErrorKind, LayerError};

pub type StorageError = LayerError<StorageErrorKind>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageErrorKind {
    /// An object that a checkpoint needs is gone.
    Missing,
    /// An object is not as it was written.
    Damaged,
    /// What a sender offered breaks the format.
    Invalid,
    /// The checkpoint is over one of the server's limits.
    TooLarge,
    /// A turn's checkpoint could not be restored within its sandbox's memory.
    TurnDoesNotFit,
    /// The same, for an import.
    ImportDoesNotFit,
    /// The workspace or the home is over the agent's size for it.
    OverSize,
    TranscriptMissing,
    TranscriptRewritten,
    /// The store failed. Retrying for `store.retry_for` did not help, or could not.
    StoreUnavailable,
    StoreFull,
    /// The store belongs to another database.
    StoreMismatch,
    Misconfigured,
    Database(DbErrorKind),
    Internal,
}

impl ErrorKind for StorageErrorKind {
    const INTERNAL: Self = Self::Internal;

    fn is_transient(self) -> bool {
        matches!(self, Self::Database(kind) if kind.is_transient())
    }

    fn reason(self) -> Reason {
        match self {
            Self::Missing => Reason::ObjectMissing,
            Self::Damaged => Reason::ObjectDamaged,
            Self::Invalid => Reason::CheckpointInvalid,
            Self::TooLarge => Reason::CheckpointTooLarge,
            Self::TurnDoesNotFit => Reason::OutOfMemory,
            Self::ImportDoesNotFit | Self::OverSize => Reason::WorkspaceFull,
            Self::TranscriptMissing => Reason::NativeStateMissing,
            Self::TranscriptRewritten => Reason::TranscriptRewritten,
            Self::StoreUnavailable => Reason::StoreUnavailable,
            Self::StoreFull => Reason::StoreFull,
            Self::StoreMismatch => Reason::StoreMismatch,
            Self::Misconfigured => Reason::ConfigInvalid,
            Self::Database(kind) => kind.reason(),
            Self::Internal => Reason::Internal,
        }
    }
}

impl StorageErrorKind {
    /// Whether stored data has been lost.
    pub fn is_data_loss(self) -> bool {
        matches!(self, Self::Missing | Self::Damaged)
    }

    /// An error for lost data, with its remedy.
    pub(super) fn with_recovery(self, message: impl Into<String>) -> StorageError {
        self.because(message).with_remedy("check the store to see which turns it affects, and rewind to an intact one")
    }
}

impl From<StoreError> for StorageError {
    fn from(error: StoreError) -> Self {
        let message = error.to_string();
        match error {
            StoreError::Missing(_) => StorageErrorKind::Missing.with_recovery(message),
            StoreError::Truncated(_) => StorageErrorKind::Damaged.with_recovery(message),
            StoreError::Full(_) => StorageErrorKind::StoreFull.because(message),
            StoreError::Unavailable(_) => StorageErrorKind::StoreUnavailable.because(message),
        }
        .caused_by(error)
    }
}

impl From<DbError> for StorageError {
    fn from(error: DbError) -> Self {
        let kind = match error.kind {
            DbErrorKind::ManifestDamaged => StorageErrorKind::Damaged,
            kind => StorageErrorKind::Database(kind),
        };
        error.into_kind(kind)
    }
}

impl From<FormatError> for StorageError {
    fn from(error: FormatError) -> Self {
        StorageErrorKind::Invalid.because("the checkpoint breaks the stored format").caused_by(error)
    }
}
