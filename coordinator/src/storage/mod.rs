//! Checkpoints at rest: verifying and storing them, reading them back, and collecting what none needs.
//!
//! The invariant is that when an object is held (committed and not yet collected), so is everything that it links to.
//! An [`Upload`] keeps it by checking every link before a commit, and the collector by dropping all that is
//! unreachable in one transaction.

mod cache;
mod check;
mod collect;
mod content;
mod difference;
mod error;
mod footprint;
mod fork;
mod pack;
mod reader;
mod repack;
mod restore;
pub mod store;
mod transcript;
mod traversal;
mod upload;
mod verify;
mod walk;

use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;
pub use check::{CheckSummary, Damage};
pub use collect::CollectionReport;
pub use content::{Content, Piece};
pub use difference::Difference;
pub use error::{StorageError, StorageErrorKind};
pub use footprint::{require_restorable, require_room};
pub use fork::{Fork, without_conversation};
pub use reader::Reader;
pub use restore::Restore;
pub use transcript::verify_transcript;
pub use upload::Upload;
pub use walk::{Change, Walk};

use crate::config::Limits;
use crate::db::{Database, DbErrorKind, PinScope, retry_while_down};
use crate::model::{Checkpoint, CheckpointRef, LineageId, Name};
use crate::storage::store::{Store, StoreError};
use crate::support::error::ErrorKind;

/// The object that ties a store to its database. It holds the deployment's id.
pub(crate) const MARKER: &str = "cairn-deployment";

/// The store, with the database that says what it holds. Clones share both.
#[derive(Clone)]
pub struct Storage {
    pub db: Database,
    store: Arc<dyn Store>,
    deployment: Arc<str>,
    limits: Arc<ArcSwap<Limits>>,
    cache: Arc<cache::Cache>,
    footprints: Arc<footprint::Footprints>,
}

impl Storage {
    /// Ties a new store to the database, and refuses one that belongs to another: restores from it would fail, and
    /// collection would delete the other deployment's data.
    pub async fn open(db: Database, store: Arc<dyn Store>, limits: &Limits) -> Result<Self, StorageError> {
        let (deployment, is_marked) = db.deployment().await?;
        if !is_marked && matches!(store.fetch(MARKER).await, Err(StoreError::Missing(_))) {
            store.put(MARKER, Bytes::from(deployment.clone())).await?;
        }
        let storage = Self {
            db,
            store,
            deployment: deployment.into(),
            limits: ArcSwap::from_pointee(limits.clone()).into(),
            cache: Arc::default(),
            footprints: Arc::default(),
        };
        storage.verify_store().await?;
        if !is_marked {
            storage.db.record_store_marked().await?;
        }
        Ok(storage)
    }

    /// The same store, reached through another handle to the same database.
    pub fn through(&self, db: Database) -> Self {
        Self { db, ..self.clone() }
    }

    pub fn set_limits(&self, limits: &Limits) {
        self.limits.store(limits.clone().into());
    }

    pub fn deployment(&self) -> &str {
        &self.deployment
    }

    /// Proves that the store answers and belongs to this database.
    pub async fn verify_store(&self) -> Result<(), StorageError> {
        let fault = match self.store.fetch(MARKER).await {
            Ok(marker) if marker == self.deployment.as_bytes() => return Ok(()),
            Ok(_) => "the store belongs to a different database",
            Err(StoreError::Missing(_)) => "this database keeps its checkpoints in a different store",
            Err(error) => return Err(error.into()),
        };
        Err(StorageErrorKind::StoreMismatch
            .because(format!("{fault}; give every replica the same `database` and the same `store.url`")))
    }

    /// Opens a kept checkpoint. Its data stays readable for as long as the reader lives.
    pub async fn open_checkpoint(
        &self,
        owner: &Name,
        reference: &CheckpointRef,
    ) -> Result<(Checkpoint, Reader), StorageError> {
        let checkpoint = self.db.checkpoint(owner, reference).await?;
        let reader = self.read_checkpoint(&checkpoint).await?;
        Ok((checkpoint, reader))
    }

    /// Like `open_checkpoint`, for one that was already found.
    pub async fn read_checkpoint(&self, checkpoint: &Checkpoint) -> Result<Reader, StorageError> {
        let pin = self.db.pin(checkpoint.lineage, PinScope::Checkpoint(&checkpoint.manifest)).await?;
        let reader = Reader::new(self.clone(), pin);
        // The checkpoint may have expired and been swept before the pin took effect, so check again now that it has.
        let removed = || {
            DbErrorKind::SessionNotFound
                .because(format!("session {} was just removed", checkpoint.summary.name.session))
        };
        self.db.refresh_checkpoint(checkpoint).await?.ok_or_else(removed)?.require_kept()?;
        Ok(reader)
    }

    /// Like `read_checkpoint`, for a session's start, which does not expire.
    pub async fn read_start(&self, start: &Checkpoint) -> Result<Reader, StorageError> {
        let reader =
            Reader::new(self.clone(), self.db.pin(start.lineage, PinScope::Checkpoint(&start.manifest)).await?);
        let now = self.db.start_of(start.session_id).await?;
        if now.is_none_or(|now| now.summary.is_expired || now.summary.digest != start.summary.digest) {
            return Err(DbErrorKind::SessionNotFound.because("the session was just removed, or began afresh").into());
        }
        Ok(reader)
    }

    pub async fn read_lineage(&self, lineage: LineageId, scope: PinScope<'_>) -> Result<Reader, StorageError> {
        Ok(Reader::new(self.clone(), retry_while_down(|| self.db.pin(lineage, scope)).await?))
    }

    /// Starts the first checkpoint of a new lineage.
    pub async fn upload_to_new_lineage(&self) -> Result<Upload, StorageError> {
        Ok(Upload::new(Reader::new(self.clone(), self.db.pin_new_lineage().await?)))
    }
}

/// Runs CPU-bound work off the async runtime.
async fn compute<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, StorageError> {
    Ok(tokio::task::spawn_blocking(work).await?)
}
