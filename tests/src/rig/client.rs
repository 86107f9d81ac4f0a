//! The generated gRPC clients with their default limits, and shorthands for what most tests do.

use std::net::SocketAddr;

use cairn_shared::Failure;
use cairn_shared::proto::v1::agent_service_client::AgentServiceClient;
use cairn_shared::proto::v1::audit_service_client::AuditServiceClient;
use cairn_shared::proto::v1::checkpoint_service_client::CheckpointServiceClient;
use cairn_shared::proto::v1::configuration_service_client::ConfigurationServiceClient;
use cairn_shared::proto::v1::environment_service_client::EnvironmentServiceClient;
use cairn_shared::proto::v1::event::Kind;
use cairn_shared::proto::v1::overview_service_client::OverviewServiceClient;
use cairn_shared::proto::v1::request_service_client::RequestServiceClient;
use cairn_shared::proto::v1::run_service_client::RunServiceClient;
use cairn_shared::proto::v1::schedule_service_client::ScheduleServiceClient;
use cairn_shared::proto::v1::session_service_client::SessionServiceClient;
use cairn_shared::proto::v1::sign_in_service_client::SignInServiceClient;
use cairn_shared::proto::v1::store_service_client::StoreServiceClient;
use cairn_shared::proto::v1::token_service_client::TokenServiceClient;
use cairn_shared::proto::v1::usage_service_client::UsageServiceClient;
use cairn_shared::proto::v1::visit_service_client::VisitServiceClient;
use cairn_shared::proto::v1::webhook_service_client::WebhookServiceClient;
use cairn_shared::proto::v1::*;
use tokio::time::timeout;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Request, Status, Streaming};

use super::WAIT_TIMEOUT;

pub type Transport = InterceptedService<Channel, Bearer>;

/// A token, and the owner to name beside it.
#[derive(Clone)]
pub struct Bearer(String, Option<String>);

#[derive(Clone)]
pub struct Client {
    pub channel: Channel,
    token: Bearer,
}

/// A run whose events are being read.
pub struct Watch {
    /// As it was when it was submitted.
    pub run: Run,
    pub events: Vec<Event>,
    pub stream: Streaming<WatchRunResponse>,
}

/// A finished run, with all of its events.
#[derive(Debug)]
pub struct Turn {
    pub run: Run,
    pub events: Vec<Event>,
}

pub fn submission(agent: &str, session: &str, prompt: &str) -> Submission {
    Submission {
        agent: agent.to_owned(),
        session: session.to_owned(),
        prompt: prompt.to_owned(),
        ..Submission::default()
    }
}

/// The `ErrorInfo` reason of a call that must have failed.
#[track_caller]
pub fn reason<T>(result: Result<T, Status>) -> &'static str {
    let Err(status) = result else { panic!("the call succeeded") };
    Failure::from_status(&status).unwrap_or_else(|| panic!("no reason in {status:?}")).reason.name()
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", format!("Bearer {}", self.0).parse().unwrap());
        if let Some(owner) = &self.1 {
            request.metadata_mut().insert("cairn-owner", owner.parse().unwrap());
        }
        Ok(request)
    }
}

macro_rules! services {
    ($($name:ident: $client:ident),*) => {$(
        pub fn $name(&self) -> $client<Transport> {
            $client::new(self.transport())
        }
    )*};
}

impl Client {
    pub fn new(address: SocketAddr, token: &str) -> Self {
        Self {
            channel: Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy(),
            token: Bearer(token.to_owned(), None),
        }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { channel: self.channel.clone(), token: Bearer(token.to_owned(), None) }
    }

    /// A client that names this owner in every call.
    pub fn naming(&self, owner: &str) -> Self {
        Self { channel: self.channel.clone(), token: Bearer(self.token.0.clone(), Some(owner.to_owned())) }
    }

    /// A new user token's secret.
    pub async fn token_for(&self, owner: &str) -> String {
        let token = Some(Token { owner: owner.to_owned(), role: Role::User.into(), ..Token::default() });
        self.tokens().create_token(CreateTokenRequest { token }).await.unwrap().into_inner().secret
    }

    pub fn transport(&self) -> Transport {
        InterceptedService::new(self.channel.clone(), self.token.clone())
    }

    services!(
        agents: AgentServiceClient, sessions: SessionServiceClient, runs: RunServiceClient,
        checkpoints: CheckpointServiceClient, schedules: ScheduleServiceClient, tokens: TokenServiceClient,
        store: StoreServiceClient, requests: RequestServiceClient, visits: VisitServiceClient,
        environments: EnvironmentServiceClient, usage: UsageServiceClient, audit: AuditServiceClient,
        webhooks: WebhookServiceClient, configuration: ConfigurationServiceClient, overview: OverviewServiceClient,
        sign_ins: SignInServiceClient
    );

    pub async fn submit(&self, submission: Submission) -> Result<Run, Status> {
        Ok(self.runs().create_run(CreateRunRequest { submission: Some(submission) }).await?.into_inner().run.unwrap())
    }

    /// Reads a run's events from the first.
    pub async fn watch(&self, run: &Run) -> Watch {
        let request = WatchRunRequest { name: run.name.clone(), after_sequence: 0 };
        Watch {
            run: run.clone(),
            events: Vec::new(),
            stream: self.runs().watch_run(request).await.unwrap().into_inner(),
        }
    }

    /// Submits a prompt and begins to watch it.
    pub async fn begin(&self, agent: &str, session: &str, prompt: &str) -> Watch {
        self.watch(&self.submit(submission(agent, session, prompt)).await.unwrap()).await
    }

    /// Takes a turn to its end, whatever that is.
    pub async fn take(&self, submission: Submission) -> Turn {
        self.watch(&self.submit(submission).await.unwrap()).await.end().await
    }

    pub async fn turn(&self, agent: &str, session: &str, prompt: &str) -> Turn {
        self.take(submission(agent, session, prompt)).await
    }

    /// A turn of the `shell` agent that must complete. Returns what it printed, trimmed.
    pub async fn shell(&self, session: &str, script: &str) -> String {
        self.turn("shell", session, script).await.completed().text().trim().to_owned()
    }

    pub async fn run(&self, run: &Run) -> Run {
        self.runs().get_run(GetRunRequest { name: run.name.clone() }).await.unwrap().into_inner().run.unwrap()
    }

    pub async fn cancel(&self, run: &Run) -> Run {
        self.runs().cancel_run(CancelRunRequest { name: run.name.clone() }).await.unwrap().into_inner().run.unwrap()
    }

    pub async fn session(&self, name: &str) -> Session {
        self.sessions()
            .get_session(GetSessionRequest { name: name.to_owned() })
            .await
            .unwrap()
            .into_inner()
            .session
            .unwrap()
    }

    /// Drops a session's sandbox, so that its next turn is cold.
    pub async fn stop(&self, session: &str) {
        self.sessions().stop_session(StopSessionRequest { name: session.to_owned() }).await.unwrap();
    }

    pub async fn remove(&self, session: &str) {
        self.sessions().delete_session(DeleteSessionRequest { name: session.to_owned() }).await.unwrap();
    }

    pub async fn fork(&self, checkpoint: &str, session: &str) -> Result<Session, Status> {
        let request =
            ForkSessionRequest { checkpoint: checkpoint.into(), session: session.into(), ..Default::default() };
        Ok(self.sessions().fork_session(request).await?.into_inner().session.unwrap())
    }

    /// A schedule of the `shell` agent, in a session of its own name.
    pub async fn add_schedule(&self, name: &str, cron: &str, prompt: &str) -> Result<Schedule, Status> {
        let [name, session, cron, prompt, agent] = [name, name, cron, prompt, "shell"].map(str::to_owned);
        let schedule = Some(Schedule { name, session, cron, prompt, agent, ..Schedule::default() });
        Ok(self.schedules().create_schedule(CreateScheduleRequest { schedule }).await?.into_inner().schedule.unwrap())
    }

    /// Newest first.
    pub async fn firings(&self, schedule: &str) -> Vec<Firing> {
        let request = ListFiringsRequest { parent: schedule.into(), page_size: 1000, ..Default::default() };
        self.schedules().list_firings(request).await.unwrap().into_inner().firings
    }

    /// A file of a checkpoint.
    pub async fn read(&self, checkpoint: &str, path: impl AsRef<[u8]>) -> Result<Vec<u8>, Status> {
        let request =
            ReadFileRequest { checkpoint: checkpoint.to_owned(), path: path.as_ref().to_vec(), ..Default::default() };
        let (mut pieces, mut content) = (self.checkpoints().read_file(request).await?.into_inner(), Vec::new());
        while let Some(piece) = pieces.message().await? {
            content.extend(piece.data);
        }
        Ok(content)
    }

    pub async fn check(&self, read_data: bool) -> (Vec<Damage>, CheckSummary) {
        let mut items = self.store().check_store(CheckStoreRequest { read_data }).await.unwrap().into_inner();
        let mut damage = Vec::new();
        loop {
            match items.message().await.unwrap().and_then(|it| it.item).expect("a summary") {
                check_store_response::Item::Damage(found) => damage.push(found),
                check_store_response::Item::Summary(summary) => return (damage, summary),
            }
        }
    }

    pub async fn collect(&self, dry_run: bool) -> CollectGarbageResponse {
        self.store().collect_garbage(CollectGarbageRequest { dry_run }).await.unwrap().into_inner()
    }
}

impl Watch {
    /// Reads up to the next event that is wanted, which must come.
    pub async fn until(&mut self, is_wanted: impl Fn(&Kind) -> bool) -> Kind {
        loop {
            let message = timeout(WAIT_TIMEOUT, self.stream.message()).await;
            let message = message.unwrap_or_else(|_| panic!("no more events after {:?}", self.events.last())).unwrap();
            let event =
                message.and_then(|it| it.event).unwrap_or_else(|| panic!("it ended with {:?}", self.events.last()));
            assert_eq!(event.sequence, self.events.len() as i64 + 1, "events have a gap or a repeat");
            let kind = event.kind.clone().unwrap();
            self.events.push(event);
            if is_wanted(&kind) {
                return kind;
            }
        }
    }

    /// Reads until the agent's text so far holds `wanted`.
    pub async fn until_text(&mut self, wanted: &str) {
        while !text(&self.events).contains(wanted) {
            self.until(|kind| matches!(kind, Kind::Text(_))).await;
        }
    }

    pub async fn until_tool_call(&mut self) {
        self.until(|kind| matches!(kind, Kind::ToolCall(_))).await;
    }

    pub async fn end(mut self) -> Turn {
        let Kind::End(run) = self.until(|kind| matches!(kind, Kind::End(_))).await else { unreachable!() };
        Turn { run, events: self.events }
    }
}

impl Turn {
    #[track_caller]
    pub fn completed(self) -> Self {
        assert_eq!(
            self.run.state(),
            RunState::Completed,
            "{:?}, after {:.2000}",
            self.run.error,
            self.statuses().join("\n")
        );
        self
    }

    /// Asserts that the run failed for this reason, and returns the message.
    #[track_caller]
    pub fn failed(&self, reason: &str) -> &str {
        let error = self.run.error.as_ref().unwrap_or_else(|| panic!("the run is {:?}", self.run.state()));
        assert_eq!((self.run.state(), error.reason.as_str()), (RunState::Failed, reason), "{}", error.message);
        &error.message
    }

    /// All of the agent's text, less what was withdrawn.
    pub fn text(&self) -> String {
        text(&self.events)
    }

    pub fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.events.iter().filter_map(|event| event.kind.as_ref())
    }

    /// The messages of the status events that have one.
    pub fn statuses(&self) -> Vec<&str> {
        let messages =
            self.kinds().filter_map(|kind| if let Kind::Status(status) = kind { Some(&*status.message) } else { None });
        messages.filter(|message| !message.is_empty()).collect()
    }

    #[track_caller]
    pub fn checkpoint(&self) -> &Checkpoint {
        self.run.checkpoint.as_ref().unwrap_or_else(|| panic!("no checkpoint: {:?}", self.run.error))
    }
}

fn text(events: &[Event]) -> String {
    let mut kept: Vec<&Text> = Vec::new();
    for kind in events.iter().filter_map(|event| event.kind.as_ref()) {
        match kind {
            Kind::Text(text) => kept.push(text),
            Kind::Discarded(withdrawn) => kept.retain(|text| text.message_id != withdrawn.message_id),
            _ => {}
        }
    }
    kept.iter().map(|text| text.delta.as_str()).collect()
}
