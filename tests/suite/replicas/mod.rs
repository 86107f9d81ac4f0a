//! The queue, and what happens to it when replicas, sandboxes and the database fail.

mod chaos;
mod crashes;
mod cron;
mod queue;
mod sandboxes;
mod schedules;
mod takeover;

use cairn_tests::rig::v1::Run;
use cairn_tests::rig::{Client, GATE, Watch};

/// A shell turn that appends `mark` to `log`, says so, and then waits for the gate to be opened.
async fn begin_gated(client: &Client, session: &str, mark: &str) -> Watch {
    let script = format!("echo {mark} >> log; echo waiting; {GATE}; echo done");
    let mut watch = client.begin("shell", session, &script).await;
    watch.until_text("waiting").await;
    watch
}

fn reason_of(run: &Run) -> &str {
    run.error.as_ref().map_or("", |error| &error.reason)
}
