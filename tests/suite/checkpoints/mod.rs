//! Checkpoints at rest: branching, collection, damage, and what the coordinator refuses to store.

mod branching;
mod collection;
mod damage;
mod fixture;
mod hostile;

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Rig};
use tonic::Status;

async fn rewind(client: &Client, checkpoint: &str) -> Result<Session, Status> {
    let request = RewindSessionRequest { checkpoint: checkpoint.into() };
    Ok(client.sessions().rewind_session(request).await?.into_inner().session.unwrap())
}

fn store_bytes(rig: &Rig) -> u64 {
    rig.packs().iter().filter_map(|pack| pack.metadata().ok()).map(|pack| pack.len()).sum()
}
