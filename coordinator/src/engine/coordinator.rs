//! One replica: the parts that the API, the queue and the background loops share.

use std::sync::{Arc, LazyLock};

use cairn_shared::Failure;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::db::Database;
use crate::engine::layers::MAX_FILLS;
use crate::engine::schema::Schemas;
use crate::engine::spares::Demand;
use crate::gateway::Gateway;
use crate::sandbox::Sandboxes;
use crate::storage::Storage;
use crate::support::metrics::Metrics;

#[derive(Clone)]
pub struct Coordinator {
    pub config: Arc<Config>,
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
    /// Whether the replica has more turns than cores. Work that would be done eagerly then only delays other turns.
    pub fn is_busy(&self) -> bool {
        static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, Into::into));
        usize::try_from(self.metrics.active_runs.get()).is_ok_and(|turns| turns > *CORES)
    }

    pub async fn open(config: Config) -> Result<Arc<Self>, Failure> {
        let gateway = Gateway::new(&config)?;
        let db = Database::open(&config).await?;
        let storage = Storage::open(db.clone(), crate::storage::store::open(&config).await?, &config.limits).await?;
        Ok(Arc::new(Self {
            sandboxes: Sandboxes::new(&config, db.clone(), storage.deployment()).into(),
            config: config.into(),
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
        let db = self.db.for_clients();
        Arc::new(Self { storage: self.storage.through(db.clone()), db, ..self.clone() })
    }
}
