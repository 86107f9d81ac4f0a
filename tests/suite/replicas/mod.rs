//! The queue, and what happens to it when replicas, sandboxes and the database fail.

mod chaos;
mod crashes;
mod queue;
mod sandboxes;
mod schedules;
mod takeover;

use cairn_tests::rig::v1::Run;
use cairn_tests::rig::{Client, Rig, Watch, docker};

/// A shell turn that appends `mark` to `log`, says so, and then waits for [`open_gate`].
async fn begin_gated(client: &Client, session: &str, mark: &str) -> Watch {
    let script = format!(
        "echo {mark} >> log; echo waiting; until [ -e /tmp/gate ]; do sleep 0.05; done; rm /tmp/gate; echo done"
    );
    let mut watch = client.begin("shell", session, &script).await;
    watch.until_text("waiting").await;
    watch
}

async fn open_gate(rig: &Rig) {
    docker::run(&["exec", &rig.container().await, "touch", "/tmp/gate"]).await;
}

fn reason_of(run: &Run) -> &str {
    run.error.as_ref().map_or("", |error| &error.reason)
}
