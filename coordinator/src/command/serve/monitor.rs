//! What operators watch: gRPC health, and Prometheus metrics.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use cairn_shared::{Failure, Reason};
use futures::TryFutureExt;
use http::{StatusCode, header};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::db::{Database, signed};
use crate::engine::Coordinator;
use crate::support::metrics::Metrics;

const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SCRAPERS: usize = 16;

pub async fn start(coordinator: &Arc<Coordinator>, tasks: &mut JoinSet<()>) -> Result<HealthReporter, Failure> {
    if let Some(address) = &coordinator.config().metrics_listen {
        let (socket, address) = super::listener::bind("metrics_listen", address).await?;
        tracing::info!(%address, "serving metrics");
        tasks.spawn(serve_metrics(coordinator.clone(), socket));
    }
    let reporter = HealthReporter::new();
    tasks.spawn(report_health(coordinator.clone(), reporter.clone()));
    Ok(reporter)
}

async fn report_health(coordinator: Arc<Coordinator>, reporter: HealthReporter) {
    let mut was_healthy = true;
    loop {
        sleep(PROBE_INTERVAL).await;
        let silent = |reason: Reason| move |_| Err(reason.because("it does not answer"));
        let (database, store) = tokio::join!(
            timeout(PROBE_TIMEOUT, coordinator.db.now().map_ok(drop).err_into::<Failure>()),
            timeout(PROBE_TIMEOUT, coordinator.storage.verify_store().err_into::<Failure>()),
        );
        let probed = database
            .unwrap_or_else(silent(Reason::DatabaseUnavailable))
            .and(store.unwrap_or_else(silent(Reason::StoreUnavailable)));
        match &probed {
            Err(failure) if was_healthy => tracing::warn!(%failure, "not healthy"),
            Ok(()) if !was_healthy => tracing::info!("healthy again"),
            _ => continue,
        }
        was_healthy = probed.is_ok();
        reporter
            .set_service_status("", if was_healthy { ServingStatus::Serving } else { ServingStatus::NotServing })
            .await;
    }
}

/// Serves `/metrics`. It accepts connections itself, because `axum::serve` has no connection limit or deadline.
async fn serve_metrics(coordinator: Arc<Coordinator>, socket: TcpListener) {
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .fallback(async || (StatusCode::NOT_FOUND, "metrics are at /metrics\n"))
        .with_state((coordinator.metrics.clone(), coordinator.db.with_one_connection()));
    let mut scrapers = VecDeque::<AbortOnDropHandle<_>>::new();
    loop {
        let Ok((stream, _)) = socket.accept().await else {
            sleep(PROBE_INTERVAL).await;
            continue;
        };
        // At the limit the oldest connection is closed, so that silent ones cannot keep a real scraper out.
        scrapers.retain(|scraper| !scraper.is_finished());
        if scrapers.len() >= MAX_SCRAPERS {
            scrapers.pop_front();
        }
        let service = TowerToHyperService::new(routes.clone());
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        scrapers.push_back(AbortOnDropHandle::new(tokio::spawn(timeout(3 * PROBE_TIMEOUT, connection))));
    }
}

async fn scrape(State((metrics, db)): State<(Arc<Metrics>, Database)>) -> impl IntoResponse {
    // While the database is down these keep their last values, and the rest are still served.
    if let Ok(Ok(((depth, age), bytes))) =
        timeout(PROBE_TIMEOUT, async { tokio::try_join!(db.queue_depth(), db.held_bytes()) }).await
    {
        metrics.queue_depth.set(signed(depth));
        metrics.queue_age.set(age.as_secs_f64());
        metrics.store_bytes.set(signed(bytes));
    }
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], metrics.render())
}
