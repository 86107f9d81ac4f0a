//! What can go wrong with a sandbox or its provider.

use cairn_shared::Reason;
use cairn_shared::limits::truncate;

use crate::db::{DbError, DbErrorKind};
use crate::support::error::{ErrorKind, LayerError};

const MAX_REPORTED_MESSAGE_BYTES: usize = 4096;

pub type SandboxError = LayerError<SandboxErrorKind>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SandboxErrorKind {
    /// The provider is down or overloaded.
    ProviderUnavailable,
    /// The provider would refuse the same call again.
    ProviderRefused,
    ImageMissing,
    ImageIncompatible,
    /// The provider did not confine the sandbox as it was asked to.
    Insecure,
    /// The sandbox did not answer, and may still be running.
    Unreachable,
    /// The sandbox will never answer again.
    Lost,
    /// The sandbox was killed for using more than its memory.
    OutOfMemory,
    /// The provider is ending the sandbox, or has ended it, for reasons of its own.
    Evicted,
    /// No node has room for the sandbox.
    Unschedulable,
    QuotaExceeded,
    /// The layer that it was to mount has been removed.
    LayerMissing,
    Misconfigured,
    /// The supervisor answered a call with this error.
    Reported(Reason),
    Database(DbErrorKind),
    Internal,
}

impl ErrorKind for SandboxErrorKind {
    const INTERNAL: Self = Self::Internal;

    fn is_transient(self) -> bool {
        match self {
            Self::ProviderUnavailable | Self::Unreachable => true,
            Self::Database(kind) => kind.is_transient(),
            _ => false,
        }
    }

    fn reason(self) -> Reason {
        match self {
            Self::ProviderUnavailable => Reason::ProviderUnavailable,
            Self::ProviderRefused => Reason::ProviderRefused,
            Self::ImageMissing => Reason::ImageMissing,
            Self::ImageIncompatible => Reason::ImageIncompatible,
            Self::Insecure => Reason::SandboxInsecure,
            Self::Unreachable => Reason::SandboxUnreachable,
            Self::Lost | Self::LayerMissing => Reason::SandboxLost,
            Self::OutOfMemory => Reason::OutOfMemory,
            Self::Evicted => Reason::SandboxEvicted,
            Self::Unschedulable => Reason::SandboxUnschedulable,
            Self::QuotaExceeded => Reason::SandboxQuotaExceeded,
            Self::Misconfigured => Reason::ConfigInvalid,
            Self::Reported(reason) => reason,
            Self::Database(kind) => kind.reason(),
            Self::Internal => Reason::Internal,
        }
    }
}

impl SandboxError {
    pub fn lost(why: &str) -> Self {
        SandboxErrorKind::Lost
            .because(format!("the sandbox is lost: {why}"))
            .with_remedy("send the prompt again, and the head is restored")
    }

    /// `feature` completes the sentence "the image cannot ...".
    pub fn image_too_old(feature: &str) -> Self {
        SandboxErrorKind::ImageIncompatible
            .because(format!("the sandbox's image is from an older release, and cannot {feature}"))
            .with_remedy("rebuild it with `cairn image build`")
    }

    pub fn out_of_memory() -> Self {
        SandboxErrorKind::OutOfMemory
            .because("the sandbox ran out of memory, which counts files on tmpfs")
            .with_remedy("raise the agent's `memory`")
    }

    /// An error that a supervisor sent. A sandbox is untrusted, so a reason that cannot arise inside one, such as
    /// `database_unavailable`, becomes `harness_failed`.
    pub fn reported(reason: Reason, mut message: String) -> Self {
        use Reason::*;
        truncate(&mut message, MAX_REPORTED_MESSAGE_BYTES);
        let reason = match reason {
            AttachmentInvalid | AttachmentsTooLarge | CheckoutFailed | CheckpointInvalid | CheckpointTooLarge
            | CommitNotFound | HarnessCrashed | InterruptIgnored | ModelError | ModelKeyRejected | ModelUnavailable
            | NativeStateMissing | ObjectDamaged | ObjectMissing | OutOfMemory | OutputInvalid | OutputTooLarge
            | SandboxLost | SandboxStale | ScriptFailed | Superseded | TurnTimeout | WorkspaceFull => reason,
            _ => HarnessFailed,
        };
        SandboxErrorKind::Reported(reason).because(message)
    }
}

impl SandboxErrorKind {
    /// Whether the fault lies with this one sandbox, so that a new one may work.
    pub fn needs_new_sandbox(self) -> bool {
        matches!(
            self,
            Self::Lost
                | Self::Evicted
                | Self::Database(DbErrorKind::SandboxRetired)
                | Self::Reported(Reason::HarnessCrashed | Reason::SandboxLost | Reason::SandboxStale)
        )
    }
}

impl From<DbError> for SandboxError {
    fn from(error: DbError) -> Self {
        let kind = SandboxErrorKind::Database(error.kind);
        error.into_kind(kind)
    }
}
