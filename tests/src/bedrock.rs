//! A stand-in for Amazon Bedrock's `InvokeModel` and `InvokeModelWithResponseStream`, in front of the scripted model.
//!
//! It checks signatures with the tests' own verifier, and builds its frames without AWS's libraries.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::agentcore::sigv4::Verifier;
use crate::web::{Reply, Visit, WebServer, reply};

pub const KEYS: Verifier =
    Verifier { key_id: "AKIADUMMYBEDROCK", secret: "dummy-aws-secret", region: "eu-west-1", service: "bedrock" };

pub async fn start(model_url: String) -> WebServer {
    WebServer::start_with(None, move |visit| answer(model_url.clone(), visit)).await
}

async fn answer(model_url: String, visit: Visit) -> Reply {
    let (mut head, ()) = http::Request::post(&visit.target).body(()).unwrap().into_parts();
    head.headers = visit.headers.clone();
    if let Err(fault) = KEYS.verify(&head, &visit.body, jiff::Timestamp::now()) {
        // AWS quotes the canonical request, with the session's token in it.
        let quoted = visit.header("x-amz-security-token").unwrap_or_default();
        return error(403, "InvalidSignatureException", &format!("{fault}: x-amz-security-token:{quoted}"));
    }
    let ["", "model", model, operation] = visit.target.split('/').collect::<Vec<_>>()[..] else {
        return error(404, "UnknownOperationException", "no such operation");
    };
    let mut body: Value = serde_json::from_slice(&visit.body).unwrap();
    if body["anthropic_version"] != "bedrock-2023-05-31" || body.get("model").or(body.get("stream")).is_some() {
        return error(400, "ValidationException", "Malformed input request");
    }
    let is_stream = operation == "invoke-with-response-stream";
    (body["model"], body["stream"]) = (model.into(), is_stream.into());

    let (mut socket, body) =
        (TcpStream::connect(model_url.trim_start_matches("http://")).await.unwrap(), body.to_string());
    socket
        .write_all(format!("POST /v1/messages HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await
        .unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    let (head, text) = response.split_once("\r\n\r\n").unwrap();
    match head.split(' ').nth(1).unwrap() {
        "200" if is_stream => {
            let frames: Vec<u8> = text.lines().filter_map(|line| line.strip_prefix("data: ")).flat_map(frame).collect();
            reply(200, &[("content-type", "application/vnd.amazon.eventstream")], frames)
        }
        "200" => reply(200, &[("content-type", "application/json")], text.to_owned()),
        "429" => error(429, "ThrottlingException", "Too many requests, please wait before trying again."),
        "403" => error(403, "AccessDeniedException", "You don't have access to the model with the specified model ID."),
        _ => error(400, "ValidationException", text),
    }
}

fn error(status: u16, kind: &str, message: &str) -> Reply {
    reply(
        status,
        &[("x-amzn-errortype", kind), ("content-type", "application/json")],
        json!({ "message": message }).to_string(),
    )
}

/// One event of the model's, as a frame of an event stream.
pub fn frame(event: &str) -> Vec<u8> {
    let length = |bytes: usize| u32::try_from(bytes).unwrap().to_be_bytes();
    let with_checksum = |bytes: Vec<u8>| {
        let mut checksum = flate2::Crc::new();
        checksum.update(&bytes);
        [bytes, checksum.sum().to_be_bytes().into()].concat()
    };
    let header = |(name, value): (&str, &str)| {
        [&length(name.len())[3..], name.as_bytes(), &[7], &length(value.len())[2..], value.as_bytes()].concat()
    };
    let headers = [(":event-type", "chunk"), (":content-type", "application/json"), (":message-type", "event")]
        .map(header)
        .concat();
    let payload = json!({ "bytes": BASE64_STANDARD.encode(event), "p": "abc" }).to_string();
    let prelude = with_checksum([length(16 + headers.len() + payload.len()), length(headers.len())].concat());
    with_checksum([prelude, headers, payload.into()].concat())
}
