//! Classifies AgentCore's errors, and retries the transient ones. Only idempotent calls may be retried here.

use std::error::Error;
use std::time::Duration;

use aws_sdk_bedrockagentcore::error::{ProvideErrorMetadata, SdkError};
use cairn_shared::failure::chain;
use tokio::time::{Instant, sleep, timeout_at};

use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::aws;
use crate::support::aws::remedy_for_unsent;
use crate::support::error::ErrorKind;

/// The most failed attempts at one call. `AttemptError::Wait` does not count.
const MAX_FAILURES: u32 = 4;

/// Why one attempt failed.
pub enum AttemptError {
    /// Nothing ran: the caller is throttled, or the microVM is starting or stopping.
    Wait(String),
    /// The call may or may not have had its effect.
    Unknown(String),
    /// The container did not start, or answered with an error that AgentCore does not pass on.
    Container(String),
    NotFound(String),
    Final(SandboxError),
}

impl AttemptError {
    pub fn from_status(status: u16, name: &str, message: &str) -> Self {
        let cause = format!("AgentCore answered {status} {name} {message}").trim_end_matches([' ', '.']).to_owned();
        let remedy = match status {
            409 | 429 => return Self::Wait(cause),
            424 => return Self::Container(cause),
            404 => return Self::NotFound(cause),
            408 | 500.. => return Self::Unknown(cause),
            401 | 403 => "check the coordinator's AWS credentials, and its IAM policy against docs/agentcore.md",
            402 => "lower the agent's `warm` and `spare`, or ask AWS to raise the quota",
            _ => "check the agent's runtime_arn, and the runtime's settings against docs/agentcore.md",
        };
        Self::Final(SandboxErrorKind::ProviderRefused.because(format!("{cause}; {remedy}")))
    }

    pub fn unanswered(error: &(dyn Error + 'static)) -> Self {
        let cause = format!("cannot reach AgentCore: {}", chain(error));
        match remedy_for_unsent(error) {
            Some(remedy) => Self::Final(SandboxErrorKind::ProviderRefused.because(format!("{cause}; {remedy}"))),
            None => Self::Unknown(cause),
        }
    }
}

impl<E: Error + ProvideErrorMetadata + 'static> From<SdkError<E>> for AttemptError {
    fn from(error: SdkError<E>) -> Self {
        match error.raw_response().map(|response| response.status()).filter(|status| !status.is_success()) {
            Some(status) => Self::from_status(
                status.as_u16(),
                error.code().unwrap_or_default(),
                error.message().unwrap_or_default(),
            ),
            None => Self::unanswered(&error),
        }
    }
}

impl From<AttemptError> for SandboxError {
    fn from(error: AttemptError) -> Self {
        match error {
            AttemptError::Wait(cause) | AttemptError::Unknown(cause) => SandboxErrorKind::ProviderUnavailable
                .because(format!("{cause}; check the network and the service, and try again")),
            AttemptError::Container(cause) => SandboxErrorKind::Unreachable.because(cause),
            AttemptError::NotFound(cause) => SandboxErrorKind::ProviderRefused
                .because(format!("{cause}; check the agent's runtime_arn and runtime_qualifier")),
            AttemptError::Final(error) => error,
        }
    }
}

/// Repeats `attempt` while that may help, for no longer than `limit` in all.
pub async fn retry<T, F>(limit: Duration, attempt: impl Fn() -> F) -> Result<T, AttemptError>
where
    F: Future<Output = Result<T, AttemptError>>,
{
    let deadline = Instant::now() + limit;
    let (mut backoff, mut failures) = (aws::backoff(), 0);
    loop {
        let error = match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error,
            Err(_) => return Err(AttemptError::Unknown(format!("AgentCore did not answer within {limit:?}"))),
        };
        match error {
            AttemptError::Wait(_) => {}
            AttemptError::Unknown(_) | AttemptError::Container(_) => failures += 1,
            AttemptError::NotFound(_) | AttemptError::Final(_) => return Err(error),
        }
        let pause = backoff.next_pause();
        if failures == MAX_FAILURES || Instant::now() + pause >= deadline {
            return Err(error);
        }
        sleep(pause).await;
    }
}
