//! The WebSocket as a byte pipe.

use std::time::Instant;

use anyhow::Result;
use cairn_shared::agentcore::websocket;
use futures::{Sink, SinkExt, Stream, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{Error, Message};

/// A pipe, and the other end of its socket.
async fn pipe() -> (DuplexStream, WebSocketStream<DuplexStream>) {
    let (near, far) = tokio::io::duplex(1 << 20);
    let near = WebSocketStream::from_raw_socket(near, Role::Client, Some(websocket::config())).await;
    let (pipe, carry) = websocket::pipe(near);
    tokio::spawn(carry);
    (pipe, WebSocketStream::from_raw_socket(far, Role::Server, None).await)
}

/// Returns the length of each frame.
async fn forward(
    mut from: impl Stream<Item = Result<Message, Error>> + Unpin,
    mut to: impl Sink<Message, Error = Error> + Unpin,
    bytes: usize,
) -> Result<Vec<usize>> {
    let mut lengths = Vec::new();
    while lengths.iter().sum::<usize>() < bytes
        && let Some(message) = from.next().await.transpose()?
    {
        lengths.push(message.len());
        to.send(message).await?;
    }
    Ok(lengths)
}

async fn exchange(pipe: DuplexStream, data: &[u8]) -> Result<()> {
    let (mut reader, mut writer) = tokio::io::split(pipe);
    let mut received = vec![0; data.len()];
    let write = async {
        for piece in data.chunks(1000) {
            writer.write_all(piece).await?;
        }
        Ok(())
    };
    tokio::try_join!(write, reader.read_exact(&mut received))?;
    assert!(received == data);
    Ok(())
}

#[tokio::test]
async fn small_writes_are_joined_and_both_directions_together_keep_to_the_rate() -> Result<()> {
    let data: Vec<u8> = (0..=250).cycle().take(5_000_000).collect();
    let ((left, left_socket), (right, right_socket)) = (pipe().await, pipe().await);
    let ((to_left, from_left), (to_right, from_right)) = (left_socket.split(), right_socket.split());
    let began = Instant::now();
    let (rightwards, leftwards, (), ()) = tokio::try_join!(
        forward(from_left, to_right, data.len()),
        forward(from_right, to_left, data.len()),
        exchange(left, &data),
        exchange(right, &data),
    )?;
    let frames = [rightwards, leftwards].concat();
    assert!(frames.iter().all(|length| *length <= 32_000));
    assert!(frames.len() < 400, "{} frames", frames.len());
    assert!(frames.len() as f64 / began.elapsed().as_secs_f64() < 250.0);
    Ok(())
}

#[tokio::test]
async fn either_end_closes_after_its_last_bytes() -> Result<()> {
    let (mut near, mut far) = pipe().await;
    near.write_all(b"last").await?;
    drop(near);
    assert_eq!(far.next().await.transpose()?, Some(Message::binary(&b"last"[..])));
    assert!(matches!(far.next().await, Some(Ok(Message::Close(_)))));

    let (mut near, mut far) = pipe().await;
    far.send(Message::binary(&b"last"[..])).await?;
    drop(far);
    let mut received = Vec::new();
    near.read_to_end(&mut received).await?;
    assert_eq!(received, b"last");
    assert!(near.write_all(b"late").await.is_err());
    Ok(())
}
