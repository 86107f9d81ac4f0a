//! What operators watch: gRPC health, and Prometheus metrics.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use cairn_shared::{Failure, Reason};
use http::{Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::coordinator::Coordinator;
use crate::db::{Database, signed};

const PROBE_EVERY: Duration = Duration::from_secs(2);
const PROBE_TIME: Duration = Duration::from_secs(5);
const SCRAPERS: usize = 16;

pub async fn start(coordinator: &Arc<Coordinator>, chores: &mut JoinSet<()>) -> Result<HealthReporter, Failure> {
    if let Some(address) = &coordinator.config.metrics_listen {
        let (socket, address) = super::listener::bind("metrics_listen", address).await?;
        tracing::info!(%address, "serving metrics");
        chores.spawn(serve_metrics(coordinator.clone(), socket));
    }
    let reporter = HealthReporter::new();
    chores.spawn(report_health(coordinator.clone(), reporter.clone()));
    Ok(reporter)
}

async fn report_health(coordinator: Arc<Coordinator>, reporter: HealthReporter) {
    let mut was_healthy = true;
    loop {
        sleep(PROBE_EVERY).await;
        let silent = |reason: Reason| move |_| Err(reason.because("it does not answer"));
        let (database, store) = tokio::join!(
            timeout(PROBE_TIME, async { coordinator.db.now().await.map(drop) }),
            timeout(PROBE_TIME, coordinator.storage.verify_store()),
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

async fn serve_metrics(coordinator: Arc<Coordinator>, socket: TcpListener) {
    let (mut scrapers, db) = (VecDeque::<AbortOnDropHandle<_>>::new(), coordinator.db.with_one_connection());
    loop {
        let Ok((stream, _)) = socket.accept().await else {
            sleep(PROBE_EVERY).await;
            continue;
        };
        // The oldest gives way, so that silent connections cannot keep a real scraper out.
        scrapers.retain(|scraper| !scraper.is_finished());
        if scrapers.len() >= SCRAPERS {
            scrapers.pop_front();
        }
        let (coordinator, db) = (coordinator.clone(), db.clone());
        let service = hyper::service::service_fn(move |request| scrape(coordinator.clone(), db.clone(), request));
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        scrapers.push_back(AbortOnDropHandle::new(tokio::spawn(timeout(3 * PROBE_TIME, connection))));
    }
}

async fn scrape(
    coordinator: Arc<Coordinator>,
    db: Database,
    request: Request<Incoming>,
) -> Result<Response<String>, Infallible> {
    if request.uri().path() != "/metrics" {
        let mut response = Response::new("metrics are at /metrics\n".to_owned());
        *response.status_mut() = StatusCode::NOT_FOUND;
        return Ok(response);
    }
    let metrics = &coordinator.metrics;
    // While the database is down these keep their last values, and the rest are still served.
    if let Ok(Ok(((depth, age), bytes))) =
        timeout(PROBE_TIME, async { tokio::try_join!(db.queue_depth(), db.held_bytes()) }).await
    {
        metrics.queue_depth.set(signed(depth));
        metrics.queue_age.set(age.as_secs_f64());
        metrics.store_bytes.set(signed(bytes));
    }
    let mut response = Response::new(metrics.render());
    let openmetrics = header::HeaderValue::from_static("application/openmetrics-text; version=1.0.0; charset=utf-8");
    response.headers_mut().insert(header::CONTENT_TYPE, openmetrics);
    Ok(response)
}
