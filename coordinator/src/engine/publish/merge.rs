//! Merges what others have pushed to a session's branch into the session, as a visit that is kept.

use cairn_shared::limits::LISTED_ITEMS;
use cairn_shared::{Failure, Reason};

use super::{Person, Target, script};
use crate::engine::Coordinator;
use crate::engine::visit::{Keep, Visit};
use crate::gateway::Rights;
use crate::model::CheckpointSummary;

/// The script's exit code when the session has all of the branch.
const NOTHING_TO_MERGE: i32 = 3;

#[derive(Default)]
pub struct Merged {
    /// `None` if there was nothing to merge.
    pub checkpoint: Option<CheckpointSummary>,
    pub conflicts: Vec<Vec<u8>>,
}

pub async fn merge(coordinator: &Coordinator, target: &Target, author: &Person) -> Result<Merged, Failure> {
    let Target { checkpoint, revision, branch, .. } = target;
    let branches = target.remote(coordinator, Rights::Fetch)?.branches(&[branch]).await?;
    let missing =
        || Reason::BranchNotFound.because(format!("{} has no branch {branch}; name one that it has", revision.url));
    let tip = branches.commits.get(branch).ok_or_else(missing)?;
    let published = coordinator.db.publications(checkpoint.session_id, branch).await?;
    if published.iter().any(|ours| ours.commit == *tip && ours.foreign_commit.is_empty()) {
        return Ok(Merged::default());
    }
    let published: Vec<_> = published.into_iter().map(|ours| ours.commit).collect();
    let message = target.commit_message(&format!("Add the work of {}", checkpoint.summary.name.short()), author);
    let variables = [("mode", "merge"), ("tip", tip), ("published", &published.join(" ")), ("message", &message)];
    let visit = Visit {
        owner: checkpoint.owner.clone(),
        author: author.owner.clone(),
        checkpoint: target.reference(),
        command: script::command(target, author, &variables),
        terminal: None,
        keep: Keep::OnSuccess,
        push: None,
    };
    let finished = script::run(coordinator, visit, None::<fn(String) -> std::future::Ready<_>>).await?;
    if finished.ended.exit_code == NOTHING_TO_MERGE {
        return Ok(Merged::default());
    }
    finished.require_success(&format!("merge {branch}"))?;
    if let (Some(conflict), Some(kept)) = (&finished.ended.conflict, &finished.ended.kept) {
        return Err(conflict.reason.because(format!(
            "{}, so the merge was kept as {}",
            conflict.message,
            kept.name.short()
        )));
    }
    let conflicts = finished
        .output
        .split(|byte| *byte == 0)
        .filter(|path| !path.is_empty())
        .take(LISTED_ITEMS)
        .map(Vec::from)
        .collect();
    Ok(Merged { checkpoint: finished.ended.kept, conflicts })
}
