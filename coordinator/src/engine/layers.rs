//! Fills layers, in the background and only where one is likely to save a later restore. `sandbox/layers.rs` keeps them.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::db::failpoint;
use crate::engine::Coordinator;
use crate::engine::steps::{Restoring, TurnError};
use crate::model::{Agent, Checkpoint, Layer, LayerContents, Name};
use crate::sandbox::{LONE_EPOCH, SandboxError};

/// How many layers one replica fills at once. Any more are left for a later turn to ask for.
pub const MAX_FILLS: usize = 2;
const FILL_TIMEOUT: Duration = Duration::from_secs(3600);

/// What a restore or a commit has shown about the layers that its checkpoint has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LayerNeed {
    None,
    IfNoneIsNear,
    /// The nearest was found to differ too much.
    New,
}

/// Begins to fill a layer of the checkpoint, if it needs one. Once this returns, new sandboxes wait for that layer.
pub async fn fill_soon(
    coordinator: &Coordinator,
    agent_name: &Name,
    agent: &Agent,
    checkpoint: &Checkpoint,
    need: LayerNeed,
) {
    if need == LayerNeed::None || !coordinator.sandboxes.suits_a_layer(LayerContents::of(&checkpoint.manifest.roots)) {
        return;
    }
    let Ok(slot) = coordinator.fill_slots.clone().try_acquire_owned() else { return };
    let (coordinator, agent_name, agent) = (Arc::new(coordinator.clone()), agent_name.clone(), agent.clone());
    let fill = Fill { coordinator, agent_name, agent, checkpoint: checkpoint.clone(), _slot: slot };
    // A task, so that a layer is never recorded and then left unfilled because the caller was cancelled.
    let _ = tokio::spawn(async move {
        match fill.reserve(need).await {
            Ok(Some(layer)) => drop(tokio::spawn(fill.run(layer))),
            Ok(None) => {}
            Err(error) => tracing::debug!(failure = error.explain(), "cannot make a layer"),
        }
    })
    .await;
}

struct Fill {
    coordinator: Arc<Coordinator>,
    agent_name: Name,
    agent: Agent,
    checkpoint: Checkpoint,
    _slot: OwnedSemaphorePermit,
}

impl Fill {
    async fn reserve(&self, need: LayerNeed) -> Result<Option<Layer>, SandboxError> {
        let (sandboxes, wanted) = (&self.coordinator.sandboxes, LayerContents::of(&self.checkpoint.manifest.roots));
        let plan = sandboxes.plan(&self.agent_name, &self.agent).await?;
        let is_enough = |layer: Layer| match need {
            LayerNeed::New => layer.contents.digest == wanted.digest,
            _ => layer.contents.size.abs_diff(wanted.size) < sandboxes.tolerance(wanted),
        };
        if sandboxes.nearest_layer(&plan, &self.checkpoint).await?.is_some_and(is_enough) {
            return Ok(None);
        }
        sandboxes.reserve_layer(&plan, &self.checkpoint).await
    }

    async fn run(self, layer: Layer) {
        let too_slow = |_| Err(SandboxError::lost("it took an hour to fill a layer").into());
        match timeout(FILL_TIMEOUT, self.fill(&layer)).await.unwrap_or_else(too_slow) {
            Ok(()) => {
                tracing::info!(bytes = layer.contents.size, "a layer is ready");
                self.coordinator.spares.note_layer(&self.agent_name, Some(&Layer { is_ready: true, ..layer }));
                self.coordinator.spares.wake();
            }
            Err(error) => {
                let kind = if let TurnError::Sandbox(error) = &error { Some(error.kind) } else { None };
                tracing::warn!(reason = %error.reason(), "cannot fill a layer");
                let _ = crate::db::retry_while_down(|| self.coordinator.sandboxes.retire_layer(&layer, kind)).await;
            }
        }
    }

    async fn fill(&self, layer: &Layer) -> Result<(), TurnError> {
        let Coordinator { db, storage, sandboxes, .. } = &*self.coordinator;
        let _pinned = storage.read_checkpoint(&self.checkpoint).await?;
        let plan = sandboxes.plan(&self.agent_name, &self.agent).await?;
        let restoring = Restoring::for_layer(storage, self.checkpoint.clone(), layer);
        let filler = sandboxes.create_filler(&plan, layer).await?;
        failpoint::hit("before_fill_layer").await?;
        let restored = restoring.finish(&filler.connection, LONE_EPOCH, self.agent.harness.kind);
        let (restored, prepared) = tokio::join!(restored, sandboxes.prepare_for_layers(&plan));
        restored.and(prepared.map_err(TurnError::from))?;
        failpoint::hit("after_fill_layer").await?;
        Ok(db.mark_layer_ready(&layer.id).await?)
    }
}
