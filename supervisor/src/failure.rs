//! Failures that several of the supervisor's modules report.

use std::time::Duration;

use cairn_shared::{Failure, Reason};

/// The sandbox is not in the state that the coordinator expects, and must be replaced. `fault` completes the sentence
/// "the sandbox ...".
pub fn stale(fault: &str) -> Failure {
    Reason::SandboxStale.because(format!("the sandbox {fault}; the session needs a new sandbox"))
}

pub fn timed_out(timeout: Duration) -> Failure {
    Reason::TurnTimeout
        .because(format!("the turn did not end within {timeout:?}; ask for less, or raise the agent's timeout"))
}
