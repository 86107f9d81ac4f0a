//! `cairn doctor`: tries each thing that `cairn serve` depends on, the way that it would.

mod keys;
mod sandbox;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use cairn_cli::{Error, Output, Result, text};
use cairn_shared::{Failure, Reason};
use console::style;
use serde::Serialize;
use tokio::signal::ctrl_c;
use tokio::time::timeout;

use crate::config::Config;
use crate::db::Database;
use crate::model::{Name, ProviderKind, ProviderSettings};
use crate::sandbox::provider::Providers;
use crate::storage::store::StoreError;
use crate::storage::{MARKER, Storage, StorageError, store};
use crate::support::tls;
use crate::support::units::Span;

const CHECK_TIMEOUT: Duration = Duration::from_secs(60);
/// How long store calls are retried. A person is waiting, so an outage is reported instead of waited out.
const STORE_RETRY_TIME: Span = Span::seconds(2);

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
    all_passed: bool,
}

pub async fn run(file: Option<&Path>, tries_models: bool, output: Output) -> Result {
    let mut report = Report { output, all_passed: true };
    match Config::load(file) {
        Err(failure) => report.add("configuration", Err(failure))?,
        Ok(mut config) => {
            config.store.retry_for = STORE_RETRY_TIME;
            let source = file.map_or("the defaults".to_owned(), |file| file.display().to_string());
            let agents = config.agents.keys().map(Name::as_str).collect::<Vec<_>>().join(", ");
            let trusted = tls::add_authorities(config.ca_certificates.as_deref()).await;
            let listening = trusted.and(super::serve::check_listener(&config).await);
            report.add("configuration", listening.map(|()| format!("{source}, with the agents {agents}")))?;
            // A deployment id of its own, so that no running replica's reconciler destroys the test sandboxes.
            let providers = Providers::new(&config, &format!("doctor-{}", Name::random()), None);
            let checks = async {
                check_sandboxes(&config, &providers, &mut report).await?;
                check_data(&config, &mut report).await?;
                keys::check(&config, tries_models, &mut report).await
            };
            let checked = tokio::select! { checked = checks => checked, _ = ctrl_c() => Err(Error::Exit(130)) };
            if checked.is_err() {
                timeout(CHECK_TIMEOUT, destroy_sandboxes(&config, &providers)).await.ok();
            }
            providers.close().await;
            checked?;
        }
    }
    if report.all_passed { Ok(()) } else { Err(Error::Reported) }
}

/// Tries each provider that an agent uses, and each different sandbox.
async fn check_sandboxes(config: &Config, providers: &Providers, report: &mut Report) -> Result {
    for kind in ProviderKind::ALL {
        let (provider, mut tried) = (providers.get(kind), BTreeSet::new());
        let (agents, untried): (Vec<_>, Vec<_>) = (config.agents.iter())
            .filter(|(_, agent)| agent.provider.kind() == kind)
            .partition(|(_, agent)| agent.provider.container().is_some());
        for (name, _) in untried {
            report.warn(
                kind.name(),
                None,
                format!("the runtime of {name} is not tried, since that would start a microVM"),
            )?;
        }
        if agents.is_empty() {
            continue;
        }
        let checked = with_timeout(Reason::ProviderUnavailable, provider.check()).await;
        let is_up = checked.is_ok();
        report.add(kind.name(), checked)?;
        for (name, agent) in agents.into_iter().filter(|_| is_up) {
            if let Some(caveat) = agent.provider.caveat() {
                report.warn("network", None, format!("{name} {caveat}"))?;
            }
            if tried.insert(format!("{:?}", agent.provider)) {
                check_sandbox(config, providers, &agent.provider, report).await?;
            }
        }
    }
    Ok(())
}

/// Nothing else would remove the sandbox of a check that was cut short.
async fn destroy_sandboxes(config: &Config, providers: &Providers) {
    let is_used = |kind: &ProviderKind| config.agents.values().any(|agent| agent.provider.kind() == *kind);
    for provider in ProviderKind::ALL.into_iter().filter(is_used).map(|kind| providers.get(kind)) {
        for address in provider.list().await.unwrap_or_default() {
            provider.destroy(&address).await.ok();
        }
    }
}

async fn check_sandbox(
    config: &Config,
    providers: &Providers,
    settings: &ProviderSettings,
    report: &mut Report,
) -> Result {
    let image = settings.container().map_or("", |container| &container.image);
    let started = sandbox::try_image(providers, image, settings).await;
    let may_have_layers = started.is_ok() && settings.kind() == ProviderKind::Docker && config.docker.layers_size.0 > 0;
    report.add("image", started)?;
    if !may_have_layers {
        return Ok(());
    }
    match sandbox::try_layer(providers, settings).await {
        Ok(()) => report.add(
            "layers",
            Ok(format!("{image} can share files through overlays, in up to {}", config.docker.layers_size)),
        ),
        Err(Failure { reason, message }) => {
            let message = format!("{image} gets no overlays, so each new sandbox restores all of its files: {message}");
            report.warn("layers", Some(reason), message)
        }
    }
}

async fn check_data(config: &Config, report: &mut Report) -> Result {
    let database = with_timeout(Reason::DatabaseUnavailable, Database::open(config)).await;
    let kind = match config.database {
        Some(_) => "Postgres".to_owned(),
        None => format!("SQLite in {}", config.data_dir.display()),
    };
    report.add("database", database.clone().map(|_| format!("{kind} has the current schema")))?;
    report.add("store", with_timeout(Reason::StoreUnavailable, try_store(config, database.ok())).await)
}

async fn try_store(config: &Config, database: Option<Database>) -> Result<String, Failure> {
    let store = store::open(config).await?;
    let key = format!("doctor-{}", Name::random());
    store.put(&key, Bytes::from_static(b"written by cairn doctor\n")).await.map_err(StorageError::from)?;
    store.delete(&key).await.map_err(StorageError::from)?;
    if let Some(database) = database {
        // `Storage::open` binds a new database to a new store for good. Leave that to the first `cairn serve`.
        let (_, has_store) = database.deployment().await?;
        if has_store || !matches!(store.fetch(MARKER).await, Err(StoreError::Missing(_))) {
            Storage::open(database, store, &config.limits).await?;
        }
    }
    Ok(format!("{} takes a verified write", config.store.url))
}

async fn with_timeout<T>(
    reason: Reason,
    check: impl Future<Output = Result<T, impl Into<Failure>>>,
) -> Result<T, Failure> {
    let silent = |_| Err(reason.because("there was no answer in a minute; check its address, and that it is running"));
    timeout(CHECK_TIMEOUT, check).await.map_or_else(silent, |checked| checked.map_err(Into::into))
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

    fn warn(&mut self, check: &'static str, reason: Option<Reason>, message: String) -> Result {
        self.print(Finding { check, status: Status::Warning, reason: reason.map(Reason::name), message })
    }

    fn print(&mut self, finding: Finding) -> Result {
        self.all_passed &= finding.status != Status::Failed;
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
        // If the reader has closed the pipe, the checks go on, so that the exit code still covers all of them.
        if matches!(printed, Err(Error::PipeClosed)) { Ok(()) } else { printed }
    }
}
