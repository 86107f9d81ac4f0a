//! One replica: the parts that the API, the queue and the background loops share.

use std::sync::Arc;

use cairn_shared::Failure;
use tokio_util::sync::CancellationToken;

use crate::checkpoint::Storage;
use crate::config::Config;
use crate::db::Database;
use crate::gateway::Gateway;
use crate::metrics::Metrics;
use crate::sandbox::Sandboxes;

pub struct Coordinator {
    pub config: Config,
    pub db: Database,
    pub storage: Storage,
    pub sandboxes: Sandboxes,
    pub gateway: Gateway,
    pub metrics: Metrics,
    /// Cancelled when the replica is asked to stop.
    pub stopping: CancellationToken,
}

impl Coordinator {
    pub async fn open(config: Config) -> Result<Arc<Self>, Failure> {
        let gateway = Gateway::new(&config)?;
        let db = Database::open(&config).await?;
        let storage = Storage::open(db.clone(), crate::store::open(&config).await?, &config.limits).await?;
        let sandboxes = Sandboxes::new(&config, db.clone(), storage.deployment());
        let (metrics, stopping) = (Metrics::default(), CancellationToken::new());
        Ok(Arc::new(Self { config, db, storage, sandboxes, gateway, metrics, stopping }))
    }
}
