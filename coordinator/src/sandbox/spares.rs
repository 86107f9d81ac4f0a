//! Keeps sandboxes started, claimed and connected before any session asks for one.

use std::time::Duration;

use super::{Registration, Sandboxes, pause};
use crate::config::Config;
use crate::model::{Agent, Name};
use crate::sandbox::SandboxError;
use crate::support::error::ErrorKind;
use crate::support::metrics::BackgroundTask;

/// A spare is replaced after this long, which is before AgentCore reaps an idle microVM by default.
const SPARE_LIFETIME: Duration = Duration::from_secs(10 * 60);
const POLL_INTERVAL: Duration = Duration::from_secs(2);

impl Sandboxes {
    /// The background loop that keeps each agent's `spare` sandboxes ready. It never returns.
    pub async fn keep_spares(&self, config: &Config, mut task: BackgroundTask) {
        loop {
            for (name, agent) in config.agents.iter().filter(|(_, agent)| agent.spare > 0) {
                let replenished = self.replenish(name, agent).await;
                task.report(replenished.map_err(|error| {
                    error.kind.because(format!("cannot start a spare sandbox for {name}: {}", error.explain()))
                }));
            }
            let _ = tokio::time::timeout(POLL_INTERVAL, self.check_spares.notified()).await;
        }
    }

    /// Wakes `keep_spares`, in case a spare was taken. It is called after a commit, so that it does not slow the turn.
    pub fn replenish_spares_soon(&self) {
        self.check_spares.notify_one();
    }

    async fn replenish(&self, name: &Name, agent: &Agent) -> Result<(), SandboxError> {
        let plan = self.plan(name, agent).await?;
        for _ in self.db.tidy_spares(name, &plan.blueprint.fingerprint).await?..agent.spare.into() {
            let registration = Registration::new(&plan)?;
            self.db.record_spare(&registration.record(&plan), SPARE_LIFETIME).await?;
            // A spare runs none of the agent's processes, so it is left running and its first turn need not resume it.
            // Only a provider that cannot keep pipes open has it paused, which closes the pipe.
            let connection = self.start(registration, &plan).await?;
            if !connection.provider.keeps_pipes() {
                pause(&connection).await?;
            }
            tracing::debug!(agent = %name, "a spare is ready");
        }
        Ok(())
    }
}
