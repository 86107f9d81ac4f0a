//! The emulator is as strict as it claims, or the other tests would prove little.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use aws_sdk_s3::config::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use cairn_tests::agentcore::sigv4::Verifier;
use cairn_tests::agentcore::{Emulator, Event, RUNTIME_ARN};
use cairn_tests::rig;
use futures::{SinkExt, StreamExt};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{WebSocketStream, client_async};

const SESSION_HEADER: &str = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id";
const VERIFIER: Verifier =
    Verifier { key_id: "dummykey", secret: "dummysecret", region: "us-east-1", service: "bedrock-agentcore" };

#[derive(Clone, Deserialize)]
struct Signed {
    method: String,
    target: String,
    headers: BTreeMap<String, String>,
    body: String,
}

impl Signed {
    fn verify(&self, verifier: &Verifier, now: Timestamp) -> Result<(), String> {
        let request = http::Request::builder().method(self.method.as_str()).uri(&self.target);
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        verifier.verify(&request.body(()).unwrap().into_parts().0, self.body.as_bytes(), now)
    }
}

#[test]
fn the_signature_checker_accepts_what_botocore_signed_and_nothing_changed() -> Result<()> {
    let requests: [Signed; 4] = serde_json::from_str(include_str!("../../src/agentcore/signatures.json"))?;
    let changes: [fn(&mut Signed); 7] = [
        |request| request.method = "PUT".to_owned(),
        |request| request.body.push(' '),
        |request| request.target = request.target.replace("%3A", ":"),
        |request| request.target += if request.target.contains('?') { "&extra=1" } else { "?extra=1" },
        |request| _ = request.headers.insert(SESSION_HEADER.to_owned(), "another".to_owned()),
        |request| _ = request.headers.insert("X-Amz-Unsigned".to_owned(), "1".to_owned()),
        |request| _ = request.headers.remove("Authorization"),
    ];
    for request in requests {
        let now: Timestamp = request.headers["X-Amz-Date"].parse()?;
        assert_eq!(request.verify(&VERIFIER, now), Ok(()));
        assert!(request.verify(&VERIFIER, now + SignedDuration::from_mins(6)).is_err());
        assert!(request.verify(&Verifier { secret: "other", ..VERIFIER }, now).is_err());
        assert!(request.verify(&Verifier { region: "eu-west-1", ..VERIFIER }, now).is_err());
        for (number, change) in changes.iter().enumerate() {
            let mut changed = request.clone();
            change(&mut changed);
            assert!(changed.verify(&VERIFIER, now).is_err(), "change {number} went unnoticed");
        }
    }
    Ok(())
}

/// A WebSocket with none of the provider's manners.
async fn open(emulator: &Emulator, session: &str) -> Result<WebSocketStream<TcpStream>> {
    let endpoint = emulator.config().endpoint.context("no endpoint")?;
    let host = endpoint.trim_start_matches("http://");
    let url = format!("ws://{host}/runtimes/{}/ws", RUNTIME_ARN.replace(':', "%3A").replace('/', "%2F"));
    let identity = Credentials::new(VERIFIER.key_id, VERIFIER.secret, None, None, "test").into();
    let signer = SigningParams::builder().identity(&identity).region(VERIFIER.region).name("bedrock-agentcore");
    let signer = signer.time(SystemTime::now()).settings(SigningSettings::default()).build()?;
    let signable = SignableRequest::new("GET", &url, [(SESSION_HEADER, session)].into_iter(), SignableBody::empty())?;
    let (signature, _) = sign(signable, &signer.into())?.into_parts();
    let mut request = url.into_client_request()?;
    request.headers_mut().insert(SESSION_HEADER, session.parse()?);
    signature.apply_to_request_http1x(&mut request);
    Ok(client_async(request, TcpStream::connect(host).await?).await?.0)
}

async fn close_code(mut socket: WebSocketStream<TcpStream>) -> Result<u16> {
    while let Some(message) = socket.next().await {
        if let Message::Close(Some(close)) = message? {
            return Ok(close.code.into());
        }
    }
    bail!("it was closed without a code")
}

#[tokio::test]
async fn session_ids_frames_and_the_life_of_a_tunnel_are_limited() -> Result<()> {
    let emulator = Emulator::start(rig::image().await).await?;
    for session in ["a".repeat(32), "a".repeat(101), "-".repeat(40), "a.".repeat(20)] {
        let refusal = open(&emulator, &session).await.unwrap_err().downcast()?;
        assert!(matches!(refusal, Error::Http(response) if response.status() == 400), "{session}");
    }
    let session = "a".repeat(33);

    let mut socket = open(&emulator, &session).await?;
    socket.send(Message::binary(vec![0; 32_001])).await?;
    assert_eq!(close_code(socket).await?, 1009);

    let mut socket = open(&emulator, &session).await?;
    for _ in 0..5000 {
        socket.feed(Message::Pong(Default::default())).await?;
    }
    socket.flush().await?;
    assert_eq!(close_code(socket).await?, 1008);
    assert_eq!(emulator.count(|event| matches!(event, Event::Violation(_))), 6);

    emulator.set_limits(|limits| limits.tunnel_lifetime = Duration::from_millis(100));
    assert_eq!(close_code(open(&emulator, &session).await?).await?, 1008);
    Ok(())
}
