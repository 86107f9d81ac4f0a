//! The scenarios that hold on Docker, unchanged, with both real CLIs.

use anyhow::Result;
use cairn_tests::agentcore::Event;
use cairn_tests::rig::Setup;

use super::turns::{finish, start};
use crate::harnesses::{CLIS, contract};
use crate::takeover_harnesses;

#[tokio::test]
async fn files_and_conversation_survive_a_move() -> Result<()> {
    let (emulator, rig) = start(Setup::default()).await?;
    for harness in CLIS {
        contract::remembers_across_a_move(&rig, harness).await;
    }
    finish(emulator, rig).await
}

#[tokio::test]
async fn a_cancelled_turn_leaves_no_trace_and_its_microvm_is_stopped() -> Result<()> {
    let (emulator, rig) = start(Setup::default()).await?;
    for harness in CLIS {
        contract::forgets_a_cancelled_turn(&rig, harness).await;
    }
    let change = |event: &Event| match event {
        Event::Booted(_) => 1,
        Event::Ended(..) => -1,
        _ => 0,
    };
    emulator.wait_until(|events| events.iter().map(change).sum::<i32>() == 2).await?;
    finish(emulator, rig).await
}

#[tokio::test]
async fn both_clis_outlive_their_replica() -> Result<()> {
    let (emulator, mut rig) = start(Setup::postgres()).await?;
    takeover_harnesses::during_a_tool_call(&mut rig).await;
    takeover_harnesses::during_a_model_response(&mut rig).await;
    finish(emulator, rig).await
}
