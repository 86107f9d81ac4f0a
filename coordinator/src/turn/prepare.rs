//! All that comes before the prompt: a sandbox that holds the head, with its harness ready.

use std::sync::Arc;
use std::time::Duration;

use cairn_shared::format::{Object, RepositoryPin};
use cairn_shared::proto::supervisor::v1::{Checkout, McpServer, PrepareRequest, RestoreRequest, Settings};
use cairn_shared::proto::v1::Phase;
use cairn_shared::{Failure, Reason};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::tunnel::Serving;
use super::{ATTEMPTS, Turn};
use crate::checkpoint::Restore;
use crate::config::Agent;
use crate::db::{Claimed, StoredCheckpoint, persist};
use crate::gateway::Route;
use crate::sandbox::{Link, Sandbox, lost};
use crate::{failpoint, submission, time};

/// For a checkout, or for writing out the last of a restore. It is less than a supervisor waits to be wanted.
const SLOW: Duration = Duration::from_secs(20 * 60);

impl Turn {
    /// Ends by recording the prompt. Returns the sandbox, its open gateway, and the repository with its commit.
    pub(super) async fn prepare(
        &mut self,
        route: &Arc<Route>,
        repository: Option<RepositoryPin>,
    ) -> Result<(Sandbox, Serving, Option<RepositoryPin>), Failure> {
        self.enter(Phase::Starting).await;
        if self.claimed.run.summary.attempts > ATTEMPTS {
            return Err(lost("every coordinator that began the run stopped before it had started"));
        }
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

    async fn ready_sandbox(
        &mut self,
        route: &Arc<Route>,
        request: &PrepareRequest,
    ) -> Result<(Sandbox, Serving), Failure> {
        let (coordinator, lease, agent) = (self.coordinator.clone(), self.claimed.lease, self.claimed.agent.clone());
        let agent_name = crate::name::Name::parse("agents", &self.claimed.run.summary.agent)?;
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
        let restore = self.claimed.session.head.clone().map(|head| Restoring::begin(self, head));
        let (sandbox, source) = match sandboxes.take_spare(&lease, &plan).await? {
            Some(spare) => (spare, "spare"),
            None => (sandboxes.create(&lease, &plan).await?, "new"),
        };
        metrics.count_sandbox(source);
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

/// The head, being read from the store a few batches ahead of the sandbox.
struct Restoring {
    head: StoredCheckpoint,
    batches: mpsc::Receiver<Vec<Object>>,
    reading: AbortOnDropHandle<Result<Restore, Failure>>,
}

impl Restoring {
    fn begin(turn: &Turn, head: StoredCheckpoint) -> Self {
        let (sender, batches) = mpsc::channel(8);
        let (storage, checkpoint) = (turn.coordinator.storage.clone(), head.clone());
        let reading = tokio::spawn(async move {
            let mut restore = Restore::new(storage.read_lineage(checkpoint.lineage).await?, &checkpoint);
            restore.send(sender).await.map(|()| restore)
        });
        Self { head, batches, reading: AbortOnDropHandle::new(reading) }
    }

    async fn finish(self, link: &Link, epoch: i64, agent: &Agent) -> Result<(), Failure> {
        let Self { head, mut batches, reading } = self;
        let mut next = RestoreRequest {
            epoch,
            sequence: 1,
            roots: Some((&head.manifest.roots).into()),
            harness: agent.harness().to_string(),
            ..RestoreRequest::default()
        };
        let send = |request: RestoreRequest| async move {
            let request = &request;
            link.call(SLOW, |mut client| async move { client.restore(request.clone()).await }).await.map(drop)
        };
        let mut sent = Ok(());
        while sent.is_ok()
            && let Some(batch) = batches.recv().await
        {
            let following = RestoreRequest { epoch, sequence: next.sequence + 1, ..RestoreRequest::default() };
            let objects = batch.into_iter().map(Into::into).collect();
            sent = send(RestoreRequest { objects, ..std::mem::replace(&mut next, following) }).await;
        }
        drop(batches);
        let restore = reading.await??;
        if sent.is_ok() {
            sent = send(RestoreRequest { last: true, ..next }).await;
        }
        match sent {
            // The sandbox's word is not enough to call the store damaged.
            Err(failure)
                if matches!(
                    failure.reason,
                    Reason::ObjectDamaged | Reason::ObjectMissing | Reason::CheckpointInvalid
                ) =>
            {
                restore.find_damage().await?;
                Err(lost(&format!("it could not restore the head ({})", failure.message)))
            }
            sent => sent,
        }
    }
}

fn settings(agent: &Agent, repository: Option<&RepositoryPin>) -> Result<Settings, Failure> {
    let mut env = agent.env.clone();
    for name in &agent.env_from {
        let unset =
            |_| Reason::ConfigInvalid.because(format!("env_from names {name}; set it where `cairn serve` runs"));
        env.insert(name.clone(), std::env::var(name).map_err(unset)?);
    }
    let mcp_servers = agent.mcp_servers.clone().into_iter().map(|(name, server)| McpServer {
        name,
        command: server.command.unwrap_or_default(),
        args: server.args,
        env: server.env,
        url: server.url.unwrap_or_default(),
    });
    let has_own_network = agent.network != "none" || agent.direct_model;
    Ok(Settings {
        harness: agent.harness().to_string(),
        model: agent.model.clone().unwrap_or_default(),
        system_prompt: agent.system_prompt.clone().unwrap_or_default(),
        instructions: agent.instructions.clone().unwrap_or_default(),
        allowed_tools: agent.allowed_tools.clone(),
        denied_tools: agent.denied_tools.clone(),
        mcp_servers: mcp_servers.collect(),
        max_steps: agent.max_steps.unwrap_or_default(),
        budget_usd: agent.budget_usd.unwrap_or_default(),
        reasoning_effort: agent.reasoning_effort.clone().unwrap_or_default(),
        env,
        web_fetch: agent.web_fetch,
        direct_model: agent.direct_model,
        proxy: !has_own_network || !agent.allow_hosts.is_empty() || !agent.allow_private_hosts.is_empty(),
        repository_url: repository.map(|repository| repository.url.clone()).unwrap_or_default(),
    })
}
