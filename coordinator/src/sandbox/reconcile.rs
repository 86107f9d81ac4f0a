//! The reconciler: destroys sandboxes that are retired, or that the database has no record of. A sandbox that has
//! served a session is destroyed nowhere else.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use cairn_shared::sync::lock;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::Instant;

use super::Sandboxes;
use crate::db::{Signal, failpoint};
use crate::model::{Address, ProviderKind};
use crate::sandbox::SandboxError;
use crate::support::metrics::BackgroundTask;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PARALLEL_DESTROYS: usize = 32;

impl Sandboxes {
    /// The reconciler's loop, which never returns. Listing a provider's sandboxes is slow, so unrecorded ones are
    /// looked for only every `list_every`.
    pub async fn reconcile(&self, list_every: Duration, task: BackgroundTask) {
        let task = Mutex::new(task);
        let mut retired = self.db.subscribe(Signal::Retired);
        let (mut next_listing, mut begun, mut destroys) = (Instant::now(), HashSet::new(), FuturesUnordered::new());
        // After an outage of the database every heartbeat looks stale, and one may have ended just before this start.
        let mut last_failure = self.db.is_shared().then(Instant::now);
        loop {
            let look = async {
                let is_listing = Instant::now() >= next_listing;
                if is_listing {
                    next_listing = Instant::now() + list_every;
                }
                let unwanted =
                    self.unwanted(is_listing, last_failure.is_none_or(|time| time.elapsed() > list_every)).await;
                last_failure = unwanted.is_err().then(Instant::now).or(last_failure);
                lock(&task).report(unwanted)
            };
            for address in while_destroying(look, &mut destroys, &mut begun).await.unwrap_or_default() {
                if begun.len() < MAX_PARALLEL_DESTROYS && begun.insert(address.id.clone()) {
                    destroys.push(self.destroy_or_wait(address, &task));
                }
            }
            while_destroying(retired.wait(POLL_INTERVAL), &mut destroys, &mut begun).await;
        }
    }

    /// Before a replica exits: destroys what is retired, and with that the replica's spares and visits.
    pub async fn destroy_unwanted(&self) -> Result<(), SandboxError> {
        self.providers.close().await;
        let unwanted = self.unwanted(false, true).await?;
        futures::stream::iter(unwanted)
            .map(async |address| self.destroy(&address).await)
            .buffer_unordered(MAX_PARALLEL_DESTROYS)
            .count()
            .await;
        Ok(())
    }

    /// The sandboxes to destroy: the retired ones that this replica reaches and, if `is_listing`, unrecorded ones.
    async fn unwanted(&self, is_listing: bool, trusts_heartbeats: bool) -> Result<Vec<Address>, SandboxError> {
        self.db.retire_expired(trusts_heartbeats).await?;
        let mut unwanted = Vec::new();
        for retired in self.db.retired_sandboxes().await? {
            if self.place(retired.address.provider).await == retired.place {
                unwanted.push(retired.address);
            }
        }
        if is_listing {
            // A sandbox is recorded before it is created. So the providers are listed first and the rows read second: a
            // listed sandbox that has no row by then is a leak, and not one that is still being created.
            let mut seen: Vec<_> = self.connections().values().map(|connection| connection.address.clone()).collect();
            for kind in ProviderKind::ALL {
                seen.extend(self.providers.get(kind).list().await.unwrap_or_default());
            }
            let recorded = self.db.recorded_sandboxes().await?;
            unwanted.extend(seen.into_iter().filter(|address| !recorded.contains(&address.id)));
            if trusts_heartbeats {
                unwanted.extend(self.helpers_of_dead_replicas().await?);
            }
        }
        Ok(unwanted)
    }

    /// A replica that keeps crashing would otherwise fill a cluster with them. A replica is recorded before it makes
    /// any, so here too the rows are read second.
    async fn helpers_of_dead_replicas(&self) -> Result<Vec<Address>, SandboxError> {
        let helpers: Vec<_> =
            ProviderKind::ALL.into_iter().flat_map(|kind| self.providers.get(kind).helpers()).collect();
        if helpers.is_empty() {
            return Ok(Vec::new());
        }
        let alive = self.db.replicas().await?;
        Ok(helpers.into_iter().filter(|(replica, _)| !alive.contains(replica)).map(|(_, address)| address).collect())
    }

    /// Destroys a sandbox and returns its id. After a failure it waits first, which delays the loop's next attempt.
    async fn destroy_or_wait(&self, address: Address, task: &Mutex<BackgroundTask>) -> String {
        let destroyed = self.destroy(&address).await;
        if lock(task).report(destroyed).is_none() {
            tokio::time::sleep(5 * POLL_INTERVAL).await;
        }
        address.id
    }

    async fn destroy(&self, address: &Address) -> Result<(), SandboxError> {
        let connection = self.connections().remove(&address.id);
        if let Some(connection) = connection {
            // Wait for any pause in progress, since Docker can deadlock on a pause during a removal. No new pause
            // begins once a sandbox is retired.
            drop(connection.pausing.lock().await);
        }
        failpoint::hit("before_destroy").await?;
        self.providers.get(address.provider).destroy(address).await?;
        failpoint::hit("after_destroy").await?;
        Ok(self.db.forget_sandbox(&address.id).await?)
    }
}

/// Awaits `work` while the destroys that have begun go on.
async fn while_destroying<T>(
    work: impl Future<Output = T>,
    destroys: &mut FuturesUnordered<impl Future<Output = String>>,
    begun: &mut HashSet<String>,
) -> T {
    let mut work = std::pin::pin!(work);
    loop {
        tokio::select! {
            result = &mut work => return result,
            Some(id) = destroys.next() => begun.remove(&id),
        };
    }
}
