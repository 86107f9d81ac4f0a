//! Protobuf for gRPC, with a bound on what a message can become.
//!
//! A limit on its length is not enough: two bytes on the wire can decode to an event of hundreds.

use std::marker::PhantomData;

use bytes::Buf;
use prost::encoding::{WireType, decode_key, decode_varint, skip_field};
use prost::{DecodeError, Message, Name};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::{ProstCodec, ProstEncoder};

/// Twice what a full batch of the smallest objects or events has.
const MOST_FIELDS: usize = 1 << 16;
/// The elements of all the lists in one message, at any depth.
pub const MOST_ELEMENTS: usize = 1 << 18;

/// A field's number, whether it is a list, and the index of its type in [`SHAPES`] if that is a message.
type Field = (u32, bool, Option<usize>);

/// Every message's name, with those of its fields that are lists or messages. No message contains itself.
const SHAPES: &[(&str, &[Field])] = include!(concat!(env!("OUT_DIR"), "/shapes.rs"));

pub struct BoundedCodec<T, U>(ProstCodec<T, U>);

pub struct BoundedDecoder<U>(PhantomData<U>);

impl<T, U> Default for BoundedCodec<T, U> {
    fn default() -> Self {
        Self(ProstCodec::default())
    }
}

impl<T: Message + Send + 'static, U: Name + Default + Send + 'static> Codec for BoundedCodec<T, U> {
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

impl<U: Name + Default> Decoder for BoundedDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        decode(buffer.copy_to_bytes(buffer.remaining())).map(Some)
    }
}

fn decode<U: Name + Default>(bytes: bytes::Bytes) -> Result<U, Status> {
    let malformed = |cause: String| Status::from(crate::Reason::InvalidArgument.because(cause));
    if count_fields(&bytes).map_err(|error| malformed(error.to_string()))? > MOST_FIELDS {
        return Err(malformed(format!("a message has more than {MOST_FIELDS} fields")));
    }
    let name = U::full_name();
    let fields = SHAPES.iter().find(|(other, _)| *other == name).map_or(&[][..], |(_, fields)| fields);
    if count_elements(&bytes, fields).map_err(|error| malformed(error.to_string()))? > MOST_ELEMENTS {
        return Err(malformed(format!("a message's lists have more than {MOST_ELEMENTS} elements")));
    }
    U::decode(bytes).map_err(|error| malformed(error.to_string()))
}

/// Counts each element of a repeated field, and nothing inside one.
pub(crate) fn count_fields(mut message: &[u8]) -> Result<usize, DecodeError> {
    let mut count = 0;
    while !message.is_empty() {
        let (tag, wire_type) = decode_key(&mut message)?;
        skip_field(wire_type, tag, &mut message, Default::default())?;
        count += 1;
    }
    Ok(count)
}

fn count_elements(mut message: &[u8], fields: &[Field]) -> Result<usize, DecodeError> {
    let mut count = 0;
    while !message.is_empty() && count <= MOST_ELEMENTS {
        let (tag, wire_type) = decode_key(&mut message)?;
        let before = message;
        skip_field(wire_type, tag, &mut message, Default::default())?;
        let Some((_, is_list, shape)) = fields.iter().find(|(number, ..)| *number == tag) else { continue };
        count += usize::from(*is_list);
        if let (Some(shape), WireType::LengthDelimited) = (shape, wire_type) {
            let mut inner = &before[..before.len() - message.len()];
            decode_varint(&mut inner)?;
            count += count_elements(inner, SHAPES[*shape].1)?;
        }
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use tonic::codegen::http::uri::PathAndQuery;
    use tonic::{Request, Response};

    use super::*;
    use crate::proto::supervisor::v1::ReadEventsResponse;
    use crate::proto::v1::agent_service_client::AgentServiceClient;
    use crate::proto::v1::agent_service_server::{AgentService, AgentServiceServer};
    use crate::proto::v1::{
        CreateRunRequest, GetAgentRequest, GetAgentResponse, ListAgentsRequest, ListAgentsResponse, Submission,
    };

    /// A service that lists this many empty agents.
    struct EmptyAgents(usize);

    fn empty_agents(count: usize) -> ListAgentsResponse {
        ListAgentsResponse { agents: vec![Default::default(); count], ..Default::default() }
    }

    #[tonic::async_trait]
    impl AgentService for EmptyAgents {
        async fn get_agent(&self, _: Request<GetAgentRequest>) -> Result<Response<GetAgentResponse>, Status> {
            Ok(Response::new(GetAgentResponse::default()))
        }

        async fn list_agents(&self, _: Request<ListAgentsRequest>) -> Result<Response<ListAgentsResponse>, Status> {
            Ok(Response::new(empty_agents(self.0)))
        }
    }

    #[tokio::test]
    async fn a_generated_client_refuses_a_reply_with_too_many_fields() {
        let list = async |count| {
            let mut client = AgentServiceClient::new(AgentServiceServer::new(EmptyAgents(count)));
            client.list_agents(ListAgentsRequest::default()).await.map(|reply| reply.get_ref().agents.len())
        };
        assert_eq!(list(100).await.unwrap(), 100);
        assert!(list(MOST_FIELDS + 1).await.unwrap_err().message().contains("fields"));
    }

    #[tokio::test]
    async fn a_generated_server_refuses_a_request_with_too_many_fields() {
        // On the wire, a list of empty agents is also a valid `GetAgentRequest` that repeats its `name` field.
        let get = async |count| {
            let mut client = tonic::client::Grpc::new(AgentServiceServer::new(EmptyAgents(0)));
            let path = PathAndQuery::from_static("/cairn.v1.AgentService/GetAgent");
            client.unary(Request::new(empty_agents(count)), path, ProstCodec::<_, GetAgentResponse>::default()).await
        };
        get(100).await.unwrap();
        assert!(get(MOST_FIELDS + 1).await.unwrap_err().message().contains("fields"));
    }

    #[test]
    fn the_supervisors_stubs_use_the_same_codec() {
        let stubs = include_str!(concat!(env!("OUT_DIR"), "/cairn.supervisor.v1.rs"));
        assert!(stubs.contains("BoundedCodec") && !stubs.contains("ProstCodec"));
    }

    #[test]
    fn a_flood_of_empty_events_is_refused_before_it_is_decoded() {
        let empty_events = |count: usize| decode::<ReadEventsResponse>([0x0a, 0x00].repeat(count).into());
        assert_eq!(empty_events(100).unwrap().events.len(), 100);
        assert!(empty_events(4 << 20).is_err());
    }

    #[test]
    fn so_is_a_flood_inside_a_message() {
        let attachments = |count: usize| {
            let submission = Submission { attachments: vec![Default::default(); count], ..Default::default() };
            decode::<CreateRunRequest>(CreateRunRequest { submission: Some(submission) }.encode_to_vec().into())
        };
        assert_eq!(attachments(100).unwrap().submission.unwrap().attachments.len(), 100);
        assert!(attachments(MOST_ELEMENTS + 1).is_err());
    }

    #[test]
    fn no_message_contains_itself() {
        fn is_shallow(fields: &[Field], depth: usize) -> bool {
            depth > 0 && fields.iter().filter_map(|field| field.2).all(|shape| is_shallow(SHAPES[shape].1, depth - 1))
        }
        assert!(SHAPES.iter().all(|(_, fields)| is_shallow(fields, 12)));
    }
}

#[cfg(test)]
mod properties {
    use proptest::prelude::*;

    use super::*;
    use crate::proto::v1::CreateRunRequest;

    proptest! {
        #[test]
        fn the_bounds_refuse_nothing_small_that_decodes(bytes in prop::collection::vec(prop_oneof![0..3_u8, Just(0x0a), Just(0x2a), any::<u8>()], 0..12)) {
            prop_assert_eq!(decode::<CreateRunRequest>(bytes.clone().into()).ok(), CreateRunRequest::decode(&bytes[..]).ok());
        }
    }
}
