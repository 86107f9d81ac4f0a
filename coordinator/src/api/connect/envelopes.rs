//! The framing that gRPC and Connect's streams share: a byte of flags, a length of four bytes, and a message.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use cairn_shared::Reason;
use http_body_util::BodyExt;
use hyper::body::Body;
use tonic::Status;

use super::errors;
use crate::api::MAX_REQUEST_BYTES;
use crate::api::bodies::PREFIX_BYTES;

pub const COMPRESSED: u8 = 1;
pub const END_OF_STREAM: u8 = 2;

pub struct Envelopes<B> {
    body: B,
    unread: BytesMut,
}

impl<B: Body<Data = Bytes, Error = Status> + Unpin> Envelopes<B> {
    pub fn new(body: B) -> Self {
        Self { body, unread: BytesMut::new() }
    }

    /// The next message, with its flags. Fails with the error in gRPC's trailers, if they have one.
    pub async fn next(&mut self) -> Result<Option<(u8, Bytes)>, Status> {
        loop {
            if let Some(&[flags, a, b, c, d]) = self.unread.first_chunk::<PREFIX_BYTES>() {
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                if length > MAX_REQUEST_BYTES {
                    return Err(too_large());
                }
                if self.unread.len() >= PREFIX_BYTES + length {
                    self.unread.advance(PREFIX_BYTES);
                    let message = self.unread.split_to(length).freeze();
                    if self.unread.is_empty() {
                        // A stream may now be silent for hours, and should not keep a large buffer meanwhile.
                        self.unread = BytesMut::new();
                    }
                    return Ok(Some((flags, message)));
                }
            }
            match self.body.frame().await.transpose()?.map(|frame| frame.into_data()) {
                Some(Ok(data)) => self.unread.extend_from_slice(&data),
                Some(Err(trailers)) => trailers.trailers_ref().and_then(errors::in_headers).map_or(Ok(()), Err)?,
                None if self.unread.is_empty() => return Ok(None),
                None => {
                    return Err(Reason::InvalidArgument
                        .because(format!("the request ends within a message; {FRAMING}"))
                        .into());
                }
            }
        }
    }
}

const FRAMING: &str = "in a stream, each message follows a zero byte and its length in four bytes";

pub fn envelope(flags: u8, message: &[u8]) -> Bytes {
    let mut envelope = BytesMut::with_capacity(PREFIX_BYTES + message.len());
    envelope.put_u8(flags);
    envelope.put_uint(message.len() as u64, PREFIX_BYTES - 1);
    envelope.put_slice(message);
    envelope.freeze()
}

/// The code is the one that gRPC gives for this.
pub fn too_large() -> Status {
    Status::out_of_range(format!("a message can have at most 16 MiB; {FRAMING}"))
}
