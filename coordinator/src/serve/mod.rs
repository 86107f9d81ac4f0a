//! `cairn serve`: starts a replica, and stops it without failing a turn.

mod chores;
mod descriptors;
mod listener;
mod local;
mod logging;
mod monitor;

use std::io::Write;
use std::time::Duration;

use cairn_shared::Failure;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tracing::info;

use crate::api::Entrance;
use crate::config::Config;
use crate::coordinator::Coordinator;
use crate::queue;

/// After the drain: for handing sessions over, and for each step of tidying up.
const FAREWELL: Duration = Duration::from_secs(5);

pub async fn run(config: Config) -> Result<(), Failure> {
    logging::start();
    let mut terminate = signal(SignalKind::terminate()).map_err(Failure::internal)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Failure::internal)?;
    let mut asked_to_stop = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };

    let most_connections = descriptors::raise_limit(config.limits.connections);
    let listener = listener::Listener::bind(&config).await?;
    let sole_use = local::take_sqlite(&config).await?;
    let admin_token = local::admin_token(&config).await?;
    let coordinator = tokio::select! {
        opened = Coordinator::open(config) => opened?,
        () = asked_to_stop() => return Ok(()),
    };
    if sole_use.is_some() {
        coordinator.db.succeed_all_replicas().await?;
    }
    chores::heartbeat(&coordinator).await?;
    info!(deployment = coordinator.storage.deployment(), version = env!("CARGO_PKG_VERSION"), "starting");

    let mut chores = chores::start(&coordinator);
    let health = monitor::start(&coordinator, &mut chores).await?;
    let ready = format!("listening on {}", listener.address);
    let entrance = Entrance::new(&coordinator, &admin_token, health)?;
    let api = tokio::spawn(listener.serve(coordinator.clone(), entrance, most_connections));
    let turns = tokio::spawn(queue::work(coordinator.clone()));
    let _ = writeln!(std::io::stdout(), "{ready}");

    let broken = tokio::select! {
        () = asked_to_stop() => None,
        Some(Err(panic)) = chores.join_next() => Some(Failure::from(panic)),
    };
    info!("stopping");
    coordinator.stopping.cancel();
    let stop = async {
        let _ = timeout(coordinator.config.drain.0 + FAREWELL, turns).await;
        chores.shutdown().await;
        let leave = async { coordinator.db.leave().await.and(coordinator.sandboxes.destroy_unwanted().await) };
        let _ = tokio::join!(timeout(FAREWELL, leave), timeout(FAREWELL / 5, api));
    };
    // A second signal stops it at once, which is as safe as any crash.
    tokio::select! { () = stop => {}, () = asked_to_stop() => {} }
    broken.map_or(Ok(()), Err)
}

/// Tries the listener's settings on a free port, since a running server may have the real one.
pub async fn check_listener(config: &Config) -> Result<(), Failure> {
    let host = config.listen.rsplit_once(':').map_or("", |(host, _)| host);
    listener::Listener::bind(&Config { listen: format!("{host}:0"), ..config.clone() }).await.map(drop)
}
