//! The tools that give agents work, and follow it.

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::Mutex;
use std::time::Duration;

use cairn_client::v1::{self, *};
use cairn_client::{Client, Retry, new_id, required};
use cairn_shared::sync::lock;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::Call;
use super::excerpt::Ends;
use crate::error::{Error, Result};
use crate::output::Output;
use crate::requests::describe;
use crate::{checkout, text};

/// Codex gives a tool a minute.
const LONGEST_WAIT_SECONDS: u64 = 50;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const REMEMBERED_REQUESTS: usize = 100;
const LISTED_SESSIONS: i32 = 30;

/// Lists the agents that can be started, and the most recent sessions with what each is doing.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    /// Only the sessions with this in their name or title.
    #[serde(default)]
    search: String,
}

/// Gives an agent a task, in a new session or as the next turn of one. It returns the run's id at once; then call `wait`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Start {
    /// The whole task. The agent sees nothing of your own conversation.
    prompt: String,
    /// The session to go on in, or a name for a new one. By default, a new one with a random name.
    #[serde(default)]
    session: String,
    /// By default the session's, or `claude`.
    #[serde(default)]
    agent: String,
    /// Start a new session from a copy of the local git checkout, with its uncommitted work.
    #[serde(default)]
    here: bool,
    /// Start a new session from this repository's URL, instead of the agent's own.
    #[serde(default)]
    repository: String,
    /// Start a new session from this branch.
    #[serde(default)]
    branch: String,
}

/// Waits until a run ends or asks for something, and returns its answer. If it is still working, call this again.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    run: String,
    /// How long to wait. The default and the most are 50.
    seconds: Option<u64>,
}

/// Tells a working agent something, which it reads at its next step.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Steer {
    run: String,
    text: String,
}

/// Ends a run now, and keeps its work so far.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Interrupt {
    run: String,
}

/// Allows or denies what a run has asked for.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Answer {
    request: String,
    allow: bool,
    /// With a denial: why, for the agent to read.
    #[serde(default)]
    message: String,
}

impl Call for List {
    const NAME: &str = "list";
    const ONLY_READS: bool = true;

    async fn run(self, client: Client) -> Result<String> {
        let agents = client.agents().list_agents(ListAgentsRequest::default()).await?.into_inner().agents;
        let request = SearchSessionsRequest { text: self.search, page_size: LISTED_SESSIONS, ..Default::default() };
        let mut list = "Agents:\n".to_owned();
        for agent in agents {
            let _ = writeln!(list, "- {} {}", text::id(&agent.name), agent.repository_url);
        }
        list += "Sessions:\n";
        for found in client.overview().search_sessions(request).await?.into_inner().sessions {
            let session = required(found.session)?;
            let run = found.run.map(|run| format!("; run {} is {} {}", text::id(&run.name), state(&run), run.activity));
            let whose =
                if session.shared_with_caller { format!(" (shared by {})", session.owner) } else { String::new() };
            let _ =
                writeln!(list, "- {}{whose}: {}{}", text::id(&session.name), session.title, run.unwrap_or_default());
        }
        Ok(Ends::of(&list))
    }
}

impl Call for Start {
    const NAME: &str = "start";

    async fn run(self, client: Client) -> Result<String> {
        let Self { prompt, mut session, agent, here, repository: url, branch } = self;
        if here && !(url.is_empty() && branch.is_empty()) {
            return Err(Error::Misuse(
                "`here` takes the checkout as it is; leave out `repository` and `branch`".to_owned(),
            ));
        }
        refuse_if_shared(&client, &session).await?;
        if here && !prompt.trim().is_empty() {
            let header = ImportHeader { session, agent: agent.clone(), ..Default::default() };
            session = checkout::import_here(&client, Output::new(false), header).await?.name;
        }
        let repository =
            Some(Repository { url, branch, commit: String::new() }).filter(|it| *it != Repository::default());
        let submission =
            Some(Submission { run_id: new_id(), session, agent, prompt, repository, ..Default::default() });
        let create = async move || client.runs().create_run(CreateRunRequest { submission: submission.clone() }).await;
        let run = required(Retry::briefly().call(create).await?.run)?;
        Ok(format!("Started run {} in session {}.", text::id(&run.name), text::id(&run.session)))
    }
}

/// Unless its owner is named, a prompt for a shared session would begin an empty session of the same name.
async fn refuse_if_shared(client: &Client, name: &str) -> Result {
    let found = client.sessions().get_session(GetSessionRequest { name: name.to_owned() }).await.ok();
    match found.and_then(|found| found.into_inner().session) {
        Some(Session { shared_with_caller: true, owner, .. }) if !client.names_owner() => Err(Error::Misuse(format!(
            "session {name} belongs to {owner}; to work in it, your user must start this server as `cairn mcp --owner {owner}`"
        ))),
        _ => Ok(()),
    }
}

impl Call for Wait {
    const NAME: &str = "wait";
    const ONLY_READS: bool = true;

    async fn run(self, client: Client) -> Result<String> {
        let deadline = Instant::now() + Duration::from_secs(self.seconds.unwrap_or(u64::MAX).min(LONGEST_WAIT_SECONDS));
        loop {
            let has_time = Instant::now() < deadline;
            match report(&client, &self.run).await {
                Ok(Report::Final(report)) => return Ok(report),
                Ok(Report::Asking { request, report }) if is_news(&request) || !has_time => return Ok(report),
                Ok(Report::Unfinished(run)) if !has_time => return still_working(&client, &run).await,
                Err(error) if !has_time || !error.is_transient() => return Err(error.into()),
                _ => sleep(POLL_INTERVAL).await,
            }
        }
    }
}

/// A request is reported at once only the first time. After that, `wait` waits for its answer.
fn is_news(request: &str) -> bool {
    static REPORTED: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());
    let mut reported = lock(&REPORTED);
    let is_new = !reported.iter().any(|earlier| earlier == request);
    if is_new {
        reported.push_front(request.to_owned());
        reported.truncate(REMEMBERED_REQUESTS);
    }
    is_new
}

enum Report {
    Final(String),
    Asking { request: String, report: String },
    Unfinished(Box<Run>),
}

async fn report(client: &Client, name: &str) -> cairn_client::Result<Report> {
    let run = required(client.runs().get_run(GetRunRequest { name: name.to_owned() }).await?.into_inner().run)?;
    if run.end_time.is_some() {
        return Ok(Report::Final(ending(&run)));
    }
    if run.waiting {
        let request = ListRequestsRequest { parent: run.session.clone(), ..Default::default() };
        let open = client.requests().list_requests(request).await?.into_inner().requests;
        if let Some(request) = open.iter().find(|request| request.run == run.name) {
            let ((kind, about), id) = (describe::briefly(request), text::id(&request.name));
            let advice = format!(
                "Unless you have the `answer` tool, ask your user to answer in Cairn's console, or with `cairn answer {id}`. Then call `wait` again."
            );
            let report =
                format!("The run waits for an answer to request {id} ({kind}). {advice}\n{}", Ends::of(&about));
            return Ok(Report::Asking { request: request.name.clone(), report });
        }
    }
    Ok(Report::Unfinished(run.into()))
}

async fn still_working(client: &Client, run: &Run) -> Result<String> {
    let request = SearchSessionsRequest { text: text::id(&run.session).to_owned(), ..Default::default() };
    let found = client.overview().search_sessions(request).await?.into_inner().sessions;
    let current = found.into_iter().filter_map(|found| found.run).find(|current| current.name == run.name);
    let activity = current.map(|run| format!(" ({})", run.activity)).unwrap_or_default();
    Ok(format!("The run is still {}{activity}. Call `wait` again.", state(run)))
}

fn ending(run: &Run) -> String {
    match (&run.checkpoint, &run.error) {
        (Some(checkpoint), _) => {
            let (turn, files) = (text::reference(&checkpoint.name), text::count(checkpoint.changed_files, "file"));
            let why = text::variant(run.stop_reason().as_str_name(), "STOP_REASON_");
            let early = if run.stop_reason() == StopReason::EndTurn {
                String::new()
            } else {
                format!(" It was stopped early: {why}.")
            };
            format!(
                "The run completed as turn {turn}, and changed {files}.{early} Its answer:\n{}",
                Ends::of(&run.answer)
            )
        }
        (None, Some(error)) => {
            let saved = run
                .salvage
                .as_ref()
                .map(|_| format!(" Its work can be read or forked as salvage:{}.", text::id(&run.name)));
            format!("The run failed: {} ({}).{}", error.message, error.reason, saved.unwrap_or_default())
        }
        (None, None) => "The run was cancelled.".to_owned(),
    }
}

fn state(run: &Run) -> String {
    text::variant(run.state().as_str_name(), "RUN_STATE_")
}

impl Call for Steer {
    const NAME: &str = "steer";

    async fn run(self, client: Client) -> Result<String> {
        let request = SteerRunRequest { name: self.run, text: self.text, steer_id: new_id() };
        let is_delivered = client.runs().steer_run(request).await?.into_inner().delivered;
        Ok(if is_delivered { "The agent has it." } else { "The agent will get it once it is working." }.to_owned())
    }
}

impl Call for Interrupt {
    const NAME: &str = "interrupt";

    async fn run(self, client: Client) -> Result<String> {
        client.runs().interrupt_run(InterruptRunRequest { name: self.run.clone() }).await?;
        Wait { run: self.run, seconds: None }.run(client).await
    }
}

impl Call for Answer {
    const NAME: &str = "answer";

    async fn run(self, client: Client) -> Result<String> {
        let (decision, text) =
            if self.allow { (Decision::Allow, String::new()) } else { (Decision::Deny, self.message) };
        let answer = Some(v1::Answer { decision: decision.into(), text });
        client
            .requests()
            .answer_request(AnswerRequestRequest { name: self.request, answer, answer_id: new_id() })
            .await?;
        Ok("The run has the answer. Call `wait` again.".to_owned())
    }
}
