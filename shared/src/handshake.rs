//! What crosses a new byte pipe before TLS.
//!
//! The supervisor speaks first, with a greeting: [`MAGIC`], then one byte for its protocol version, then 1 if it is
//! claimed and 0 if not. The coordinator answers with one [`Purpose`] byte. For a claim, a `Claim` and a `ClaimReply`
//! follow, each behind a 32-bit big-endian length, and then another purpose byte.

use std::io;

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// It stays 1, because released coordinators refuse a higher one. What a supervisor gains is a [`Capability`].
pub const VERSION: u8 = 1;

const MAGIC: &[u8; 6] = b"cairn\n";
const MESSAGE_BYTES: u32 = 16 * 1024;

/// Something that the supervisors of older images lack. A supervisor names its own in `PingResponse`.
#[derive(Clone, Copy, Debug)]
pub enum Capability {
    /// Captures writes through removed names, and writes through `mmap` that leave no access time.
    TracksHiddenWrites,
}

impl Capability {
    pub const ALL: [Self; 1] = [Self::TracksHiddenWrites];

    /// Its name on the wire, which never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::TracksHiddenWrites => "tracks-hidden-writes",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub version: u8,
    pub claimed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Purpose {
    Claim = b'C',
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
        [Self::Claim, Self::Tls].into_iter().find(|purpose| *purpose as u8 == byte).ok_or_else(|| invalid("no purpose"))
    }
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
