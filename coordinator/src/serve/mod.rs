//! `cairn serve`: starts a replica, and stops it without failing a turn.

mod listener;
mod local;
mod logging;
mod monitor;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::Failure;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::config::{Config, ProviderKind};
use crate::coordinator::Coordinator;
use crate::{queue, schedule};

/// After the drain: for handing sessions over, and for each step of tidying up.
const FAREWELL: Duration = Duration::from_secs(5);

pub async fn run(config: Config) -> Result<(), Failure> {
    logging::start();
    let mut terminate = signal(SignalKind::terminate()).map_err(Failure::internal)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Failure::internal)?;
    let mut asked_to_stop = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };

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
    heartbeat(&coordinator).await?;
    info!(deployment = coordinator.storage.deployment(), version = env!("CARGO_PKG_VERSION"), "starting");

    let mut chores = start_chores(&coordinator);
    let health = monitor::start(&coordinator, &mut chores).await?;
    let ready = format!("listening on {}", listener.address);
    let api = tokio::spawn(listener.serve(coordinator.clone(), &admin_token, health)?);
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

/// The loops that run for as long as the replica does.
fn start_chores(coordinator: &Arc<Coordinator>) -> JoinSet<()> {
    let mut chores = JoinSet::new();
    let [a, b, c, d, e] = [(); 5].map(|()| coordinator.clone());
    chores.spawn(async move { a.sandboxes.reconcile(2 * a.config.lease.0).await });
    chores.spawn(async move { b.sandboxes.keep_spares(&b.config).await });
    chores.spawn(async move { schedule::fire_when_due(&c).await });
    chores.spawn(async move { stay_alive(&d).await });
    chores.spawn(async move { collect_garbage(&e).await });
    chores
}

async fn heartbeat(coordinator: &Coordinator) -> Result<(), Failure> {
    coordinator.db.heartbeat(&coordinator.sandboxes.place(ProviderKind::Docker).await).await
}

async fn stay_alive(coordinator: &Coordinator) {
    loop {
        sleep(coordinator.config.lease.0 / 4).await;
        if let Err(failure) = heartbeat(coordinator).await {
            tracing::debug!(%failure, "no heartbeat");
        }
    }
}

async fn collect_garbage(coordinator: &Coordinator) {
    let Config { gc_interval, gc_delay, .. } = coordinator.config;
    loop {
        // Jitter keeps replicas that started together from always meeting.
        sleep(gc_interval.0.mul_f64(rand::random_range(0.8..1.2))).await;
        let collect = async {
            coordinator.db.forget_dead_replicas().await?;
            coordinator.storage.collect(gc_delay.0, false).await
        };
        match collect.await {
            Ok(report) if report.dropped_packs + report.deleted_packs > 0 => {
                info!(report.dropped_packs, report.deleted_packs, report.deleted_bytes, "collected garbage");
            }
            Ok(_) => {}
            Err(failure) => warn!(%failure, "cannot collect garbage"),
        }
    }
}
