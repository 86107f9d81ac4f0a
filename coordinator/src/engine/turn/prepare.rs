//! The steps before the prompt is sent: getting a sandbox that holds the session's head, and readying its harness.

use std::sync::Arc;

use cairn_shared::archive::quoted;
use cairn_shared::handshake::Capability;
use cairn_shared::harness::HarnessKind;
use cairn_shared::limits::LISTED_ITEMS;
use cairn_shared::proto::supervisor::v1::{Checkout, PrepareRequest, Settings};
use cairn_shared::turn::Mode;

use super::Turn;
use crate::db::{self, LeasedRun, failpoint, retry_while_down};
use crate::engine::steps::{Restoring, TunnelGuard, TurnError, require_projects, settings};
use crate::engine::submission;
use crate::gateway::Route;
use crate::model::repository::Revision;
use crate::model::{Phase, SandboxUse};
use crate::sandbox::{LONG_CALL_TIMEOUT, Sandbox, SandboxError};
use crate::support::time;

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
        let request = self.prepare_request(repository.as_ref()).await?;
        let repository = request.checkout.clone().and_then(|checkout| checkout.pin).or(repository);
        let (sandbox, tunnel_guard, was_warm) = self.ready_sandbox(route, &request).await?;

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

    /// Gets a prepared sandbox: the warm one, else a spare, else a new one. The flag says whether it was the warm one.
    async fn ready_sandbox(
        &mut self,
        route: &Arc<Route>,
        request: &PrepareRequest,
    ) -> Result<(Sandbox, TunnelGuard, bool), TurnError> {
        let (coordinator, lease, agent) = (self.coordinator.clone(), self.leased.lease, self.leased.agent.clone());
        let agent_name = self.leased.run.agent.clone();
        let (sandboxes, metrics) = (&coordinator.sandboxes, &coordinator.metrics);

        let warm = self.leased.sandbox.take();
        let resume = async { sandboxes.resume(warm.as_ref()?).await.ok() };
        let (plan, resumed) = tokio::join!(sandboxes.plan(&agent_name, &agent), resume);
        let plan = plan?;
        if let Some(sandbox) = resumed.filter(|_| warm.is_some_and(|warm| plan.can_reuse(&warm))) {
            match self.prepare_in(&sandbox, route, request).await {
                Ok(tunnel_guard) => {
                    metrics.count_sandbox("warm");
                    return Ok((sandbox, tunnel_guard, true));
                }
                Err(error) => tracing::info!(reason = %error.reason(), "the warm sandbox is of no use"),
            }
            self.announce_phase(Phase::Starting).await;
        }

        // Start reading the head from the store now, so that it overlaps with the sandbox's start.
        let restore = self.leased.session.head.clone().map(|head| Restoring::begin(&coordinator.storage, head));
        let (sandbox, source) = match sandboxes.take_spare(&lease, &plan).await? {
            Some(spare) => (spare, "spare"),
            None => (sandboxes.create(&lease, &plan).await?, "new"),
        };
        metrics.count_sandbox(source);
        if !sandbox.connection.has(Capability::TracksHiddenWrites, lease.epoch).await? {
            let notice = "the sandbox's image is from an older release, which can miss rare kinds of write; \
                          rebuild it with `cairn image build`";
            self.log.status(Phase::Starting, notice).await;
        }
        self.require_capabilities(&sandbox).await?;
        if let Some(restore) = restore {
            self.announce_phase(Phase::Restoring).await;
            restore.finish(&sandbox.connection, lease.epoch, agent.harness.kind).await?;
            failpoint::hit("after_restore").await?;
        }
        let tunnel_guard = self.prepare_in(&sandbox, route, request).await?;
        Ok((sandbox, tunnel_guard, false))
    }

    /// Opens the sandbox's tunnels, and has its supervisor check that it holds the head and ready the harness.
    async fn prepare_in(
        &mut self,
        sandbox: &Sandbox,
        route: &Arc<Route>,
        request: &PrepareRequest,
    ) -> Result<TunnelGuard, TurnError> {
        self.require_capabilities(sandbox).await?;
        self.announce_phase(Phase::Preparing).await;
        // The checkout needs the gateway, and so do MCP servers, whose connections last into the turn.
        let tunnel_guard = self.tunnels.serve(&sandbox.connection, self.leased.lease.epoch, route);
        let request = &self.check_out(sandbox, request.clone()).await?;
        sandbox
            .connection
            .call(LONG_CALL_TIMEOUT, |mut client| async move { client.prepare(request.clone()).await })
            .await?;
        tracing::Span::current().record("generation", sandbox.generation.0);
        Ok(tunnel_guard)
    }

    /// Fails if the turn needs what the sandbox's supervisor lacks. One from an older image would silently ignore it.
    async fn require_capabilities(&self, sandbox: &Sandbox) -> Result<(), SandboxError> {
        let LeasedRun { lease, agent, submission, .. } = &self.leased;
        require_projects(&sandbox.connection, lease.epoch, agent).await?;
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

    /// The agent's settings, with the options of this turn.
    async fn settings(&self, repository: Option<&Revision>) -> Result<Settings, TurnError> {
        let LeasedRun { agent, submission, .. } = &self.leased;
        let (usual, options) = (settings(agent, repository).await?, submission.options.clone());
        // A replica of the first release could take the turn over, and would never see its questions.
        let is_attended = async || {
            submission.is_interactive
                && self.coordinator.db.require_of_all_replicas(db::Capability::Inputs, "").await.is_ok()
        };
        Ok(Settings {
            questions: agent.harness.always_allows_questions() || options.mode == Mode::Plan || is_attended().await,
            model: options.model.unwrap_or(usual.model.clone()),
            reasoning_effort: options.reasoning_effort.unwrap_or(usual.reasoning_effort.clone()),
            client_tools: options.client_tools,
            retry_millis: time::millis(self.coordinator.config.models.openai.retry_for.0).unsigned_abs(),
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
        })
    }
}
