//! One run cannot hurt another: what bounds each input, connection and background task.

mod connections;
mod database;
mod memory;
mod schemas;
mod streams;

use cairn_tests::rig::{Client, GATE, Watch};

/// A turn that has written `file` and waits at the gate.
async fn begin_neighbour(client: &Client, session: &str) -> Watch {
    let mut watch = client.begin("shell", session, &format!("echo edited >> file; echo waiting; {GATE}")).await;
    watch.until_text("waiting").await;
    watch
}
