//! The start of a session that works on a repository: choosing the revision, and storing its checkout as turn 0.
//!
//! Turn 0 is not made the head. So a first turn that fails still pins nothing, and the next one checks out afresh.

use std::collections::BTreeSet;

use cairn_shared::Reason;
use cairn_shared::proto::supervisor::v1::PrepareRequest;

use super::Turn;
use crate::db::{DbErrorKind, LeasedRun, NewCheckpoint, PinScope, failpoint, retry_while_down};
use crate::engine::steps::{Capture, Transcript, TurnError};
use crate::engine::submission::repository_for;
use crate::files::environment::hash_files;
use crate::model::repository::Revision;
use crate::model::{Checkpoint, CheckpointOrigin, Name, Run, RunState, TurnNumber};
use crate::sandbox::{LONG_CALL_TIMEOUT, Sandbox};
use crate::support::error::ErrorKind;

impl Turn {
    /// The session's revision. A first turn that names none takes the choice of an earlier one that did not complete.
    pub(super) async fn choose_repository(&self) -> Result<Option<Revision>, TurnError> {
        let LeasedRun { agent, submission, session, run, .. } = &self.leased;
        let head = session.head.as_ref().map(|head| &head.manifest);
        if head.is_none() && submission.repository.is_none() && run.position.0 > 1 {
            let earlier = self.coordinator.db.earlier_choice(run).await?;
            if let Some((choice, _)) =
                earlier.filter(|(_, made_by)| made_by.agent == run.agent && !chose_wrongly(made_by))
            {
                return Ok(repository_for(agent, Some(&choice), None)?);
            }
        }
        Ok(repository_for(agent, submission.repository.as_ref(), head)?)
    }

    /// Does the checkout that `request` asks for, over `base` if there is one, and stores it as turn 0. Returns the hash
    /// of `setup_files` in it.
    pub(super) async fn check_out(
        &mut self,
        sandbox: &Sandbox,
        request: &PrepareRequest,
        base: Option<&Checkpoint>,
        setup_files: BTreeSet<&String>,
    ) -> Result<String, TurnError> {
        let name = Name::random();
        let only_checkout = &PrepareRequest {
            epoch: request.epoch,
            run: name.to_string(),
            settings: request.settings.clone(),
            timeout_millis: request.timeout_millis,
            base: request.base.clone(),
            checkout: request.checkout.clone(),
            exclude: request.exclude.clone(),
            checkout_only: true,
            ..PrepareRequest::default()
        };
        let connection = &sandbox.connection;
        connection
            .call(LONG_CALL_TIMEOUT, |mut client| async move { client.prepare(only_checkout.clone()).await })
            .await?;

        let repository = only_checkout.checkout.clone().and_then(|checkout| checkout.pin);
        let capture = Capture {
            run: Some((&name, sandbox.generation)),
            parent: base,
            repository,
            ..self.capture(sandbox, Transcript::None)
        };
        let captured = capture.run(PinScope::Lineage, false).await?;
        let files = hash_files(&captured.reader, &captured.manifest.roots.workspace, setup_files).await?;
        self.record_checkout(&captured.to_commit(CheckpointOrigin::Checkout, Vec::new())).await?;
        Ok(files)
    }

    pub(super) async fn record_checkout(&mut self, new: &NewCheckpoint<'_>) -> Result<(), TurnError> {
        let (db, lease) = (&self.coordinator.db, self.leased.lease);
        if !retry_while_down(|| db.record_checkout(&lease, new)).await? {
            return Err(DbErrorKind::Unavailable.because("the checkout was collected during an outage").into());
        }
        failpoint::hit("after_checkout").await?;
        self.checkout = retry_while_down(|| db.checkpoint_at(lease.session_id, TurnNumber(0))).await?;
        Ok(())
    }

    /// After a takeover, finds the checkout that an earlier lease holder stored for this turn.
    pub(super) async fn find_checkout(&mut self) -> Result<(), TurnError> {
        let LeasedRun { session, repository, agent, .. } = &self.leased;
        if self.parent().is_none() && (repository.is_some() || agent.environment.is_some()) {
            let stored = retry_while_down(|| self.coordinator.db.checkpoint_at(session.id, TurnNumber(0))).await?;
            self.checkout = stored.filter(|checkout| checkout.manifest.repository == *repository);
        }
        Ok(())
    }
}

/// Whether a run failed because of the repository, branch or commit that it named.
fn chose_wrongly(run: &Run) -> bool {
    use Reason::*;
    let RunState::Failed { failure, .. } = &run.state else { return false };
    matches!(
        Reason::from_name(&failure.reason),
        Some(
            RepositoryInvalid
                | RepositoryNotAllowed
                | RepositoryDenied
                | RepositoryUnreachable
                | BranchNotFound
                | CommitNotFound
        )
    )
}
