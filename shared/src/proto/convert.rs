//! Converts the types that the coordinator and the supervisor share to and from their protobuf messages.

use super::v1;
use crate::Failure;
use crate::attachment::Attachment;
use crate::harness::HarnessKind;
use crate::turn::{StopReason, Usage};

impl From<Attachment> for v1::Attachment {
    fn from(Attachment { filename, content }: Attachment) -> Self {
        Self { filename, content }
    }
}

impl From<v1::Attachment> for Attachment {
    fn from(v1::Attachment { filename, content }: v1::Attachment) -> Self {
        Self { filename, content }
    }
}

impl From<Usage> for v1::Usage {
    fn from(Usage { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost_usd }: Usage) -> Self {
        Self { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost_usd }
    }
}

impl From<v1::Usage> for Usage {
    fn from(usage: v1::Usage) -> Self {
        let v1::Usage { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost_usd } = usage;
        Self { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cost_usd }
    }
}

/// The value of a `cairn.v1.StopReason` field.
impl From<StopReason> for i32 {
    fn from(reason: StopReason) -> Self {
        match reason {
            StopReason::EndTurn => v1::StopReason::EndTurn.into(),
            StopReason::MaxSteps => v1::StopReason::MaxSteps.into(),
            StopReason::Budget => v1::StopReason::Budget.into(),
            StopReason::Unknown(number) => number,
        }
    }
}

impl From<i32> for StopReason {
    fn from(number: i32) -> Self {
        match v1::StopReason::try_from(number) {
            Ok(v1::StopReason::Unspecified | v1::StopReason::EndTurn) => Self::EndTurn,
            Ok(v1::StopReason::MaxSteps) => Self::MaxSteps,
            Ok(v1::StopReason::Budget) => Self::Budget,
            Err(_) => Self::Unknown(number),
        }
    }
}

impl From<HarnessKind> for v1::Harness {
    fn from(kind: HarnessKind) -> Self {
        match kind {
            HarnessKind::Claude => Self::Claude,
            HarnessKind::Codex => Self::Codex,
            HarnessKind::Shell => Self::Shell,
        }
    }
}

impl From<Failure> for v1::RunError {
    fn from(failure: Failure) -> Self {
        Self { reason: failure.reason.name().to_owned(), message: failure.message }
    }
}
