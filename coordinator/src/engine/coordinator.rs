//! One replica: the parts that the API, the queue and the background loops share.

use std::sync::{Arc, LazyLock};

use arc_swap::{ArcSwap, ArcSwapOption};
use cairn_shared::Failure;
use rustls::ServerConfig;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, Tls};
use crate::db::Database;
use crate::engine::layers::MAX_FILLS;
use crate::engine::schema::Schemas;
use crate::engine::spares::Demand;
use crate::gateway::Gateway;
use crate::model::Actor;
use crate::sandbox::Sandboxes;
use crate::storage::Storage;
use crate::support::metrics::Metrics;

#[derive(Clone)]
pub struct Coordinator {
    pub(super) config: Arc<ArcSwap<Config>>,
    /// The API's certificate, if it has one.
    pub tls: Arc<ArcSwapOption<ServerConfig>>,
    pub db: Database,
    pub storage: Storage,
    pub sandboxes: Arc<Sandboxes>,
    pub gateway: Arc<Gateway>,
    pub metrics: Arc<Metrics>,
    pub schemas: Arc<Schemas>,
    /// Lets one run at a time be on trial for crashing replicas. See `turn/trial.rs`.
    pub trial_slot: Arc<Semaphore>,
    pub fill_slots: Arc<Semaphore>,
    pub spares: Arc<Demand>,
    /// Cancelled when the replica is asked to stop.
    pub stopping: CancellationToken,
}

impl Coordinator {
    /// The configuration as it is now. A reload may replace it at any time.
    pub fn config(&self) -> Arc<Config> {
        self.config.load_full()
    }

    /// Whether the replica has more turns than cores. Work that would be done eagerly then only delays other turns.
    pub fn is_busy(&self) -> bool {
        static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));
        usize::try_from(self.metrics.active_runs.get()).is_ok_and(|turns| turns > *CORES)
    }

    pub async fn open(config: Config) -> Result<Arc<Self>, Failure> {
        let (gateway, tls) = (Gateway::new(&config)?, config.tls.as_ref().map(Tls::load).transpose()?);
        let db = Database::open(&config).await?;
        let storage = Storage::open(db.clone(), crate::storage::store::open(&config).await?, &config.limits).await?;
        Ok(Arc::new(Self {
            sandboxes: Sandboxes::new(&config, db.clone(), storage.deployment()).into(),
            config: ArcSwap::from_pointee(config).into(),
            tls: ArcSwapOption::new(tls).into(),
            db,
            storage,
            gateway: gateway.into(),
            metrics: Arc::default(),
            schemas: Arc::default(),
            trial_slot: Semaphore::new(1).into(),
            fill_slots: Semaphore::new(MAX_FILLS).into(),
            spares: Arc::default(),
            stopping: CancellationToken::new(),
        }))
    }

    /// A handle for API handlers. It gets only part of the database's connections, so that clients cannot starve turns.
    pub fn for_clients(&self) -> Arc<Self> {
        self.through(self.db.for_clients())
    }

    /// A handle whose changes are recorded as this actor's.
    pub fn acting_as(&self, actor: Actor) -> Arc<Self> {
        self.through(self.db.acting_as(actor))
    }

    fn through(&self, db: Database) -> Arc<Self> {
        Arc::new(Self { storage: self.storage.through(db.clone()), db, ..self.clone() })
    }
}
