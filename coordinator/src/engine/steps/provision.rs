//! Gets a new sandbox that holds a checkpoint, by the quickest way that works:
//!
//! 1. A spare that already has files of the same lineage or of its base, and is sent the difference.
//! 2. A new sandbox on a layer, which is sent the difference.
//! 3. An empty spare or a new sandbox, which is sent everything.
//!
//! The first two are only shortcuts. If one fails, for whatever reason, the third is taken.

use cairn_shared::Reason;

use super::restore::restore_difference;
use super::{Restoring, TurnError};
use crate::db::Lease;
use crate::engine::Coordinator;
use crate::engine::layers::LayerNeed;
use crate::model::{Checkpoint, Epoch, Layer, LayerContents};
use crate::sandbox::{Plan, Sandbox, SandboxErrorKind, SpareContents, SupervisorConnection, VisitSandbox};

pub struct Provision<'a> {
    coordinator: &'a Coordinator,
    plan: &'a Plan<'a>,
    /// `None` for an empty sandbox. It must be its session's head, a base that is kept, or pinned by the caller.
    checkpoint: Option<&'a Checkpoint>,
    layer: Option<Layer>,
    /// The id of the spare that is reserved, and its files.
    spare: Option<(String, SpareContents)>,
    /// The whole checkpoint, being read while the sandbox starts.
    reading: Option<Restoring>,
}

impl<'a> Provision<'a> {
    pub async fn choose(
        coordinator: &'a Coordinator,
        plan: &'a Plan<'a>,
        checkpoint: Option<&'a Checkpoint>,
    ) -> Result<Self, TurnError> {
        let (sandboxes, mut layer, mut spare) = (&coordinator.sandboxes, None, None);
        if let Some(checkpoint) = checkpoint {
            layer = sandboxes.choose_layer(plan, checkpoint).await?;
            if plan.agent.spare > 0 {
                let lineages = [Some(checkpoint.lineage), coordinator.db.base_of(checkpoint.lineage).await?];
                spare = sandboxes.reserve_spare(plan, |it| {
                    let has_layer = layer.is_none() || it.layer == layer;
                    let has_all = it.roots.as_ref() == Some(&checkpoint.manifest.roots);
                    it.lineage.is_some() && lineages.contains(&it.lineage) && (has_layer || has_all)
                });
            }
        }
        if spare.is_none() && layer.is_none() {
            spare = sandboxes.reserve_spare(plan, |it| it.lineage.is_none());
        }
        Ok(Self { coordinator, plan, checkpoint, layer, spare, reading: None })
    }

    pub fn without_spare(
        coordinator: &'a Coordinator,
        plan: &'a Plan<'a>,
        checkpoint: Option<&'a Checkpoint>,
        layer: Option<Layer>,
    ) -> Self {
        Self { coordinator, plan, checkpoint, layer, spare: None, reading: None }
    }

    pub async fn sandbox_for_turn(&mut self, lease: &Lease) -> Result<Sandbox, TurnError> {
        let Coordinator { sandboxes, metrics, .. } = self.coordinator;
        self.read_ahead();
        if let Some((id, _)) = &self.spare
            && let Some(spare) = sandboxes.take_spare(lease, self.plan, id).await?
        {
            metrics.count_sandbox("spare");
            return Ok(spare);
        }
        self.spare = None;
        let sandbox = sandboxes.create(lease, self.plan, self.layer.as_ref()).await?;
        metrics.count_sandbox("new");
        Ok(sandbox)
    }

    pub async fn sandbox_for_visit(&mut self) -> Result<VisitSandbox, TurnError> {
        let sandboxes = &self.coordinator.sandboxes;
        self.read_ahead();
        if let Some((id, contents)) = &mut self.spare
            && let Some(spare) = sandboxes.take_spare_for_visit(self.plan, id).await?
        {
            // A restore is needed even if it has the right files, since that is what ends its harness.
            contents.roots = None;
            return Ok(spare);
        }
        self.spare = None;
        Ok(sandboxes.create_for_visit(self.plan, self.layer.as_ref()).await?)
    }

    fn read_ahead(&mut self) {
        let checkpoint = self.checkpoint.filter(|_| !self.has_shortcut()).cloned();
        self.reading = checkpoint.map(|checkpoint| Restoring::begin(&self.coordinator.storage, checkpoint));
    }

    fn has_shortcut(&self) -> bool {
        self.layer.is_some() || self.spare.as_ref().is_some_and(|(_, contents)| contents.lineage.is_some())
    }

    /// The layer that the sandbox has, or will have.
    pub fn layer(&self) -> Option<&Layer> {
        self.spare.as_ref().map_or(self.layer.as_ref(), |(_, contents)| contents.layer.as_ref())
    }

    /// Puts the checkpoint in the sandbox that this has just returned.
    pub async fn restore(&mut self, connection: &SupervisorConnection, epoch: Epoch) -> Result<LayerNeed, TurnError> {
        let (Coordinator { storage, sandboxes, metrics, .. }, harness) =
            (self.coordinator, self.plan.agent.harness.kind);
        if !self.has_shortcut() {
            let Some(checkpoint) = self.checkpoint else { return Ok(LayerNeed::None) };
            let reading = self.reading.take().unwrap_or_else(|| Restoring::begin(storage, checkpoint.clone()));
            reading.finish(connection, epoch, harness).await?;
            metrics.count_restore("whole");
            return Ok(LayerNeed::IfNoneIsNear);
        }
        let (roots, mut differed) = (self.checkpoint.map(|checkpoint| &checkpoint.manifest.roots), 0);
        if self.spare.as_ref().is_none_or(|(_, contents)| contents.roots.as_ref() != roots) {
            let unopened = self.layer.as_ref().filter(|_| self.spare.is_none());
            differed = restore_difference(storage, (connection, epoch, harness), unopened, self.checkpoint).await?;
        }
        metrics.count_restore(if self.layer().is_some() { "layer" } else { "spare" });
        if let Some(layer) = self.layer() {
            sandboxes.note_layer_worked(layer);
        }
        let has_drifted = roots.is_some_and(|roots| differed > sandboxes.tolerance(LayerContents::of(roots)));
        Ok(if has_drifted { LayerNeed::New } else { LayerNeed::None })
    }

    /// After a failure: gives up the shortcuts, so that another sandbox can be tried. If there were none, or they cannot
    /// be the cause, it returns the error.
    pub async fn fall_back(&mut self, error: TurnError) -> Result<(), TurnError> {
        use SandboxErrorKind::*;
        let kind = if let TurnError::Sandbox(error) = &error { Some(error.kind) } else { None };
        let is_unrelated = matches!(error, TurnError::Database(_))
            || matches!(kind, Some(Database(_) | ImageIncompatible | ImageMissing | Reported(Reason::Superseded)));
        if !self.has_shortcut() || is_unrelated {
            return Err(error);
        }
        tracing::warn!(reason = %error.reason(), "restoring in full, since a layer or a spare failed");
        let blames_layer = |kind: &SandboxErrorKind| {
            matches!(
                kind,
                LayerMissing | ProviderUnavailable | ProviderRefused | Insecure | Reported(Reason::SandboxStale)
            )
        };
        if let Some((layer, kind)) = self.layer().zip(kind.filter(blames_layer)) {
            tracing::warn!(failure = cairn_shared::Failure::from(error).message, "retiring a layer");
            self.coordinator.sandboxes.retire_layer(layer, Some(kind)).await?;
        }
        (self.layer, self.spare) = (None, None);
        Ok(())
    }
}
