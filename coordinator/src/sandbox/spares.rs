//! Keeps sandboxes started, claimed and connected before any session asks for one.

use std::time::Duration;

use cairn_shared::Failure;

use super::{Birth, Sandboxes, rest};
use crate::config::{Agent, Config};
use crate::metrics::BackgroundTask;
use crate::name::Name;

/// A spare is replaced after this long, which is before AgentCore reaps an idle microVM by default.
const KEEP: Duration = Duration::from_secs(10 * 60);
const LOOK_EVERY: Duration = Duration::from_secs(2);

impl Sandboxes {
    /// Runs for ever.
    pub async fn keep_spares(&self, config: &Config, mut task: BackgroundTask) {
        loop {
            for (name, agent) in config.agents.iter().filter(|(_, agent)| agent.spare > 0) {
                let topped_up = self.top_up(&Name::trusted(name.clone()), agent).await;
                task.report(topped_up.map_err(|Failure { reason, message }| {
                    reason.because(format!("cannot start a spare sandbox for {name}: {message}"))
                }));
            }
            let _ = tokio::time::timeout(LOOK_EVERY, self.spare_taken.notified()).await;
        }
    }

    /// Called once a turn that took a spare is under way, so that replacing it does not slow the turn's start.
    pub fn replace_spare(&self) {
        self.spare_taken.notify_one();
    }

    async fn top_up(&self, name: &Name, agent: &Agent) -> Result<(), Failure> {
        let plan = self.plan(name, agent).await?;
        for _ in self.db.tidy_spares(name, &plan.blueprint.fingerprint).await?..agent.spare.into() {
            let birth = Birth::new(&plan)?;
            self.db.record_spare(&birth.record(&plan), KEEP).await?;
            // Not paused: it runs nothing of an agent's, and the first turn need not resume it.
            let link = self.bring_up(birth, &plan).await?;
            if !link.provider.keeps_pipes() {
                rest(&link).await?;
            }
            tracing::debug!(agent = %name, "a spare is ready");
        }
        Ok(())
    }
}
