//! The coordinator's side of the plaintext handshake that precedes TLS on a new pipe, for every provider.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use cairn_shared::handshake;
use cairn_shared::handshake::{Greeting, Purpose, VERSION};
use cairn_shared::proto::supervisor::v1::{Claim, ClaimReply, Probe, ProbeReply};
use prost::Message;

use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::Pipe;
use crate::support::error::ErrorKind;

const STEP_TIMEOUT: Duration = Duration::from_secs(30);

/// Claims the supervisor at the other end. Probes may follow, and then `begin_tls`.
pub async fn claim(pipe: &mut impl Pipe, claim: &Claim) -> Result<ClaimReply, SandboxError> {
    greet(pipe).await?;
    check_reply(ask(pipe, Purpose::Claim, claim).await?)
}

pub async fn greet(pipe: &mut impl Pipe) -> Result<(), SandboxError> {
    check_version(run_step(Greeting::receive(pipe)).await?.version.into())
}

/// Whether the sandbox can connect to `address`.
pub async fn probe(pipe: &mut impl Pipe, address: SocketAddr) -> Result<bool, SandboxError> {
    Ok(ask::<ProbeReply>(pipe, Purpose::Probe, &Probe { address: address.to_string() }).await?.reached)
}

pub async fn begin_tls(pipe: &mut impl Pipe) -> Result<(), SandboxError> {
    run_step(Purpose::Tls.send(pipe)).await
}

async fn ask<Reply: Message + Default>(
    pipe: &mut impl Pipe,
    purpose: Purpose,
    message: &impl Message,
) -> Result<Reply, SandboxError> {
    let exchange = async {
        purpose.send(pipe).await?;
        handshake::send_message(pipe, message).await?;
        handshake::receive_message(pipe).await
    };
    run_step(exchange).await
}

/// Greets a supervisor that was claimed earlier, and leaves the pipe ready for TLS.
pub async fn rejoin(pipe: &mut impl Pipe) -> Result<(), SandboxError> {
    // The claim proved that the image works, so a bad greeting is the provider's noise and counts as transient.
    let garbled = |error: io::Error| io::Error::other(error.to_string());
    let greeting = run_step(async { Greeting::receive(pipe).await.map_err(garbled) }).await?;
    check_version(greeting.version.into())?;
    if !greeting.claimed {
        return Err(SandboxErrorKind::Lost.because("the sandbox was replaced by an empty one"));
    }
    begin_tls(pipe).await
}

/// Passes on the reply to a claim only if it is an acceptance, in a version that this coordinator speaks.
pub fn check_reply(reply: ClaimReply) -> Result<ClaimReply, SandboxError> {
    if reply.server_certificate.is_empty() {
        return Err(SandboxErrorKind::Lost.because(format!("the sandbox refused to be claimed: {:?}", reply.refusal)));
    }
    check_version(reply.version).map(|()| reply)
}

fn check_version(version: u32) -> Result<(), SandboxError> {
    if (1..=VERSION.into()).contains(&version) {
        return Ok(());
    }
    Err(SandboxErrorKind::ImageIncompatible.because(format!(
        "the image's supervisor speaks protocol {version}, and this coordinator speaks up to {VERSION}; \
         upgrade the coordinator, or rebuild the image with its `cairn image build`"
    )))
}

/// The error for an image in which no supervisor answers.
pub fn no_supervisor(evidence: impl std::fmt::Display) -> SandboxError {
    SandboxErrorKind::ImageIncompatible.because(format!(
        "the image has no working cairn-supervisor ({evidence}); add one with `cairn image build --base IMAGE`"
    ))
}

async fn run_step<T>(step: impl Future<Output = io::Result<T>>) -> Result<T, SandboxError> {
    let outcome =
        tokio::time::timeout(STEP_TIMEOUT, step).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    outcome.map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => no_supervisor(error),
        _ => SandboxErrorKind::Unreachable.because("the sandbox's supervisor did not answer").caused_by(error),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn other_words_in_place_of_a_greeting_blame_the_image_only_at_the_claim() {
        let pipe = || tokio::io::join(&b"cannot exec in a stopped container: unknown"[..], tokio::io::sink());
        assert_eq!(rejoin(&mut pipe()).await.unwrap_err().kind, SandboxErrorKind::Unreachable);
        assert_eq!(claim(&mut pipe(), &Claim::default()).await.unwrap_err().kind, SandboxErrorKind::ImageIncompatible);
    }
}
