//! Protobuf for gRPC, with a bound on what a message can become.
//!
//! A limit on its length is not enough: two bytes on the wire can decode to an event of hundreds.

use std::marker::PhantomData;

use bytes::Buf;
use prost::{DecodeError, Message};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::{ProstCodec, ProstEncoder};

/// Twice what a full batch of the smallest objects or events has.
const MOST_FIELDS: usize = 1 << 16;

pub struct BoundedCodec<T, U>(ProstCodec<T, U>);

pub struct BoundedDecoder<U>(PhantomData<U>);

impl<T, U> Default for BoundedCodec<T, U> {
    fn default() -> Self {
        Self(ProstCodec::default())
    }
}

impl<T: Message + Send + 'static, U: Message + Default + Send + 'static> Codec for BoundedCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = BoundedDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        self.0.encoder()
    }

    fn decoder(&mut self) -> Self::Decoder {
        BoundedDecoder(PhantomData)
    }
}

impl<U: Message + Default> Decoder for BoundedDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        decode(buffer.copy_to_bytes(buffer.remaining())).map(Some)
    }
}

fn decode<U: Message + Default>(bytes: bytes::Bytes) -> Result<U, Status> {
    let malformed = |cause: String| Status::from(crate::Reason::InvalidArgument.because(cause));
    if count_fields(&bytes).map_err(|error| malformed(error.to_string()))? > MOST_FIELDS {
        return Err(malformed(format!("a message has more than {MOST_FIELDS} fields")));
    }
    U::decode(bytes).map_err(|error| malformed(error.to_string()))
}

/// Counts each element of a repeated field, and nothing inside one.
pub(crate) fn count_fields(mut message: &[u8]) -> Result<usize, DecodeError> {
    let mut count = 0;
    while !message.is_empty() {
        let (tag, wire_type) = prost::encoding::decode_key(&mut message)?;
        prost::encoding::skip_field(wire_type, tag, &mut message, Default::default())?;
        count += 1;
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::supervisor::v1::ReadEventsResponse;

    #[test]
    fn a_flood_of_empty_events_is_refused_before_it_is_decoded() {
        let empty_events = |count: usize| decode::<ReadEventsResponse>([0x0a, 0x00].repeat(count).into());
        assert_eq!(empty_events(100).unwrap().events.len(), 100);
        assert!(empty_events(4 << 20).is_err());
    }
}
