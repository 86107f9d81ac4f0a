//! The Connect protocol, and a browser's sign-in.

use cairn_tests::rig::{Setup, WAIT_TIMEOUT};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::*;

#[tokio::test]
async fn connects_own_client_calls_every_rpc_and_gets_what_grpc_gives() {
    let rig = Rig::start().await;
    Script::run(&rig, "connect.own_client", &[]).await;
    rig.finish().await;
}

#[tokio::test]
async fn curl_needs_only_a_token_and_bad_requests_are_explained() {
    let rig = Setup::default().config("limits.calls = 8").start().await;
    Script::run(&rig, "connect.curl_and_bad_requests", &[]).await;
    rig.finish().await;
}

/// Sends `requests` on a new connection, and returns all that comes back until the server closes it.
async fn replies_to(rig: &Rig, requests: &str) -> String {
    let (mut connection, mut replies) = (TcpStream::connect(rig.address).await.unwrap(), Vec::new());
    connection.write_all(requests.as_bytes()).await.unwrap();
    // A reset is as good as a close.
    drop(timeout(WAIT_TIMEOUT, connection.read_to_end(&mut replies)).await.expect("it is never closed"));
    String::from_utf8(replies).unwrap()
}

/// The first lines of a call's head.
fn post(rpc: &str) -> String {
    format!("POST /cairn.v1.RunService/{rpc} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n")
}

#[tokio::test]
async fn a_request_that_never_ends_is_refused_and_a_head_that_never_ends_is_closed() {
    let rig = Rig::start().await;
    let head = post("GetRun");
    let half = format!("{head}authorization: Bearer {TOKEN}\r\ncontent-length: 20\r\n\r\n{{");
    let (to_half, to_head) = tokio::join!(replies_to(&rig, &half), replies_to(&rig, &head));
    assert!(to_half.contains("call_too_slow"), "{to_half}");
    assert_eq!(to_head, "");
    rig.finish().await;
}

#[tokio::test]
async fn a_reply_announces_a_close_only_if_its_request_was_left_unread() {
    let rig = Rig::start().await;
    let (call, page) = (post("GetRun"), "GET / HTTP/1.1\r\nhost: localhost\r\n");
    let bad_token = format!("{call}authorization: Bearer wrong\r\n");
    for head in [&post("Absent"), &call, &bad_token, page] {
        let reply = replies_to(&rig, &format!("{head}content-length: 2\r\n\r\n")).await;
        assert!(reply.contains("connection: close\r\n"), "{head}\n{reply}");
    }

    let call = format!("{call}authorization: Bearer {TOKEN}\r\n");
    let requests = [
        format!("{page}\r\n"),
        format!("{call}content-length: 2\r\n\r\n{{}}"),
        format!("{call}transfer-encoding: chunked\r\n\r\n2\r\n{{}}\r\n0\r\n\r\n"),
        format!("{page}connection: close\r\n\r\n"),
    ];
    let replies = replies_to(&rig, &requests.concat()).await;
    assert_eq!(replies.matches("HTTP/1.1 ").count(), requests.len(), "{replies}");
    rig.finish().await;
}

#[tokio::test]
async fn a_sign_in_needs_both_its_halves_and_ends_with_its_token() {
    for setup in Setup::each_database() {
        let rig = setup.config("console.hosts = ['cairn.example.org']").start().await;
        let other = if rig.postgres.is_some() { Some(rig.add_replica().await) } else { None };
        Script::run(&rig, "connect.sign_ins", &[&other.as_ref().unwrap_or(&rig).url()]).await;
        rig.finish().await;
    }
}
