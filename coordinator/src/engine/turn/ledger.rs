//! Admits a turn's model requests, and records what each one costs. `db/usage.rs` explains why each counts once.
//!
//! A request that comes after a limit is reached is never sent. The turn gets an interrupt instead, which is stored like
//! a person's, so the harness stops cleanly and its work is committed.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use cairn_shared::Failure;
use cairn_shared::harness::HarnessKind;
use cairn_shared::sync::lock;
use cairn_shared::turn::{StopReason, Usage};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::log::Log;
use crate::config::Prices;
use crate::db::{Charged, DbError, INTERRUPT, LeasedRun, Priced, failpoint, retry_while_down};
use crate::engine::Coordinator;
use crate::gateway::{Charge, Ledger, Reading};
use crate::model::{Amounts, ChargeId, Input, Money, Phase, ReachedLimit, Run, Work};

/// How often the stored estimate of a long reply is brought up to date, in case the replica dies.
const UPDATE_INTERVAL: Duration = Duration::from_secs(2);
/// How long the end of a turn waits for its last requests to be settled. Any that are left count as estimates.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);
/// A sandbox chooses the models that it names, and each one without a price gets a note.
const MAX_NOTES: usize = 16;

pub struct TurnLedger {
    coordinator: Arc<Coordinator>,
    run: Run<Work>,
    charged: Charged,
    /// Claude Code counts its own steps.
    max_steps: Option<u32>,
    budget: Option<Money>,
    log: Log,
    unsettled: Mutex<Vec<Unsettled>>,
    /// What the run has been told, so that it hears each thing once.
    noted: Mutex<HashSet<String>>,
}

#[derive(Clone)]
struct Unsettled {
    reading: watch::Receiver<Option<Reading>>,
    settled: CancellationToken,
}

impl TurnLedger {
    /// `None` if the agent uses no model through the gateway.
    pub fn new(coordinator: &Arc<Coordinator>, leased: &LeasedRun, log: &Log) -> Option<Arc<Self>> {
        let LeasedRun { run, agent, owner, payer, .. } = leased;
        agent.access.model_server.as_ref()?;
        let session = format!("{owner}/{}", run.session);
        Some(Arc::new(Self {
            coordinator: coordinator.clone(),
            run: run.clone(),
            charged: Charged { run_id: run.id, payer: payer.clone(), agent: run.agent.clone(), session },
            max_steps: agent.harness.max_steps.filter(|_| agent.harness.kind == HarnessKind::Codex),
            budget: agent.harness.budget_usd.map(Money::from_usd),
            log: log.clone(),
            unsettled: Mutex::default(),
            noted: Mutex::default(),
        }))
    }

    /// All that the run has used, under this lease and any before it.
    pub async fn usage(&self) -> Result<Usage, DbError> {
        self.wait_until_all_settled().await;
        retry_while_down(|| self.coordinator.db.run_usage(self.run.id)).await.map(Into::into)
    }

    pub async fn wait_until_all_settled(&self) {
        let _ = timeout(SETTLE_TIMEOUT, self.wait_until_settled(|_| true)).await;
    }

    async fn wait_until_settled(&self, is_awaited: impl Fn(&Unsettled) -> bool) {
        let awaited: Vec<_> = {
            let mut unsettled = lock(&self.unsettled);
            unsettled.retain(|charge| !charge.settled.is_cancelled());
            unsettled.iter().filter(|charge| is_awaited(charge)).cloned().collect()
        };
        for charge in awaited {
            charge.settled.cancelled().await;
        }
    }

    async fn reached_limit(&self, is_step: bool) -> Result<Option<ReachedLimit>, DbError> {
        let (db, config) = (&self.coordinator.db, self.coordinator.config());
        let reached = |stop_reason, message| Ok(Some(ReachedLimit { stop_reason, message }));
        for standing in db.cap_standings(&self.charged.payer, &config.spending).await? {
            if standing.is_capped() {
                db.alert_capped(&standing).await?;
                return reached(StopReason::SpendingCap, standing.to_string());
            }
            if standing.has_reached(config.spending.warn_percent) {
                self.note_once(format!("cap of {:?}", standing.payer), format!("warning: {standing}")).await;
            }
        }
        if self.max_steps.is_none() && self.budget.is_none() {
            return Ok(None);
        }
        let (used, steps) = db.settled_usage(self.run.id).await?;
        match (
            self.max_steps.filter(|limit| is_step && steps >= u64::from(*limit)),
            self.budget.filter(|it| used.cost >= *it),
        ) {
            (_, Some(budget)) => {
                reached(StopReason::Budget, format!("the turn has spent {} of its budget_usd of {budget}", used.cost))
            }
            (Some(limit), _) => reached(StopReason::MaxSteps, format!("the turn has taken its max_steps of {limit}")),
            (None, None) => Ok(None),
        }
    }

    async fn note_once(&self, topic: String, message: String) {
        let is_new = {
            let mut noted = lock(&self.noted);
            noted.len() < MAX_NOTES && noted.insert(topic)
        };
        if is_new {
            self.log.status(Phase::Executing, &message).await;
        }
    }
}

#[async_trait]
impl Ledger for TurnLedger {
    async fn open(&self, estimate: &Reading) -> Result<Charge, Failure> {
        // The replies that have ended must count, so that a run overshoots only by those in flight.
        self.wait_until_settled(|charge| charge.reading.has_changed().is_err()).await;
        if let Some(limit) = retry_while_down(|| self.reached_limit(estimate.is_step)).await? {
            let input = Input::Limit(limit);
            retry_while_down(|| self.coordinator.db.send_input(&self.run, INTERRUPT, &input)).await?;
            return std::future::pending().await;
        }
        let priced = price(&self.coordinator.config().prices, estimate);
        if priced.amounts.unpriced_requests > 0 {
            let advice = "so it is charged at prices.unknown; an administrator can add it to [prices]";
            self.note_once(priced.model.clone(), format!("the model {:?} has no price, {advice}", priced.model)).await;
        }
        let ((charge, reading), settled, (opened, is_open)) =
            (watch::channel(None), CancellationToken::new(), oneshot::channel());
        lock(&self.unsettled).push(Unsettled { reading: reading.clone(), settled: settled.clone() });
        let (coordinator, charged) = (self.coordinator.clone(), self.charged.clone());
        // A task, so that the charge is settled however the request or the turn ends.
        let record = async move {
            let (_settled, id) = (settled.drop_guard(), ChargeId(rand::random_range(1..i64::MAX)));
            let _ = opened.send(retry_while_down(|| coordinator.db.open_charge(id, &charged, &priced)).await);
            if let Err(error) = follow_and_settle(&coordinator, id, reading).await {
                tracing::warn!(failure = error.explain(), "a model request keeps its estimate");
            }
        };
        tokio::spawn(record.in_current_span());
        is_open.await.map_err(Failure::internal)??;
        Ok(charge)
    }
}

async fn follow_and_settle(
    coordinator: &Coordinator,
    id: ChargeId,
    mut reading: watch::Receiver<Option<Reading>>,
) -> Result<(), DbError> {
    let (db, mut ended) = (&coordinator.db, reading.clone());
    let latest = |reading: &watch::Receiver<Option<Reading>>| {
        reading.borrow().as_ref().map(|it| price(&coordinator.config().prices, it))
    };
    loop {
        tokio::select! {
            _ = async { ended.wait_for(|_| false).await.map(drop) } => break,
            () = sleep(UPDATE_INTERVAL) => {}
        }
        if reading.has_changed().unwrap_or(false) {
            reading.mark_unchanged();
            if let Some(estimate) = latest(&reading) {
                let _ = db.update_charge(id, &estimate).await;
            }
        }
    }
    let (used, config) = (latest(&reading), coordinator.config());
    retry_while_down(|| async {
        db.settle_charge(id, used.as_ref(), &config.spending).await?;
        failpoint::hit("after_settle_charge").await
    })
    .await?;
    if let Some(used) = used {
        coordinator.metrics.model_requests.inc();
        coordinator.metrics.model_cost.inc_by(used.amounts.cost.usd());
    }
    Ok(())
}

/// The model that was asked for decides the price. If it has none, as for a gateway's alias, the one that answered does.
fn price(prices: &Prices, reading: &Reading) -> Priced {
    let Reading { model, served_by, tokens, is_estimate, is_step, is_whole } = reading;
    let known = [model, served_by].into_iter().find_map(|model| Some((model, prices.of(model)?)));
    let amounts = Amounts {
        requests: 1,
        estimated_requests: (*is_estimate).into(),
        unpriced_requests: known.is_none().into(),
        input_tokens: tokens.input,
        output_tokens: tokens.output,
        cache_read_tokens: tokens.cache_read,
        cache_write_tokens: tokens.cache_write,
        cost: known.map_or_else(|| prices.of_unknown_models(), |(_, price)| price).cost(tokens),
    };
    Priced { model: known.map_or(model, |(model, _)| model).clone(), amounts, is_step: *is_step && *is_whole }
}
