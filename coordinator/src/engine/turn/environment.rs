//! The start of a session whose agent has an environment: choosing a base, waiting for a build if it must, and making
//! that base the session's own.

use std::sync::Arc;

use cairn_shared::Reason;
use cairn_shared::format::{Manifest, Origin, Roots};
use cairn_shared::limits::KIB;
use cairn_shared::proto::supervisor::v1::PrepareRequest;

use super::Turn;
use crate::db::{DbErrorKind, LeasedRun, NewCheckpoint, PinScope, failpoint, retry_while_down};
use crate::engine::environment::{self, BuildLog, Choice, Wanted, base_of, environment_of};
use crate::engine::steps::{TunnelGuard, TurnError};
use crate::files::environment::{Graft, hash_files};
use crate::gateway::Route;
use crate::model::repository::{RepositoryRequest, Revision};
use crate::model::{Build, BuildSource, Checkpoint, CheckpointOrigin, Phase, TurnNumber};
use crate::sandbox::{Plan, Sandbox};
use crate::storage::{Upload, Walk, require_restorable, require_room};
use crate::support::error::ErrorKind;

/// How many builds one run may wait for or start. Only builds that are restarted over and over reach it.
const MAX_ROUNDS: usize = 64;
/// The longest piece of a build's output that becomes one event.
const PIECE_BYTES: usize = 16 * KIB;

/// The build that a session's lineage links to.
struct Chosen {
    build: Build,
    base: Checkpoint,
    warning: Option<String>,
}

impl Turn {
    /// For a session with no head: gets a sandbox that holds the base, at the session's own commit, and stores that as
    /// turn 0. `asked` is the revision before it was resolved.
    pub(super) async fn begin_on_base(
        &mut self,
        plan: &Plan<'_>,
        route: &Arc<Route>,
        asked: Option<&Revision>,
        request: &mut PrepareRequest,
    ) -> Result<(Sandbox, TunnelGuard), TurnError> {
        let (checkout, files) = (request.checkout.take(), &environment_of(plan.agent_name, plan.agent)?.files);
        let revision = checkout.as_ref().and_then(|checkout| checkout.pin.clone());
        let source =
            BuildSource { revision: revision.clone().unwrap_or_default(), ..environment::source_for(plan, asked)? };
        let mut wanted = self.wanted(plan, source, None).await?;
        loop {
            let Chosen { build, base, warning } = self.choose_base(plan, &wanted).await?;
            let sandbox = self.new_sandbox(plan, Some(&base)).await?;
            let tunnel_guard = self.begin_preparing(&sandbox, route).await?;
            if base.manifest.repository == revision {
                self.store_base(&base).await?;
            } else {
                let base_roots = Some((&base.manifest.roots).into());
                let request = PrepareRequest { base: base_roots, checkout: checkout.clone(), ..request.clone() };
                // Only a checkout shows whether this commit's set-up files are the base's.
                let own_files = self.check_out(&sandbox, &request, Some(&base), files.iter().collect()).await?;
                if wanted.files.replace(own_files.clone()).is_none() && own_files != build.files {
                    retry_while_down(|| self.coordinator.db.retire_own_sandbox(&self.leased.lease)).await?;
                    self.announce_phase(Phase::Starting).await;
                    continue;
                }
            }
            if let Some(warning) = warning {
                self.log.status(Phase::Preparing, &warning).await;
            }
            return Ok((sandbox, tunnel_guard));
        }
    }

    /// If the head is a checkout that was just imported, adds the environment to it, as a turn of its own.
    pub(super) async fn add_base_to_import(&mut self, plan: &Plan<'_>) -> Result<(), TurnError> {
        let is_import =
            |head: &Checkpoint| matches!(head.summary.origin, CheckpointOrigin::Import) && head.harness().is_none();
        let (coordinator, files) = (self.coordinator.clone(), &environment_of(plan.agent_name, plan.agent)?.files);
        let Some(head) = self.leased.session.head.clone().filter(is_import) else { return Ok(()) };
        if coordinator.db.start_of(head.session_id).await?.is_none() {
            return Ok(());
        }
        let policy = &plan.agent.access.repository;
        let own =
            head.manifest.repository.as_ref().map(|it| RepositoryRequest { url: it.url.clone(), ..Default::default() });
        let revision = match policy.choose(own.as_ref(), None) {
            Ok(revision) => revision,
            Err(_) if policy.own.is_none() => None,
            Err(_) => {
                let notice = "this checkout is of another repository than the agent's, so it gets no environment";
                self.log.status(Phase::Starting, notice).await;
                return Ok(());
            }
        };
        let reader = coordinator.storage.read_lineage(head.lineage, PinScope::Upload).await?;
        let own_files = hash_files(&reader, &head.manifest.roots.workspace, files.iter().collect()).await?;
        let source = environment::source_for(plan, revision.as_ref())?;
        let mut wanted = self.wanted(plan, source, revision.map(|_| own_files)).await?;
        // The git host is asked only if a build may be needed.
        let builds = coordinator.db.builds(plan.agent_name).await?;
        if !matches!(environment::choose(&builds, &wanted), Choice::Use { refresh: None, .. }) {
            wanted.source = environment::resolve(&coordinator, plan.agent, wanted.source).await?;
        }
        let Chosen { base, warning, .. } = self.choose_base(plan, &wanted).await?;
        if let Some(warning) = warning {
            self.log.status(Phase::Starting, &warning).await;
        }
        self.graft(&head, &base).await
    }

    async fn graft(&mut self, head: &Checkpoint, base: &Checkpoint) -> Result<(), TurnError> {
        let (db, LeasedRun { lease, agent, owner, .. }) = (&self.coordinator.db, &self.leased);
        let reader = self.coordinator.storage.read_lineage(head.lineage, PinScope::Lineage).await?;
        let (mut upload, before) =
            (Upload::new(reader.clone()), db.checkpoint_at(base.session_id, TurnNumber(0)).await?);
        let (own, made) = (&head.manifest.roots, &base.manifest.roots);
        let before = before.as_ref().map(|checkout| &checkout.manifest.roots.workspace);
        let workspace = Graft::new(&mut upload).workspace(&own.workspace, before, &made.workspace).await?;
        let roots = Roots { workspace, home: made.home.clone(), native: own.native.clone() };
        let manifest =
            Manifest { origin: Origin::Turn, parent: Some(head.summary.digest), roots, ..head.manifest.clone() };
        let stored_bytes = upload.finish(&manifest).await?;
        require_restorable(&reader, &manifest, Some(&head.manifest), agent.provider.capacity()).await?;
        require_room(&reader, &manifest, Some(&head.manifest), agent.provider.capacity()).await?;

        let added = Walk::new((&reader, Some(&own.workspace)), (&reader, Some(&manifest.roots.workspace)), b"");
        let (pin, changed_files, origin) = (reader.pin(), added.count_files().await?, CheckpointOrigin::Environment);
        let new =
            NewCheckpoint { pin, manifest: &manifest, stored_bytes, changed_files, origin, edited_paths: Vec::new() };
        if !retry_while_down(|| db.record_graft(lease, head, &new, agent.keep_checkpoints)).await? {
            return Err(DbErrorKind::Unavailable.because("the environment was collected during an outage").into());
        }
        self.leased.session = retry_while_down(|| db.session(owner, &self.leased.session.name)).await?;
        Ok(())
    }

    /// Stores the base as turn 0, which takes only a manifest.
    async fn store_base(&mut self, base: &Checkpoint) -> Result<(), TurnError> {
        let session = &self.leased.session;
        let reader = self.coordinator.storage.read_lineage(session.lineage, PinScope::Upload).await?;
        let (parent, session, run) = (Some(base.summary.digest), session.name.to_string(), String::new());
        let manifest = Manifest { origin: Origin::Fork, parent, session, run, generation: 0, ..base.manifest.clone() };
        let stored_bytes = Upload::new(reader.clone()).finish(&manifest).await?;
        let origin =
            if manifest.repository.is_some() { CheckpointOrigin::Checkout } else { CheckpointOrigin::Environment };
        let (pin, edited_paths) = (reader.pin(), Vec::new());
        self.record_checkout(&NewCheckpoint {
            pin,
            manifest: &manifest,
            stored_bytes,
            changed_files: 0,
            origin,
            edited_paths,
        })
        .await
    }

    async fn wanted(&self, plan: &Plan<'_>, source: BuildSource, files: Option<String>) -> Result<Wanted, TurnError> {
        let builds = self.coordinator.db.builds(plan.agent_name).await?;
        let last_ended =
            builds.iter().find(|build| build.run.state.is_finished()).map(|it| it.number).unwrap_or_default();
        Ok(Wanted { source, files, last_ended, max_age: environment_of(plan.agent_name, plan.agent)?.max_age })
    }

    /// Finds or waits for a base, and links the session's lineage to it.
    async fn choose_base(&mut self, plan: &Plan<'_>, wanted: &Wanted) -> Result<Chosen, TurnError> {
        let coordinator = self.coordinator.clone();
        for _ in 0..MAX_ROUNDS {
            let builds = retry_while_down(|| coordinator.db.builds(plan.agent_name)).await?;
            match environment::choose(&builds, wanted) {
                Choice::Start(cause) => environment::start(&coordinator, plan, &builds, &wanted.source, cause).await?,
                Choice::Wait(build) => self.wait_for(build).await?,
                Choice::Fail(build) => {
                    let failure = environment::describe_failure(build);
                    let message =
                        format!("agent {} has no environment to start from, because its {failure}", build.agent);
                    return Err(Reason::SetupFailed.because(message).into());
                }
                Choice::Use { build, warning, refresh } => {
                    if let Some((source, cause)) = refresh
                        && let Err(error) = environment::refresh(&coordinator, plan, &builds, *source, &cause).await
                    {
                        tracing::warn!(reason = %error.reason(), "cannot start a build");
                    }
                    if let Some(chosen) = self.link(&builds, build, warning).await? {
                        return Ok(chosen);
                    }
                }
            }
        }
        Err(Reason::SetupFailed.because("the environment's builds keep being restarted; let one finish").into())
    }

    /// `None` if the base has just been given up.
    async fn link(
        &mut self,
        builds: &[Build],
        build: &Build,
        mut warning: Option<String>,
    ) -> Result<Option<Chosen>, TurnError> {
        let (db, lease) = (&self.coordinator.db, &self.leased.lease);
        failpoint::hit("before_link_base").await?;
        let Some(linked) = retry_while_down(|| db.link_base(lease, build.lineage)).await? else { return Ok(None) };
        if linked.lineage != self.leased.session.lineage {
            (self.leased.session.lineage, self.leased.damage, self.leased.has_new_damage) =
                (linked.lineage, linked.damage, false);
        }
        let own = builds.iter().find(|it| it.lineage == linked.base).ok_or_else(|| {
            Reason::SetupFailed
                .because("the session has saved work on another agent's environment; start a new session")
        })?;
        if own.number != build.number {
            warning = Some(format!(
                "this session keeps the environment's older build {}, which its saved work is on",
                own.number
            ));
        }
        Ok(Some(Chosen { base: base_of(&self.coordinator, own).await?, build: own.clone(), warning }))
    }

    /// Waits for a build to end, without a worker slot, and shows its output.
    async fn wait_for(&mut self, build: &Build) -> Result<(), TurnError> {
        self.log
            .status(Phase::Starting, &format!("waiting for the environment's build {}: {}", build.number, build.cause))
            .await;
        self.waiting.send_replace(true);
        let (mut log, mut unfinished) = (BuildLog::new(&self.coordinator.db, build), String::new());
        loop {
            let more = log.next(true).await?;
            unfinished += more.as_deref().unwrap_or("\n");
            let whole = if unfinished.len() > PIECE_BYTES {
                unfinished.len()
            } else {
                unfinished.rfind('\n').map_or(0, |at| at + 1)
            };
            let mut lines = unfinished[..whole].trim_end();
            while !lines.is_empty() {
                let (piece, rest) = lines.split_at(lines.floor_char_boundary(PIECE_BYTES));
                self.log.status(Phase::Starting, piece).await;
                lines = rest;
            }
            unfinished.drain(..whole);
            if more.is_none() {
                self.waiting.send_replace(false);
                return Ok(());
            }
        }
    }
}
