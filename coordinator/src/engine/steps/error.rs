//! Why a turn or a visit stopped short of its commit, and whether another attempt could help.

use cairn_shared::{Failure, Reason};

use crate::db::DbError;
use crate::gateway::RemoteError;
use crate::sandbox::SandboxError;
use crate::storage::StorageError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum TurnError {
    #[error(transparent)]
    Database(#[from] DbError),
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error(transparent)]
    Repository(#[from] RemoteError),
    /// The run itself is at fault, as when it is out of time or its answer does not match its schema.
    #[error(transparent)]
    Run(#[from] Failure),
}

impl TurnError {
    /// Whether starting again in a new sandbox may succeed. That is allowed only before the harness has the prompt.
    pub fn is_worth_retrying(&self) -> bool {
        match self {
            Self::Database(error) => error.is_transient(),
            Self::Storage(error) => error.is_transient(),
            Self::Sandbox(error) => error.is_transient() || error.kind.needs_new_sandbox(),
            Self::Repository(error) => error.is_transient(),
            Self::Run(_) => false,
        }
    }

    /// Whether the store or the sandbox found an object missing, damaged or malformed.
    pub fn is_object_fault(&self) -> bool {
        matches!(self.reason(), Reason::ObjectMissing | Reason::ObjectDamaged | Reason::CheckpointInvalid)
    }

    pub fn reason(&self) -> Reason {
        Failure::from(self.clone()).reason
    }
}

impl From<TurnError> for Failure {
    fn from(error: TurnError) -> Self {
        match error {
            TurnError::Database(error) => error.into(),
            TurnError::Storage(error) => error.into(),
            TurnError::Sandbox(error) => error.into(),
            TurnError::Repository(error) => error.into(),
            TurnError::Run(failure) => failure,
        }
    }
}
