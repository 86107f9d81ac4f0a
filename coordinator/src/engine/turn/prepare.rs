//! The steps before the prompt is sent: getting a sandbox that holds the session's head, and readying its harness.

use std::collections::BTreeMap;
use std::sync::Arc;

use cairn_shared::archive::quoted;
use cairn_shared::handshake::Capability;
use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::LISTED_ITEMS;
use cairn_shared::proto::supervisor::v1::{Checkout, PrepareRequest, Settings, Setup};
use cairn_shared::turn::Mode;

use super::Turn;
use crate::config::ModelApi;
use crate::db::{self, LeasedRun, failpoint, retry_while_down};
use crate::engine::steps::{Provision, TunnelGuard, TurnError, require_settings, setup_secrets, turn_settings};
use crate::engine::submission;
use crate::gateway::Route;
use crate::model::repository::Revision;
use crate::model::{Checkpoint, Phase, SandboxUse};
use crate::sandbox::SupervisorConnection;
use crate::sandbox::{LONG_CALL_TIMEOUT, Plan, Sandbox, SandboxError};
use crate::support::time;

/// Later attempts at a run use neither a layer nor a spare.
const MAX_SHORTCUT_ATTEMPTS: u32 = 2;

impl Turn {
    /// Readies a sandbox, and then records in the database that it is getting the prompt, after which the run is never
    /// retried. Returns the sandbox, and the guard of its tunnels.
    pub(super) async fn prepare(
        &mut self,
        route: &Arc<Route>,
        repository: Option<Revision>,
    ) -> Result<(Sandbox, TunnelGuard), TurnError> {
        self.announce_phase(Phase::Starting).await;
        self.warn_of_crlf().await;
        let (coordinator, agent, agent_name) =
            (self.coordinator.clone(), self.leased.agent.clone(), self.leased.run.agent.clone());
        let warm = self.leased.sandbox.take();
        let resume = async { coordinator.sandboxes.resume(warm.as_ref()?, self.leased.lease.epoch).await.ok() };
        let (plan, resumed) = tokio::join!(coordinator.sandboxes.plan(&agent_name, &agent), resume);
        let plan = plan?;
        if agent.environment.is_some() {
            self.add_base_to_import(&plan).await?;
        }
        let mut request = self.prepare_request(repository.as_ref()).await?;
        let resolved = request.checkout.clone().and_then(|checkout| checkout.pin);

        let warm = resumed.filter(|_| warm.is_some_and(|warm| plan.can_reuse(&warm)));
        let (sandbox, tunnel_guard, was_warm) = match self.try_warm(warm, route, &request).await {
            Some((sandbox, tunnel_guard)) => (sandbox, tunnel_guard, true),
            None => {
                let (sandbox, tunnel_guard) = self.begin_cold(&plan, route, repository.as_ref(), &mut request).await?;
                prepare_harness(&sandbox, &request).await?;
                (sandbox, tunnel_guard, false)
            }
        };
        let repository = resolved.or(repository);

        self.announce_phase(Phase::Executing).await;
        let LeasedRun { lease, run, agent, .. } = &mut self.leased;
        run.state.sandbox = Some(SandboxUse { generation: sandbox.generation, was_warm });
        retry_while_down(|| async {
            failpoint::hit("before_record_prompt").await?;
            self.coordinator.db.record_prompt(lease, run, agent.timeout.0, repository.as_ref()).await?;
            failpoint::hit("after_record_prompt").await
        })
        .await?;
        run.state.is_prompted = true;
        self.leased.repository = repository;
        Ok((sandbox, tunnel_guard))
    }

    /// Warns of a shell script with CRLF line ends. It still runs as sent, since a carriage return may be intended.
    async fn warn_of_crlf(&self) {
        let LeasedRun { agent, submission, run, .. } = &self.leased;
        if agent.harness.kind == HarnessKind::Shell && submission.prompt.contains("\r\n") && run.state.attempts <= 1 {
            let notice = "the script has CRLF line ends, and bash takes each carriage return as part of a command or \
                          a file's name; save it with LF line ends, or pipe it through `tr -d '\\r'`";
            self.log.status(Phase::Starting, notice).await;
        }
    }

    /// Readies the turn in the warm sandbox. `None` if there is none, or it is of no use.
    async fn try_warm(
        &mut self,
        warm: Option<Sandbox>,
        route: &Arc<Route>,
        request: &PrepareRequest,
    ) -> Option<(Sandbox, TunnelGuard)> {
        let sandbox = warm?;
        let prepared = async {
            let tunnel_guard = self.begin_preparing(&sandbox, route).await?;
            prepare_harness(&sandbox, request).await.map(|()| tunnel_guard)
        };
        match prepared.await {
            Ok(tunnel_guard) => {
                self.coordinator.metrics.count_sandbox("warm");
                Some((sandbox, tunnel_guard))
            }
            Err(error) => {
                tracing::info!(reason = %error.reason(), "the warm sandbox is of no use");
                self.announce_phase(Phase::Starting).await;
                None
            }
        }
    }

    /// Gets a new sandbox with the files that the turn starts from, and takes what that has done out of `request`.
    async fn begin_cold(
        &mut self,
        plan: &Plan<'_>,
        route: &Arc<Route>,
        asked: Option<&Revision>,
        request: &mut PrepareRequest,
    ) -> Result<(Sandbox, TunnelGuard), TurnError> {
        let head = self.leased.session.head.clone();
        if request.conversation.is_none() {
            let is_attended = request.settings.as_ref().is_some_and(|settings| settings.questions);
            self.coordinator.spares.note_new_conversation(plan.agent_name, is_attended);
        }
        let (sandbox, tunnel_guard) = if head.is_none() && plan.agent.environment.is_some() {
            self.begin_on_base(plan, route, asked, request).await?
        } else {
            let sandbox = self.new_sandbox(plan, head.as_ref()).await?;
            let tunnel_guard = self.begin_preparing(&sandbox, route).await?;
            (sandbox, tunnel_guard)
        };
        // With an older image the checkout stays part of the turn.
        if request.checkout.is_some() && sandbox.connection.has(Capability::Checkouts, self.leased.lease.epoch).await? {
            let setup_files = if self.is_build() { self.leased.submission.metadata.clone() } else { BTreeMap::new() };
            let files = self.check_out(&sandbox, request, None, setup_files.keys().collect()).await?;
            request.checkout = None;
            if self.is_build() {
                retry_while_down(|| self.coordinator.db.record_build_files(self.leased.run.id, &files)).await?;
            }
        }
        request.base = self.parent().map(|parent| (&parent.manifest.roots).into());
        Ok((sandbox, tunnel_guard))
    }

    /// Gets a spare or a new sandbox, and restores the checkpoint in it.
    pub(super) async fn new_sandbox(
        &mut self,
        plan: &Plan<'_>,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Sandbox, TurnError> {
        let (coordinator, lease) = (self.coordinator.clone(), self.leased.lease);
        // A shortcut that fails only after the restore would otherwise fail every attempt.
        let mut provision = match self.leased.run.state.attempts {
            ..=MAX_SHORTCUT_ATTEMPTS => Provision::choose(&coordinator, plan, checkpoint).await?,
            _ => Provision::without_spare(&coordinator, plan, checkpoint, None),
        };
        loop {
            let restored = async {
                let sandbox = provision.sandbox_for_turn(&lease).await?;
                if !sandbox.connection.has(Capability::TracksHiddenWrites, lease.epoch).await? {
                    let notice = "the sandbox's image is from an older release, which can miss rare kinds of write; \
                                  rebuild it with `cairn image build`";
                    self.log.status(Phase::Starting, notice).await;
                }
                self.require_capabilities(&sandbox).await?;
                if checkpoint.is_some() {
                    self.announce_phase(Phase::Restoring).await;
                    self.layer_need = provision.restore(&sandbox.connection, lease.epoch).await?;
                    failpoint::hit("after_restore").await?;
                }
                Ok(sandbox)
            };
            match restored.await {
                Ok(sandbox) => {
                    coordinator.spares.note_layer(plan.agent_name, provision.layer());
                    return Ok(sandbox);
                }
                Err(error) => provision.fall_back(error).await?,
            }
            self.announce_phase(Phase::Starting).await;
        }
    }

    /// Opens the sandbox's tunnels. The checkout needs the gateway, and so do MCP servers, whose connections last into
    /// the turn.
    pub(super) async fn begin_preparing(
        &mut self,
        sandbox: &Sandbox,
        route: &Arc<Route>,
    ) -> Result<TunnelGuard, TurnError> {
        self.require_capabilities(sandbox).await?;
        self.require_model_support(&sandbox.connection).await?;
        self.announce_phase(Phase::Preparing).await;
        Ok(self.tunnels.serve(&sandbox.connection, self.leased.lease.epoch, route))
    }

    /// Fails if the turn needs what the sandbox's supervisor lacks. One from an older image would silently ignore it.
    async fn require_capabilities(&self, sandbox: &Sandbox) -> Result<(), SandboxError> {
        let LeasedRun { lease, agent, submission, .. } = &self.leased;
        require_settings(&sandbox.connection, lease.epoch, agent).await?;
        if self.is_build() && !sandbox.connection.has(Capability::Environments, lease.epoch).await? {
            return Err(SandboxError::image_too_old("run the agent's `setup`"));
        }
        let needs = [
            (!agent.harness.ask.is_empty(), "ask for approval, as the agent's `ask` requires"),
            (agent.access.ask_hosts, "wait for an answer, as the agent's `ask_hosts` requires"),
            (agent.harness.context_window.is_some(), "use the agent's `context_window`"),
            (submission.options.mode != Mode::Work, "plan or compact"),
            (!submission.options.client_tools.is_empty(), "offer a client's tools"),
            // It would go on using this turn's choice in later turns.
            (
                submission.options.model.is_some() || submission.options.reasoning_effort.is_some(),
                "change the model for one turn",
            ),
        ];
        match needs.into_iter().find(|(is_needed, _)| *is_needed) {
            Some((_, feature)) if !sandbox.connection.has(Capability::Inputs, lease.epoch).await? => {
                Err(SandboxError::image_too_old(feature))
            }
            _ => Ok(()),
        }
    }

    /// Fails if the image cannot speak the API of the agent's model server, or be stopped at the agent's limits.
    async fn require_model_support(&self, connection: &SupervisorConnection) -> Result<(), TurnError> {
        let LeasedRun { lease, agent, .. } = &self.leased;
        let Some(server) = &agent.access.model_server else { return Ok(()) };
        let has_limits = agent.harness.max_steps.is_some() || agent.harness.budget_usd.is_some();
        for (is_needed, capability, feature) in [
            (
                self.coordinator.gateway.model_server(server)?.api == ModelApi::Bedrock,
                Capability::Bedrock,
                "use Bedrock",
            ),
            (has_limits && agent.harness.kind == HarnessKind::Codex, Capability::Inputs, "stop Codex at a limit"),
        ] {
            if is_needed && !connection.has(capability, lease.epoch).await? {
                return Err(SandboxError::image_too_old(feature).into());
            }
        }
        Ok(())
    }

    /// The agent's settings, with the options of this turn.
    async fn settings(&self, repository: Option<&Revision>) -> Result<Settings, TurnError> {
        let LeasedRun { agent, submission, .. } = &self.leased;
        let options = submission.options.clone();
        // A replica of the first release could take the turn over, and would never see its questions.
        let is_attended = options.mode == Mode::Plan
            || (submission.is_interactive
                && self.coordinator.db.require_of_all_replicas(db::Capability::Inputs, "").await.is_ok());
        let usual = turn_settings(&self.coordinator.gateway, agent, repository, is_attended).await?;
        Ok(Settings {
            model: options.model.unwrap_or(usual.model.clone()),
            reasoning_effort: options.reasoning_effort.unwrap_or(usual.reasoning_effort.clone()),
            client_tools: options.client_tools,
            setup: self
                .is_build()
                .then(|| Setup { secrets: setup_secrets(agent, &usual), revision: repository.cloned() }),
            ..usual
        })
    }

    /// The prompt, and then the files that people have changed behind the agent's back.
    fn prompt(&self) -> String {
        let LeasedRun { agent, submission, .. } = &self.leased;
        let edited = self.edited_paths();
        if edited.is_empty() || agent.harness.kind == HarnessKind::Shell || submission.options.mode == Mode::Compact {
            return submission.prompt.clone();
        }
        let list: String = edited.iter().map(|path| format!("\n- {}", quoted(path))).collect();
        let more = if edited.len() == LISTED_ITEMS { "\n- and perhaps others" } else { "" };
        format!("{}\n\nSince your last turn, a person has changed these files:{list}{more}", submission.prompt)
    }

    /// Builds the supervisor's `Prepare` request. For a session's first turn, it asks the git host which commit to use.
    async fn prepare_request(&self, repository: Option<&Revision>) -> Result<PrepareRequest, TurnError> {
        let LeasedRun { lease, session, run, agent, submission, .. } = &self.leased;
        let head = session.head.as_ref().map(|head| &head.manifest);
        // Checked at submission too, but the head has moved since if the run had to wait.
        submission::require_same_harness(session, agent)?;
        let checkout = match repository {
            Some(wanted) if head.is_none() => Some(Checkout {
                pin: Some(self.coordinator.gateway.resolve(&agent.access, wanted).await?),
                depth: agent.access.repository.depth.unwrap_or(1),
            }),
            _ => None,
        };
        Ok(PrepareRequest {
            epoch: lease.epoch.0,
            run: run.name.to_string(),
            base: head.map(|head| (&head.roots).into()),
            conversation: head
                .and_then(|head| head.conversation.clone())
                .filter(|_| !submission.options.new_conversation),
            settings: Some(self.settings(repository).await?),
            prompt: self.prompt(),
            mode: submission.options.mode.into(),
            attachments: submission.attachments.iter().cloned().map(Into::into).collect(),
            output_schema: submission.output_schema.clone().unwrap_or_default(),
            timeout_millis: time::millis(agent.timeout.0).unsigned_abs(),
            checkout,
            exclude: agent.exclude.clone(),
            checkout_only: false,
            harness_only: false,
        })
    }
}

/// Has the supervisor check that it holds the files that the turn starts from, and ready the harness.
async fn prepare_harness(sandbox: &Sandbox, request: &PrepareRequest) -> Result<(), TurnError> {
    sandbox
        .connection
        .call(LONG_CALL_TIMEOUT, |mut client| async move { client.prepare(request.clone()).await })
        .await?;
    tracing::Span::current().record("generation", sandbox.generation.0);
    Ok(())
}
