//! All that comes before the prompt: a sandbox that holds the head, with its harness ready.

use std::sync::Arc;

use cairn_shared::Failure;
use cairn_shared::format::RepositoryPin;
use cairn_shared::handshake::Capability;
use cairn_shared::harness::HarnessKind;
use cairn_shared::proto::supervisor::v1::{Checkout, PrepareRequest};
use cairn_shared::proto::v1::Phase;

use super::Turn;
use super::restore::Restoring;
use super::settings::settings;
use super::tunnel::Serving;
use crate::db::{Claimed, persist};
use crate::gateway::Route;
use crate::name::Name;
use crate::sandbox::{SLOW, Sandbox};
use crate::{failpoint, submission, time};

impl Turn {
    /// Ends by recording the prompt. Returns the sandbox, its open gateway, and the repository with its commit.
    pub(super) async fn prepare(
        &mut self,
        route: &Arc<Route>,
        repository: Option<RepositoryPin>,
    ) -> Result<(Sandbox, Serving, Option<RepositoryPin>), Failure> {
        self.enter(Phase::Starting).await;
        self.warn_of_crlf().await;
        let request = self.request(repository.as_ref()).await?;
        let repository = request.checkout.clone().and_then(|checkout| checkout.pin).or(repository);
        let (sandbox, serving) = self.ready_sandbox(route, &request).await?;

        self.enter(Phase::Executing).await;
        let Claimed { lease, run, agent, .. } = &mut self.claimed;
        run.summary.generation = sandbox.generation;
        persist(|| async {
            failpoint::hit("before_record_prompt").await?;
            self.coordinator.db.record_prompt(lease, &run.summary, agent.timeout.0, repository.as_ref()).await?;
            failpoint::hit("after_record_prompt").await
        })
        .await?;
        run.prompted = true;
        Ok((sandbox, serving, repository))
    }

    /// The script still runs as it was sent: a carriage return may be meant, as in a here-document.
    async fn warn_of_crlf(&self) {
        let Claimed { agent, submission, run, .. } = &self.claimed;
        if agent.harness() == HarnessKind::Shell && submission.prompt.contains("\r\n") && run.summary.attempts <= 1 {
            let notice = "the script has CRLF line ends, and bash takes each carriage return as part of a command or \
                          a file's name; save it with LF line ends, or pipe it through `tr -d '\\r'`";
            self.log.status(Phase::Starting, notice).await;
        }
    }

    async fn ready_sandbox(
        &mut self,
        route: &Arc<Route>,
        request: &PrepareRequest,
    ) -> Result<(Sandbox, Serving), Failure> {
        let (coordinator, lease, agent) = (self.coordinator.clone(), self.claimed.lease, self.claimed.agent.clone());
        let agent_name = Name::parse("agents", &self.claimed.run.summary.agent)?;
        let (sandboxes, metrics) = (&coordinator.sandboxes, &coordinator.metrics);

        let warm = self.claimed.sandbox.take();
        let wake = async { sandboxes.wake(warm.as_ref()?).await.ok() };
        let (plan, woken) = tokio::join!(sandboxes.plan(&agent_name, &agent), wake);
        let plan = plan?;
        if let Some(sandbox) = woken.filter(|_| warm.is_some_and(|warm| plan.suits(&warm))) {
            match self.prepare_in(&sandbox, route, request).await {
                Ok(serving) => {
                    metrics.count_sandbox("warm");
                    self.claimed.run.summary.warm = true;
                    return Ok((sandbox, serving));
                }
                Err(failure) => tracing::info!(reason = %failure.reason, "the warm sandbox is of no use"),
            }
            self.enter(Phase::Starting).await;
        }

        // Reading begins while the sandbox is still starting.
        let restore = self.claimed.session.head.clone().map(|head| Restoring::begin(&coordinator.storage, head));
        let (sandbox, source) = match sandboxes.take_spare(&lease, &plan).await? {
            Some(spare) => (spare, "spare"),
            None => (sandboxes.create(&lease, &plan).await?, "new"),
        };
        metrics.count_sandbox(source);
        if !sandbox.link.has(Capability::TracksHiddenWrites, lease.epoch).await? {
            let notice = "the sandbox's image is from an older release, which can miss rare kinds of write; \
                          rebuild it with `cairn image build`";
            self.log.status(Phase::Starting, notice).await;
        }
        if let Some(restore) = restore {
            self.enter(Phase::Restoring).await;
            restore.finish(&sandbox.link, lease.epoch, &agent).await?;
            failpoint::hit("after_restore").await?;
        }
        let serving = self.prepare_in(&sandbox, route, request).await?;
        Ok((sandbox, serving))
    }

    async fn prepare_in(
        &mut self,
        sandbox: &Sandbox,
        route: &Arc<Route>,
        request: &PrepareRequest,
    ) -> Result<Serving, Failure> {
        self.enter(Phase::Preparing).await;
        // The checkout needs the gateway, and so do MCP servers, whose connections last into the turn.
        let serving = self.tunnels.serve(&sandbox.link, request.epoch, route);
        sandbox.link.call(SLOW, |mut client| async move { client.prepare(request.clone()).await }).await?;
        tracing::Span::current().record("generation", sandbox.generation);
        Ok(serving)
    }

    async fn request(&self, repository: Option<&RepositoryPin>) -> Result<PrepareRequest, Failure> {
        let Claimed { lease, session, run, agent, submission, .. } = &self.claimed;
        let head = session.head.as_ref().map(|head| &head.manifest);
        // Checked at submission too, but the head has moved since if the run had to wait.
        submission::require_same_harness(session, agent)?;
        let checkout = match repository {
            Some(wanted) if head.is_none() => Some(Checkout {
                pin: Some(self.coordinator.gateway.resolve(agent, wanted).await?),
                depth: agent.repository.as_ref().and_then(|repository| repository.depth).unwrap_or(1),
            }),
            _ => None,
        };
        Ok(PrepareRequest {
            epoch: lease.epoch,
            run: run.name.to_string(),
            base: head.map(|head| (&head.roots).into()),
            conversation: head.and_then(|head| head.conversation.clone()),
            settings: Some(settings(agent, repository)?),
            prompt: submission.prompt.clone(),
            attachments: submission.attachments.clone(),
            output_schema: submission.output_schema.clone(),
            timeout_millis: time::millis(agent.timeout.0).unsigned_abs(),
            checkout,
            exclude: agent.exclude.clone(),
        })
    }
}
