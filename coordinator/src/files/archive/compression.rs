//! Finds the tar archive in what a client sends, which may be compressed.

use std::io;
use std::io::Cursor;

use async_compression::tokio::bufread::{BzDecoder, GzipDecoder, XzDecoder, ZstdDecoder};
use async_compression::zstd::DParameter;
use cairn_shared::archive::{BLOCK, Header, failure, invalid};
use cairn_shared::{Failure, Reason};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::support::units::Size;

/// A decoder may use 128 MiB, which is what `zstd --long` needs and twice what `xz -9` does.
const WINDOW_BITS: u32 = 27;
const STEP_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Compression {
    None,
    Bzip2,
    Gzip,
    Xz,
    Zstd,
}

/// Copies the archive in `source` to `tar`, decompressing it if need be, and then closes `tar`. Fails if a compressed
/// archive expands to more than `most_bytes`.
pub async fn decompress(
    mut source: impl AsyncBufRead + Send + Unpin,
    mut tar: impl AsyncWrite + Unpin,
    most_bytes: u64,
) -> Result<(), Failure> {
    let mut start = Vec::new();
    (&mut source).take(BLOCK as u64).read_to_end(&mut start).await.map_err(failure)?;
    let compression = recognise(&start)?;
    let (mut source, mut written, mut buffer) = (Cursor::new(start).chain(source), 0, vec![0; STEP_BYTES]);
    // Parallel compressors write many streams, one after another.
    loop {
        let mut decoder = compression.decoder(&mut source);
        while let count @ 1.. = decoder.read(&mut buffer).await.map_err(failure)? {
            written += count as u64;
            if compression != Compression::None && written > most_bytes {
                return Err(Reason::CheckpointTooLarge.because(format!(
                    "the archive expands to more than {}; leave out what is excluded, or raise limits.checkpoint_size",
                    Size(most_bytes)
                )));
            }
            tar.write_all(&buffer[..count]).await.map_err(failure)?;
        }
        drop(decoder);
        if !skip_zeros(&mut source).await.map_err(failure)? {
            return tar.shutdown().await.map_err(failure);
        }
        // A long series of empty streams would never await anything, and the import must stay cancellable.
        tokio::task::yield_now().await;
    }
}

fn recognise(start: &[u8]) -> Result<Compression, Failure> {
    let other = |what: &str| {
        Err(invalid(format!(
            "this is {what}; unpack it and import the folder, or send a tar archive, \
             which may be compressed with gzip, zstd, xz or bzip2"
        )))
    };
    match start {
        // Test for plain tar first: it begins with a file's name, which could look like any of the magic numbers below.
        _ if start.try_into().map(Header).is_ok_and(|first| first.is_end() || first.has_right_checksum()) => {
            Ok(Compression::None)
        }
        [0x1f, 0x8b, ..] => Ok(Compression::Gzip),
        // The second is a frame of metadata, which `pzstd` begins with.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Compression::Zstd),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Ok(Compression::Xz),
        [b'B', b'Z', b'h', ..] => Ok(Compression::Bzip2),
        [b'P', b'K', 3 | 5 | 7, ..] => other("a zip archive"),
        [b'7', b'z', 0xbc, 0xaf, ..] => other("a 7z archive"),
        [b'R', b'a', b'r', b'!', ..] => other("a RAR archive"),
        [0x04, 0x22, 0x4d, 0x18, ..] => other("compressed with lz4"),
        [b'L', b'Z', b'I', b'P', ..] => other("compressed with lzip"),
        [0x5d, 0, 0, ..] => other("compressed with lzma"),
        [0x1f, 0x9d, ..] => other("compressed with compress"),
        [] => Err(invalid("the archive is empty; check the command that makes it")),
        _ if start.len() < BLOCK => other("not a whole tar archive"),
        _ => other("not a tar archive, or its first header is damaged"),
    }
}

impl Compression {
    /// A decoder that reads one compressed stream, and leaves what follows it in `source`.
    fn decoder<'a>(self, source: &'a mut (impl AsyncBufRead + Send + Unpin)) -> Box<dyn AsyncRead + Send + Unpin + 'a> {
        match self {
            Self::None => Box::new(source),
            Self::Bzip2 => Box::new(BzDecoder::new(source)),
            Self::Gzip => Box::new(GzipDecoder::new(source)),
            Self::Xz => Box::new(XzDecoder::with_mem_limit(source, 1 << WINDOW_BITS)),
            Self::Zstd => Box::new(ZstdDecoder::with_params(source, &[DParameter::window_log_max(WINDOW_BITS)])),
        }
    }
}

/// Skips zero bytes, and returns whether any data follows them. bsdtar pads what it writes to a pipe with zeros, even
/// when it compresses.
async fn skip_zeros(source: &mut (impl AsyncBufRead + Unpin)) -> io::Result<bool> {
    loop {
        let bytes = source.fill_buf().await?;
        match bytes.iter().take_while(|byte| **byte == 0).count() {
            0 => return Ok(!bytes.is_empty()),
            zeros => source.consume(zeros),
        }
    }
}
