//! The plaintext handshake on a new byte pipe between a coordinator and a supervisor, before TLS starts.
//!
//! 1. The supervisor sends a [`Greeting`]: the magic bytes, one byte for its protocol version, and one byte that is 1
//!    if it has been claimed and 0 if not.
//! 2. The coordinator sends one [`Purpose`] byte, which asks to claim the sandbox, to probe its network or to start TLS.
//! 3. For a claim, the coordinator sends a `Claim` and the supervisor a `ClaimReply`, each after its length as a 32-bit
//!    big-endian number. A `Probe` and its `ProbeReply` go the same way, and only after a claim. Then step 2 is repeated.

use std::io;

use prost::Message;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::proto::supervisor::v1::Claim;

/// The protocol version. It must stay 1, because released coordinators refuse a higher one. Announce a new feature as a
/// [`Capability`] instead.
pub const VERSION: u8 = 1;

/// What a Docker image has, which must be known before its supervisor can be asked. `cairn image build` puts it in the
/// label `cairn.layout`. Since 2, the supervisor has the modes `attached` and `hold`, and `/opt/cairn` has the folders
/// for layers and a hosts file.
pub const IMAGE_LAYOUT: u32 = 2;

/// Where a supervisor listens in a pod.
pub const POD_PORT: u16 = 7410;
/// The folder that the supervisor makes in each of a pod's volumes, to be mounted in its place.
pub const POD_SUBFOLDER: &str = "own";

const MAGIC: &[u8; 6] = b"cairn\n";
const MESSAGE_BYTES: u32 = 16 * 1024;

/// A feature that the supervisors in older images lack. A supervisor lists those that it has in `PingResponse`.
#[derive(Clone, Copy, Debug)]
pub enum Capability {
    /// Its captures also find writes through a name that was since deleted, and writes through `mmap` that update none
    /// of the file's timestamps.
    TracksHiddenWrites,
    /// It takes steers, interrupts and answers, opens requests, and knows every mode and `context_window`.
    Inputs,
    /// It can stop a turn on request, and capture one that has failed.
    Salvage,
    /// It can run a person's command instead of a turn.
    Visits,
    /// It can capture a checkout before the first turn.
    Checkouts,
    /// It knows `project_settings`, services, extensions and Codex's own settings.
    Projects,
    /// It can fill and open layers, restore only a difference, and start its harness before it has a turn.
    Layers,
    /// It runs set-up and start scripts, and can move an existing checkout to another commit.
    Environments,
    /// It can have Claude Code speak Bedrock's API to the gateway.
    Bedrock,
}

impl Capability {
    pub const ALL: [Self; 9] = [
        Self::TracksHiddenWrites,
        Self::Inputs,
        Self::Salvage,
        Self::Visits,
        Self::Checkouts,
        Self::Projects,
        Self::Layers,
        Self::Environments,
        Self::Bedrock,
    ];

    /// Its name on the wire, which never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::TracksHiddenWrites => "tracks-hidden-writes",
            Self::Inputs => "inputs",
            Self::Salvage => "salvage",
            Self::Visits => "visits",
            Self::Checkouts => "checkouts",
            Self::Projects => "projects",
            Self::Layers => "layers",
            Self::Environments => "environments",
            Self::Bedrock => "bedrock",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub version: u8,
    pub claimed: bool,
}

/// What the coordinator wants to do next on the pipe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Purpose {
    Claim = b'C',
    Probe = b'P',
    Tls = b'T',
}

impl Greeting {
    pub async fn send(self, pipe: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        send_bytes(pipe, &[&MAGIC[..], &[self.version, self.claimed.into()]].concat()).await
    }

    /// Fails with `InvalidData` if something other than a supervisor is speaking.
    pub async fn receive(pipe: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut bytes = [0; 8];
        pipe.read_exact(&mut bytes).await?;
        match bytes {
            [magic @ .., version, claimed] if &magic == MAGIC => Ok(Self { version, claimed: claimed != 0 }),
            _ => Err(invalid(format!("expected a supervisor's greeting, got \"{}\"", bytes.escape_ascii()))),
        }
    }
}

impl Purpose {
    pub async fn send(self, pipe: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        send_bytes(pipe, &[self as u8]).await
    }

    pub async fn receive(pipe: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let byte = pipe.read_u8().await?;
        [Self::Claim, Self::Probe, Self::Tls]
            .into_iter()
            .find(|purpose| *purpose as u8 == byte)
            .ok_or_else(|| invalid("expected a claim, a probe or the start of TLS"))
    }
}

/// A supervisor that others can reach before its coordinator does is started with this, and accepts no other claim.
pub fn claim_digest(claim: &Claim) -> String {
    hex::encode(Sha256::new().chain_update(&claim.nonce).chain_update(&claim.client_certificate).finalize())
}

pub async fn send_message(pipe: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    let body = message.encode_to_vec();
    let length = u32::try_from(body.len()).map_err(invalid)?;
    send_bytes(pipe, &[&length.to_be_bytes()[..], &body].concat()).await
}

pub async fn receive_message<M: Message + Default>(pipe: &mut (impl AsyncRead + Unpin)) -> io::Result<M> {
    let length = pipe.read_u32().await?;
    if length > MESSAGE_BYTES {
        return Err(invalid("the handshake message is too long"));
    }
    let mut body = vec![0; length as usize];
    pipe.read_exact(&mut body).await?;
    M::decode(&*body).map_err(invalid)
}

async fn send_bytes(pipe: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    pipe.write_all(bytes).await?;
    pipe.flush().await
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}
