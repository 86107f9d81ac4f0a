//! Gives up the bases that no new session would start from, once no lineage links to them, and forgets old builds.

use std::time::Duration;

use crate::db::DbError;
use crate::engine::Coordinator;
use crate::model::Build;

/// How long a base is kept for a branch, or for set-up files, that no new session has had.
const KEEP_UNUSED: Duration = Duration::from_secs(7 * 24 * 3600);
/// How many of an agent's builds keep their logs, beside those that are still bases.
const KEPT_LOGS: usize = 20;

/// Returns whether it left any data to the collector.
pub async fn tidy(coordinator: &Coordinator) -> Result<bool, DbError> {
    let (db, mut has_released) = (&coordinator.db, false);
    for agent in db.agents_with_builds().await? {
        let has_environment = coordinator.config().agents.get(&agent).is_some_and(|agent| agent.environment.is_some());
        let builds = db.builds(&agent).await?;
        for (index, build) in builds.iter().enumerate().filter(|(_, build)| build.run.state.is_finished()) {
            if build.is_kept && !is_wanted(build, &builds[..index], has_environment) {
                has_released |= db.release_build(build).await?;
            } else if !build.is_kept && index >= KEPT_LOGS {
                db.forget_build(build).await?;
            }
        }
    }
    Ok(has_released)
}

fn is_wanted(build: &Build, newer: &[Build], has_environment: bool) -> bool {
    let mut successors = newer.iter().filter(|newer| newer.is_usable() && newer.serves(&build.source));
    let is_last_good = has_environment && build.source.scope.is_empty() && successors.clone().next().is_none();
    let is_replaced = successors.any(|newer| newer.files == build.files || newer.source.recipe != build.source.recipe);
    build.is_usable() && !is_replaced && (is_last_good || build.unused_for < KEEP_UNUSED)
}
