//! The loops that run for as long as the replica does.

use std::sync::Arc;

use cairn_shared::Failure;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::config::{Config, ProviderKind};
use crate::coordinator::Coordinator;
use crate::schedule;

pub fn start(coordinator: &Arc<Coordinator>) -> JoinSet<()> {
    let mut chores = JoinSet::new();
    chores.spawn(reconcile(coordinator.clone()));
    chores.spawn(keep_spares(coordinator.clone()));
    chores.spawn(fire_schedules(coordinator.clone()));
    chores.spawn(stay_alive(coordinator.clone()));
    chores.spawn(collect_garbage(coordinator.clone()));
    chores
}

pub async fn heartbeat(coordinator: &Coordinator) -> Result<(), Failure> {
    coordinator.db.heartbeat(&coordinator.sandboxes.place(ProviderKind::Docker).await).await
}

async fn reconcile(coordinator: Arc<Coordinator>) {
    coordinator.sandboxes.reconcile(2 * coordinator.config.lease.0).await;
}

async fn keep_spares(coordinator: Arc<Coordinator>) {
    coordinator.sandboxes.keep_spares(&coordinator.config).await;
}

async fn fire_schedules(coordinator: Arc<Coordinator>) {
    schedule::fire_when_due(&coordinator).await;
}

async fn stay_alive(coordinator: Arc<Coordinator>) {
    loop {
        sleep(coordinator.config.lease.0 / 4).await;
        if let Err(failure) = heartbeat(&coordinator).await {
            tracing::debug!(%failure, "no heartbeat");
        }
    }
}

async fn collect_garbage(coordinator: Arc<Coordinator>) {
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
