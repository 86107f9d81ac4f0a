//! The scenarios that hold on Docker, unchanged, with both real CLIs.

use anyhow::Result;
use cairn_tests::agentcore::Event;
use cairn_tests::rig::v1::visit_request::Item;
use cairn_tests::rig::{Setup, visit_of};

use super::turns::{finish, start};
use crate::harnesses::{CLIS, contract};
use crate::interactive::{requests, salvages, steering, visits, with_approvals};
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

#[tokio::test]
async fn both_clis_are_steered_interrupted_and_approved() -> Result<()> {
    let (emulator, rig) = start(with_approvals(Setup::default())).await?;
    for harness in CLIS {
        steering::steers_arrive_once_and_in_order(&rig, harness).await;
        steering::an_interrupt_keeps_the_work_so_far(&rig, harness).await;
        requests::only_what_is_allowed_runs(&rig, harness).await;
    }
    finish(emulator, rig).await
}

#[tokio::test]
async fn both_clis_are_salvaged_and_visited() -> Result<()> {
    let (emulator, rig) = start(Setup::default()).await?;
    for harness in CLIS {
        salvages::a_crashed_turn_is_recovered(&rig, harness).await;
        visits::kept_changes_become_a_turn_that_the_agent_hears_of(&rig, harness).await;
    }
    // A visit goes on where it was after its connection is cut.
    let mut visit = rig.visit(visit_of("keep-claude", "echo ready; cat")).await?;
    visit.until_output("ready\n").await;
    emulator.cut_tunnels();
    visit.send(Item::Input(b"once".into())).await;
    visit.send(Item::CloseInput(true)).await;
    assert_eq!((visit.end().await.exit_code, &*visit.output), (0, "ready\nonce"));
    finish(emulator, rig).await
}
