//! Reads the configuration, the secrets and the certificates again. All are checked before any is used, so a fault in
//! one changes nothing.
//!
//! A run keeps the agent that it was submitted with. Everything else applies from its next use.

use std::sync::Arc;
use std::time::Duration;

use cairn_shared::{Failure, Reason};
use rustls::ServerConfig;
use tokio::signal::unix;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::config::{Config, Tls};
use crate::db::{Action, DbError, Signal};
use crate::engine::Coordinator;
use crate::gateway::Upstreams;
use crate::model::Reload;
use crate::support::secret::Secrets;

/// Longer than the time between two heartbeats, which find a request whose wake-up was lost.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const ANSWER_POLL_INTERVAL: Duration = Duration::from_millis(50);

struct Loaded {
    config: Config,
    upstreams: Upstreams,
    tls: Option<Arc<ServerConfig>>,
}

pub fn replica_name(config: &Config) -> String {
    format!("{} ({})", rustix::system::uname().nodename().to_string_lossy(), config.listen)
}

/// The background loop that reloads on SIGHUP, and when a client has asked. It never returns.
pub async fn when_asked(coordinator: Arc<Coordinator>, mut hangups: unix::Signal) {
    let (mut asked, mut task) = (coordinator.db.subscribe(Signal::Reload), coordinator.metrics.task("reload"));
    loop {
        tokio::select! {
            _ = hangups.recv() => drop(reload(&coordinator).await),
            () = asked.sent() => drop(task.report(answer(&coordinator).await)),
        }
    }
}

/// Has every replica reload, unless this one's files have a fault.
pub async fn everywhere(coordinator: &Coordinator) -> Result<Vec<Reload>, Failure> {
    load(coordinator).await?;
    let (db, mut reloads) = (&coordinator.db, Vec::new());
    let deadline = Instant::now() + ANSWER_TIMEOUT.max(coordinator.config().lease.0 / 2);
    for (replica, number) in db.ask_for_reloads().await? {
        reloads.push(loop {
            match db.reload_of(replica, number).await? {
                Some(reload) => break reload,
                None if Instant::now() < deadline => sleep(ANSWER_POLL_INTERVAL).await,
                None => {
                    let silent =
                        Reason::ServerUnreachable.because("it did not answer; look at its log, or reload again");
                    break failed(format!("replica {replica}"), silent);
                }
            }
        });
    }
    reloads.sort_by(|a, b| a.replica.cmp(&b.replica));
    Ok(reloads)
}

async fn answer(coordinator: &Coordinator) -> Result<(), DbError> {
    let Some(number) = coordinator.db.wanted_reload().await? else { return Ok(()) };
    coordinator.db.answer_reload(number, &reload(coordinator).await).await
}

async fn reload(coordinator: &Coordinator) -> Reload {
    apply(coordinator).await.unwrap_or_else(|failure| {
        warn!(%failure, "did not reload the configuration");
        failed(replica_name(&coordinator.config()), failure)
    })
}

async fn apply(coordinator: &Coordinator) -> Result<Reload, Failure> {
    let (Loaded { config, upstreams, tls }, current) = (load(coordinator).await?, coordinator.config());
    let ((config, mut difference), replica) = (current.succeeded_by(&config), replica_name(&current));
    if upstreams.secrets != coordinator.gateway.secrets() && config.secrets == current.secrets {
        difference.changed.push("secrets".to_owned());
    }
    let tls = tls.filter(|_| current.tls.is_some());
    difference.changed.extend(tls.as_ref().map(|_| "the certificates".to_owned()));
    let changed = difference.changed.join(", ");
    let detail = format!("on {replica}: {}", if changed.is_empty() { "nothing" } else { &changed });
    coordinator.db.audit(Action::ConfigurationChange, None, "configuration", &detail).await?;

    coordinator.gateway.reload(upstreams);
    coordinator.storage.set_limits(&config.limits);
    coordinator.sandboxes.warm_memory.store(config.limits.warm_memory.map(Arc::new));
    if tls.is_some() {
        coordinator.tls.store(tls);
    }
    coordinator.config.store(config.into());
    coordinator.spares.wake();
    info!(changed, needs_restart = difference.needs_restart.join(", "), "reloaded the configuration");
    Ok(Reload { replica, changed: difference.changed, needs_restart: difference.needs_restart, error: None })
}

async fn load(coordinator: &Coordinator) -> Result<Loaded, Failure> {
    let file = coordinator.config().file.clone();
    let load = move || {
        let config = Config::load(file.as_deref())?;
        let (secrets, tls) =
            (Secrets::load(config.secrets.as_deref())?, config.tls.as_ref().map(Tls::load).transpose()?);
        Ok::<_, Failure>((config, secrets, tls))
    };
    let (config, secrets, tls) = tokio::task::spawn_blocking(load).await??;
    Ok(Loaded { upstreams: coordinator.gateway.prepare_reload(&config, secrets)?, config, tls })
}

fn failed(replica: String, Failure { reason, message }: Failure) -> Reload {
    Reload { replica, error: Some((reason.to_string(), message)), ..Reload::default() }
}
