//! Commits a visit's files as a turn that leaves the conversation alone.

use cairn_shared::limits::LISTED_ITEMS;
use cairn_shared::{Failure, Reason};

use crate::db::{DbErrorKind, PinScope, failpoint};
use crate::engine::Coordinator;
use crate::engine::steps::{Capture, Transcript};
use crate::model::{Agent, Checkpoint, CheckpointOrigin, CheckpointSummary, Name};
use crate::sandbox::{LONE_EPOCH, SupervisorConnection};
use crate::storage::Fork;

/// Refuses at the start what would be refused at the end, before the visitor has done any work.
pub async fn require_possible(coordinator: &Coordinator, base: &Checkpoint) -> Result<(), Failure> {
    if base.turn().is_none() {
        return Err(Reason::InvalidArgument.because("changes to a salvage cannot be kept; recover it or fork it first"));
    }
    Ok(coordinator.db.require_idle_at(base).await?)
}

/// Returns the new checkpoint, unless nothing changed. If the session has moved on since `base`, the checkpoint starts a
/// new session, and the failure says why.
pub async fn commit(
    coordinator: &Coordinator,
    connection: &SupervisorConnection,
    agent: &Agent,
    base: &Checkpoint,
    author: &Name,
) -> Result<(Option<CheckpointSummary>, Option<Failure>), Failure> {
    let session = &base.summary.name.session;
    let capture = Capture {
        coordinator,
        connection,
        epoch: LONE_EPOCH,
        agent,
        session,
        lineage: base.lineage,
        parent: Some(base),
        run: None,
        repository: base.manifest.repository.clone(),
        transcript: Transcript::Parents,
        is_salvage: false,
    };
    // The whole lineage is pinned, so the collector cannot take what the capture reuses.
    let captured = capture.run(PinScope::Lineage, false).await?;
    if !captured.has_changes(Some(base)) {
        return Ok((None, None));
    }
    let earlier = base.summary.edited_paths.iter().filter(|path| !captured.changed_paths.contains(path));
    let edited_paths: Vec<_> = captured.changed_paths.iter().chain(earlier).take(LISTED_ITEMS).cloned().collect();
    let new = captured.to_commit(CheckpointOrigin::Visit { author: author.clone() }, edited_paths.clone());
    failpoint::hit("before_keep").await?;
    let conflict = match coordinator.db.keep_visit(base, &new, agent.keep_checkpoints).await {
        Ok(Some(kept)) => return Ok((Some(kept), None)),
        Ok(None) => {
            return Err(Reason::DatabaseUnavailable.because("the visit's files were collected during an outage"));
        }
        Err(error) if error.kind == DbErrorKind::HeadMoved => {
            Reason::HeadMoved.because(format!("session {session} has moved on"))
        }
        Err(error) if error.kind == DbErrorKind::SessionBusy => {
            Reason::SessionBusy.because(format!("session {session} has begun a turn"))
        }
        Err(error) => return Err(error.into()),
    };
    let name = Name::parse("sessions", &format!("{:.100}-visit-{:.6}", session.as_str(), Name::random().as_str()))?;
    let fork =
        Fork { source: base, manifest: captured.manifest.clone(), edited_paths, session: &name, agent: &base.agent };
    let forked = coordinator.storage.fork(&captured.reader, fork).await?;
    Ok((forked.head.map(|head| head.summary), Some(conflict)))
}
