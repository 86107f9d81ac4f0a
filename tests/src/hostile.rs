//! Inputs and clients that cost a server as much as they can.

use std::net::SocketAddr;

use cairn_shared::proto::v1::import_session_request::Part;
use cairn_shared::proto::v1::{ImportHeader, ImportSessionRequest, Submission};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Map, Value, json};
use tokio::net::TcpStream;
use tokio_stream::StreamExt;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::rig::{Client, submission};

/// A `shell` turn whose answer, 120 nested arrays, passes through a chain of `references` at each level.
pub fn deep_schema(session: &str, references: usize) -> Submission {
    let link = |number: usize| (format!("{number}"), json!({ "$ref": format!("#/$defs/{}", number + 1) }));
    let mut definitions: Map<_, _> = (0..references).map(link).collect();
    definitions.insert(references.to_string(), json!({ "items": { "$ref": "#" } }));
    answering(session, &json!({ "$ref": "#/$defs/0", "$defs": definitions }), &("[".repeat(120) + &"]".repeat(120)))
}

/// One whose answer is an expression `depth` deep, which a validator explores four ways at each level.
pub fn branching_schema(session: &str, depth: usize, leaf: Value) -> Submission {
    let operation =
        |name: &str| json!({ "type": "object", "properties": { "op": { "const": name }, "arg": { "$ref": "#" } } });
    let choices: Vec<_> =
        ["a", "b", "c", "d"].map(operation).into_iter().chain([json!({ "type": "number" })]).collect();
    let answer = (0..depth).fold(leaf, |inner, _| json!({ "op": "d", "arg": inner }));
    answering(session, &json!({ "anyOf": choices }), &answer.to_string())
}

fn answering(session: &str, schema: &Value, answer: &str) -> Submission {
    Submission { output_schema: schema.to_string(), ..submission("shell", session, &format!("echo '{answer}'")) }
}

/// Connections that send nothing. It leaves out those that cannot be made.
pub async fn silent_connections(address: SocketAddr, count: usize) -> Vec<TcpStream> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let mut connections = Vec::new();
    for _ in 0..count {
        let connecting = tokio::time::timeout(std::time::Duration::from_secs(10), TcpStream::connect(address));
        let Ok(Ok(connection)) = connecting.await else { break };
        connections.push(connection);
    }
    connections
}

/// An import that sends its header and then `start`, unless that is empty, and never ends. It resolves to its refusal.
pub fn stalled_import(client: &Client, start: &[u8]) -> AbortOnDropHandle<Status> {
    let header = Part::Header(ImportHeader { agent: "shell".into(), ..ImportHeader::default() });
    let parts = [header].into_iter().chain((!start.is_empty()).then(|| Part::Data(start.to_vec())));
    let parts = tokio_stream::iter(parts).map(|part| ImportSessionRequest { part: Some(part) });
    let mut sessions = client.sessions();
    let call = async move { sessions.import_session(parts.chain(tokio_stream::pending())).await.unwrap_err() };
    AbortOnDropHandle::new(tokio::spawn(call))
}
