//! Which of AgentCore's failures may pass. Only calls that are harmless to repeat may be retried here.

use std::error::Error;
use std::time::Duration;

use aws_sdk_bedrockagentcore::error::{ProvideErrorMetadata, SdkError};
use cairn_shared::failure::chain;
use cairn_shared::{Failure, Reason};
use tokio::time::{Instant, sleep, timeout_at};

use crate::aws::{Backoff, remedy_for_unsent};

/// How often a call may fail for other reasons than being told to wait.
const FAILURES: u32 = 4;

/// Why one attempt failed.
pub enum Fault {
    /// Nothing ran: the caller is throttled, or the microVM is starting or stopping.
    Wait(String),
    /// The call may or may not have had its effect.
    Unknown(String),
    /// The container did not start, or answered with an error that AgentCore does not pass on.
    Container(String),
    NotFound(String),
    Final(Failure),
}

impl Fault {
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
        Self::Final(Reason::ProviderRefused.because(format!("{cause}; {remedy}")))
    }

    pub fn unanswered(error: &(dyn Error + 'static)) -> Self {
        let cause = format!("cannot reach AgentCore: {}", chain(error));
        match remedy_for_unsent(error) {
            Some(remedy) => Self::Final(Reason::ProviderRefused.because(format!("{cause}; {remedy}"))),
            None => Self::Unknown(cause),
        }
    }
}

impl<E: Error + ProvideErrorMetadata + 'static> From<SdkError<E>> for Fault {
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

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Wait(cause) | Fault::Unknown(cause) => Reason::ProviderUnavailable
                .because(format!("{cause}; check the network and the service, and try again")),
            Fault::Container(cause) => Reason::SandboxUnreachable.because(cause),
            Fault::NotFound(cause) => {
                Reason::ProviderRefused.because(format!("{cause}; check the agent's runtime_arn and runtime_qualifier"))
            }
            Fault::Final(failure) => failure,
        }
    }
}

/// Repeats `attempt` while that may help, for no longer than `patience` in all.
pub async fn persist<T, F>(patience: Duration, attempt: impl Fn() -> F) -> Result<T, Fault>
where
    F: Future<Output = Result<T, Fault>>,
{
    let deadline = Instant::now() + patience;
    let (mut backoff, mut failures) = (Backoff::default(), 0);
    loop {
        let fault = match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(fault)) => fault,
            Err(_) => return Err(Fault::Unknown(format!("AgentCore did not answer within {patience:?}"))),
        };
        match fault {
            Fault::Wait(_) => {}
            Fault::Unknown(_) | Fault::Container(_) => failures += 1,
            Fault::NotFound(_) | Fault::Final(_) => return Err(fault),
        }
        let pause = backoff.next_pause();
        if failures == FAILURES || Instant::now() + pause >= deadline {
            return Err(fault);
        }
        sleep(pause).await;
    }
}
