//! `cairn doctor`: tries each thing that `cairn serve` depends on, the way that it would.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use cairn_shared::harness::HarnessKind;
use cairn_shared::identity::Identity;
use cairn_shared::proto::supervisor::v1::Claim;
use cairn_shared::{Failure, Reason, handshake};
use console::style;
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::error::{Error, Result};
use super::output::Output;
use super::text;
use crate::checkpoint::{MARKER, Storage};
use crate::config::{Agent, Config, ProviderKind, Span};
use crate::db::Database;
use crate::gateway::Gateway;
use crate::name::Name;
use crate::provider::docker::Docker;
use crate::provider::{Address, Provider};
use crate::secret::Secrets;
use crate::store::{self, StoreError};

const PATIENCE: Duration = Duration::from_secs(60);
/// Somebody is waiting, so an outage is reported instead of waited out.
const STORE_RETRIES: Span = Span::seconds(2);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    reason: Option<&'static str>,
    message: String,
}

struct Report {
    output: Output,
    is_well: bool,
}

pub async fn run(file: Option<&Path>, output: Output) -> Result {
    let mut report = Report { output, is_well: true };
    match Config::load(file) {
        Err(failure) => report.add("configuration", Err(failure))?,
        Ok(mut config) => {
            config.store.retry_for = STORE_RETRIES;
            let source = file.map_or("the defaults".to_owned(), |file| file.display().to_string());
            let agents = config.agents.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let listening = crate::serve::check_listener(&config).await;
            report.add("configuration", listening.map(|()| format!("{source}, with the agents {agents}")))?;
            check_sandboxes(&config, &mut report).await?;
            check_data(&config, &mut report).await?;
            check_keys(&config, &mut report)?;
        }
    }
    if report.is_well { Ok(()) } else { Err(Error::Reported) }
}

async fn check_sandboxes(config: &Config, report: &mut Report) -> Result {
    let mut images = BTreeMap::new();
    for (name, agent) in &config.agents {
        match agent.provider {
            ProviderKind::Docker => _ = images.entry(&agent.image).or_insert(agent),
            ProviderKind::AgentCore => {
                let message = format!("the runtime of {name} is not tried, since that would start a microVM");
                report.print(Finding { check: "agentcore", status: Status::Warning, reason: None, message })?;
            }
        }
    }
    if images.is_empty() {
        return Ok(());
    }
    // A deployment of its own, which no running server's reconciler will touch.
    let docker = Docker::new(&config.docker, &format!("doctor-{}", Name::random()));
    let daemon = in_time(Reason::ProviderUnavailable, docker.place()).await;
    let is_up = daemon.is_ok();
    report.add("docker", daemon.map(|_| "the daemon answers".to_owned()))?;
    for agent in images.into_values().filter(|_| is_up) {
        report.add("image", try_sandbox(&docker, agent).await)?;
    }
    Ok(())
}

async fn try_sandbox(docker: &Docker, agent: &Agent) -> Result<String, Failure> {
    let locator = docker.blueprint(agent).await?.locator;
    let address = Address { provider: ProviderKind::Docker, id: hex::encode(rand::random::<[u8; 16]>()), locator };
    let claim = Claim {
        version: handshake::VERSION.into(),
        nonce: rand::random::<[u8; 32]>().into(),
        client_certificate: Identity::generate().map_err(Failure::internal)?.certificate,
        idle_seconds: 60,
    };
    let protocol = docker.create(&address, agent, &claim).await.map(|(reply, _)| reply.version);
    let destroyed = docker.destroy(&address).await;
    let finding = format!("{} starts confined, and its supervisor speaks protocol {}", agent.image, protocol?);
    destroyed.map(|()| finding)
}

async fn check_data(config: &Config, report: &mut Report) -> Result {
    let database = in_time(Reason::DatabaseUnavailable, Database::open(config)).await;
    let kind = match config.database {
        Some(_) => "Postgres".to_owned(),
        None => format!("SQLite in {}", config.data_dir.display()),
    };
    report.add("database", database.clone().map(|_| format!("{kind} has the current schema")))?;
    report.add("store", in_time(Reason::StoreUnavailable, try_store(config, database.ok())).await)
}

async fn try_store(config: &Config, database: Option<Database>) -> Result<String, Failure> {
    let store = store::open(config).await?;
    let key = format!("doctor-{}", Name::random());
    store.put(&key, Bytes::from_static(b"written by cairn doctor\n")).await?;
    store.delete(&key).await?;
    if let Some(database) = database {
        // Opening would tie a new database to a new store, and that choice is the first start's.
        let (_, has_store) = database.deployment().await?;
        if has_store || !matches!(store.fetch(MARKER).await, Err(StoreError::Missing(_))) {
            Storage::open(database, store, &config.limits).await?;
        }
    }
    Ok(format!("{} takes a verified write", config.store.url))
}

/// Only that they are set: trying a key would cost money.
fn check_keys(config: &Config, report: &mut Report) -> Result {
    let gateway = match Gateway::new(config) {
        Ok(gateway) => gateway,
        Err(failure) => return report.add("keys", Err(failure)),
    };
    let needs_key =
        |harness: &HarnessKind| config.agents.values().find(|it| it.harness() == *harness && !it.direct_model);
    let routes: Vec<_> = [HarnessKind::Claude, HarnessKind::Codex]
        .iter()
        .filter_map(needs_key)
        .map(|agent| (agent.harness(), gateway.route(agent, None, mpsc::channel(1).0).map(drop)))
        .collect();
    // Most people use one of the two.
    let if_missing = if routes.iter().any(|(_, route)| route.is_ok()) { Status::Warning } else { Status::Failed };
    for (harness, route) in routes {
        match route {
            Ok(()) => report.add("keys", Ok(format!("{harness}: a key is set")))?,
            Err(Failure { reason, message }) => {
                let (reason, message) = (Some(reason.name()), format!("{harness}: {message}"));
                report.print(Finding { check: "keys", status: if_missing, reason, message })?;
            }
        }
    }

    let secrets = Secrets::from_environment();
    for (name, agent) in &config.agents {
        let token = agent.repository.iter().flat_map(|repository| &repository.token_env);
        let unset: BTreeSet<_> =
            token.chain(&agent.env_from).filter(|variable| secrets.get(variable).is_none()).collect();
        for variable in unset {
            let message = format!("agent {name} names {variable}; set it where `cairn serve` runs");
            report.add("keys", Err(Reason::ConfigInvalid.because(message)))?;
        }
    }
    Ok(())
}

async fn in_time<T>(reason: Reason, check: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let silent = |_| Err(reason.because("there was no answer in a minute; check its address, and that it is running"));
    timeout(PATIENCE, check).await.unwrap_or_else(silent)
}

impl Report {
    fn add(&mut self, check: &'static str, outcome: Result<String, Failure>) -> Result {
        self.print(match outcome {
            Ok(message) => Finding { check, status: Status::Ok, reason: None, message },
            Err(Failure { reason, message }) => {
                Finding { check, status: Status::Failed, reason: Some(reason.name()), message }
            }
        })
    }

    fn print(&mut self, finding: Finding) -> Result {
        self.is_well &= finding.status != Status::Failed;
        let mark = match finding.status {
            Status::Ok => style("ok     ").green(),
            Status::Warning => style("warning").yellow(),
            Status::Failed => style("failed ").red().bold(),
        };
        let reason = style(finding.reason.map(|reason| format!(" ({reason})")).unwrap_or_default()).dim();
        let printed = if self.output.json {
            self.output.value(&finding)
        } else {
            self.output.line(format_args!("{mark} {:13} {}{reason}", finding.check, text::one_line(&finding.message)))
        };
        // The exit code is the verdict, whether or not anybody reads on.
        if matches!(printed, Err(Error::PipeClosed)) { Ok(()) } else { printed }
    }
}
