//! Pins: how those who read or write a lineage keep the collector from taking what they rely on.
//!
//! `storage::collect` explains how pins, commits and sweeps fit together.

use std::collections::HashSet;
use std::sync::Mutex;

use cairn_shared::format::{Digest, Manifest};
use cairn_shared::sync::lock;

use super::objects::LOOKUP;
use super::sql::Query;
use super::{Database, Tx, new_id, retry_while_down, sql};
use crate::db::DbError;
use crate::model::{DamageCount, LineageId, LineageVersion, PinId};

/// What a pin keeps from the collector, beside the kept checkpoints and the packs that are uploaded under the pin.
#[derive(Clone, Copy)]
pub enum PinScope<'a> {
    /// Nothing more. This suits the holder of a session's lease, whose head cannot expire.
    Upload,
    /// This checkpoint, even once it has expired.
    Checkpoint(&'a Manifest),
    /// Everything in the lineage.
    Lineage,
}

/// Dropping it lets go.
pub struct Pin {
    pub(super) id: PinId,
    pub(super) lineage: LineageId,
    /// The held objects that an upload under this pin links to, and so has not stored again.
    reused: Mutex<Vec<Digest>>,
    db: Database,
}

impl Pin {
    pub(super) fn new(db: &Database, lineage: LineageId) -> Self {
        Self { id: new_id(), lineage, reused: Mutex::default(), db: db.clone() }
    }

    /// Inserts the row, unless it is there or this is a second collector. Its foreign key makes it wait for a sweep.
    pub(super) fn insertion(&self, scope: PinScope<'_>, is_collector: bool) -> Query {
        let insert = "INSERT INTO pins (id, lineage_id, replica_id, collector, is_narrow, manifest, created_at)
                      SELECT $1, id, $3, $4, $5, $6, {now} FROM lineages WHERE id = $2 ON CONFLICT DO NOTHING RETURNING id";
        let manifest = if let PinScope::Checkpoint(manifest) = scope { manifest.encode() } else { Vec::new() };
        sql!(
            insert,
            self.id,
            self.lineage,
            self.db.replica,
            is_collector,
            !matches!(scope, PinScope::Lineage),
            manifest
        )
    }

    pub fn note_reuse(&self, digest: Digest) {
        lock(&self.reused).push(digest);
    }

    /// Lets go now, not in the background.
    pub async fn release(&self) -> Result<(), DbError> {
        self.db.write(sql!("DELETE FROM pins WHERE id = $1", self.id)).await.map(drop)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let (db, id) = (self.db.clone(), self.id);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                retry_while_down(|| db.write(sql!("DELETE FROM pins WHERE id = $1", id))).await.is_ok()
            });
        }
    }
}

impl Database {
    pub async fn pin(&self, lineage: LineageId, scope: PinScope<'_>) -> Result<Pin, DbError> {
        let pin = Pin::new(self, lineage);
        let insertion = pin.insertion(scope, false);
        pinning(async move { pin.db.write(insertion).await.map(|_| pin) }).await
    }

    /// For an import, which has data before it has a session.
    pub async fn pin_new_lineage(&self) -> Result<Pin, DbError> {
        let db = self.clone();
        pinning(async move {
            let mut tx = db.begin().await?;
            let pin = Pin::new(&db, tx.create_lineage().await?);
            tx.run(pin.insertion(PinScope::Upload, false)).await?;
            tx.commit().await.map(|()| pin)
        })
        .await
    }
}

impl Tx {
    /// Makes the pin's packs held, and returns the lineage's damage count. `None` if the pin has lapsed, or an object
    /// that was reused under it has been dropped. Then the transaction must not commit.
    pub(super) async fn hold_packs(&mut self, pin: &Pin) -> Result<Option<DamageCount>, DbError> {
        let Some(lineage) = self.touch_lineage(pin.lineage).await? else { return Ok(None) };
        let delete = "DELETE FROM pins WHERE id = $1 RETURNING was_swept,
                          EXISTS (SELECT 1 FROM pins c WHERE c.lineage_id = $2 AND c.collector) AS is_collecting";
        let Some(deleted) = self.run(sql!(delete, pin.id, pin.lineage)).await?.pop() else { return Ok(None) };
        self.run(sql!("UPDATE packs SET pin_id = NULL WHERE pin_id = $1", pin.id)).await?;

        let reused = lock(&pin.reused).clone();
        if deleted.get("was_swept")? && !self.are_held(pin.lineage, &reused).await? {
            return Ok(None);
        }
        if deleted.get("is_collecting")? {
            let digests: Vec<u8> = reused.iter().flat_map(|digest| digest.0).collect();
            let insert = "INSERT INTO reuses (lineage_id, version, digests) VALUES ($1, $2, $3)";
            self.run(sql!(insert, pin.lineage, lineage.get::<LineageVersion>("version")?, digests)).await?;
        }
        lineage.get("damage").map(Some)
    }

    async fn are_held(&mut self, lineage: LineageId, digests: &[Digest]) -> Result<bool, DbError> {
        for digests in digests.chunks(LOOKUP) {
            let select = "SELECT digest FROM objects WHERE lineage_id = $1 AND NOT damaged
                          AND (SELECT pin_id FROM packs WHERE id = pack_id) IS NULL AND digest IN ";
            let mut query = sql!(select, lineage);
            query.push_list(digests);
            let held: HashSet<Digest> =
                self.run(query).await?.iter().map(|row| row.digest("digest")).collect::<Result<_, _>>()?;
            if !digests.iter().all(|digest| held.contains(digest)) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Finishes even if the caller goes away. A pin dropped while its row was still being inserted would never be removed.
pub(super) async fn pinning<T: Send + 'static>(
    insertion: impl Future<Output = Result<T, DbError>> + Send + 'static,
) -> Result<T, DbError> {
    tokio::spawn(insertion).await?
}
