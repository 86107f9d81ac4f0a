//! Pins: rows that keep data from the garbage collector while it is read or uploaded.
//!
//! The collector works on one *lineage* at a time: a session and its forks, which share data. It *marks* every object
//! that a *kept* (unexpired) checkpoint or a pinned one reaches, and then *sweeps* the rest in one transaction. Objects
//! are stored in files called *packs*. A pack carries its upload's pin until the commit clears that, and from then on
//! its objects are *held*: visible to everyone in the lineage.
//!
//! A lineage may also link to the objects of one *base*. Those need no pin: `builds` keeps a base whole for as long as
//! any lineage has it.
//!
//! A pin belongs to the replica that inserted it, and is deleted when its `Pin` is dropped or its upload commits. If
//! that replica's heartbeat expires, the pin *lapses*, and the next collector deletes it. A *narrow* pin protects one
//! upload or one checkpoint, and sweeps go on around it. A *wide* pin protects the whole lineage, so a sweep is refused
//! while there is one, apart from the one that the collector takes for itself. The races are:
//!
//! - **A new pin against a sweep.** The pin's foreign key makes its insertion wait for the sweep's lock on the lineage.
//!   A reader checks after pinning that its checkpoint is still kept, and so was marked.
//! - **A sweep during an upload.** The sweep may drop a held object that the upload reuses, so it sets `was_swept` on
//!   the pin. The commit then checks that all it reused is still held.
//! - **A commit between the marking and the sweep.** The commit lists what it reused in `reuses`, and the sweep is
//!   refused if it would drop any of that.
//! - **A commit under a pin that has lapsed.** Its packs may be gone. It finds no row to delete, and is refused.

use std::collections::HashSet;
use std::sync::{Mutex, OnceLock};

use cairn_shared::format::{Digest, Manifest};
use cairn_shared::sync::lock;

use super::objects::DIGESTS_PER_QUERY;
use super::sql::Query;
use super::{Database, Row, Tx, new_id, retry_while_down, sql};
use crate::db::DbError;
use crate::model::{DamageCount, LineageId, LineageVersion, PinId};

/// What a pin keeps from the collector, beside the kept checkpoints and the packs that are uploaded under the pin.
#[derive(Clone, Copy)]
pub enum PinScope<'a> {
    /// Nothing more. This is enough for a turn, since its session's head never expires.
    Upload,
    /// This checkpoint, even once it has expired.
    Checkpoint(&'a Manifest),
    /// Everything in the lineage.
    Lineage,
}

/// A row of `pins`. Dropping this deletes the row in the background.
pub struct Pin {
    pub(super) id: PinId,
    pub(super) lineage: LineageId,
    /// The lineage's base, as of the pin's insertion.
    base: OnceLock<LineageId>,
    /// The held objects that an upload under this pin links to, and so has not stored again.
    reused: Mutex<Vec<Digest>>,
    db: Database,
}

impl Pin {
    pub(super) fn new(db: &Database, lineage: LineageId) -> Self {
        Self { id: new_id(), lineage, base: OnceLock::new(), reused: Mutex::default(), db: db.clone() }
    }

    /// The other lineage whose objects can be read under this pin, or else its own.
    pub(super) fn base(&self) -> LineageId {
        self.base.get().copied().unwrap_or(self.lineage)
    }

    /// Takes the result of [`Self::insertion`]. Returns whether that inserted a row.
    pub(super) fn inserted(&self, rows: &[Row]) -> Result<bool, DbError> {
        let Some(row) = rows.first() else { return Ok(false) };
        row.get::<Option<LineageId>>("base_id")?.map(|base| self.base.set(base));
        Ok(true)
    }

    /// The query that inserts the pin's row. It inserts nothing if the row exists, the lineage is gone, or a unique
    /// index shows that the lineage already has a collector.
    pub(super) fn insertion(&self, scope: PinScope<'_>, is_collector: bool) -> Query {
        let insert = "INSERT INTO pins (id, lineage_id, replica_id, collector, is_narrow, manifest, created_at)
                      SELECT $1, id, $3, $4, $5, $6, {now} FROM lineages WHERE id = $2 {keep} ON CONFLICT DO NOTHING
                      RETURNING (SELECT base_id FROM lineages WHERE lineages.id = $2) AS base_id";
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

    /// Records that the upload relies on this held object instead of storing it again.
    pub fn note_reuse(&self, digest: Digest) {
        lock(&self.reused).push(digest);
    }

    /// Deletes the pin's row and waits for that, which dropping the pin does not.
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
        uncancellable(async move { pin.inserted(&pin.db.write(insertion).await?).map(|_| pin) }).await
    }

    /// Creates a lineage and pins it. An import needs this, because it uploads data before its session exists.
    pub async fn pin_new_lineage(&self) -> Result<Pin, DbError> {
        let db = self.clone();
        uncancellable(async move {
            let mut tx = db.begin().await?;
            let pin = Pin::new(&db, tx.create_lineage().await?);
            tx.run(pin.insertion(PinScope::Upload, false)).await?;
            tx.commit().await.map(|()| pin)
        })
        .await
    }
}

impl Tx {
    /// Commits the packs that were uploaded under `pin`. Returns how often damage was found in the lineage, so that
    /// the caller can tell whether an object that it reused was found damaged meanwhile.
    ///
    /// `None` if the pin has lapsed, or a reused object has been dropped. Then the transaction must be rolled back.
    pub(super) async fn hold_packs(&mut self, pin: &Pin) -> Result<Option<DamageCount>, DbError> {
        let Some(lineage) = self.touch_lineage(pin.lineage).await? else { return Ok(None) };
        let delete = "DELETE FROM pins WHERE id = $1 RETURNING was_swept,
                          EXISTS (SELECT 1 FROM pins c WHERE c.lineage_id = $2 AND c.collector) AS is_collecting";
        let Some(deleted) = self.run(sql!(delete, pin.id, pin.lineage)).await?.pop() else { return Ok(None) };
        self.run(sql!("UPDATE packs SET pin_id = NULL WHERE pin_id = $1", pin.id)).await?;

        let reused = lock(&pin.reused).clone();
        if deleted.get("was_swept")? && !self.are_held(pin, &reused).await? {
            return Ok(None);
        }
        if deleted.get("is_collecting")? {
            let digests: Vec<u8> = reused.iter().flat_map(|digest| digest.0).collect();
            let insert = "INSERT INTO reuses (lineage_id, version, digests) VALUES ($1, $2, $3)";
            self.run(sql!(insert, pin.lineage, lineage.get::<LineageVersion>("version")?, digests)).await?;
        }
        lineage.get("damage").map(Some)
    }

    async fn are_held(&mut self, pin: &Pin, digests: &[Digest]) -> Result<bool, DbError> {
        for digests in digests.chunks(DIGESTS_PER_QUERY) {
            let select = "SELECT digest FROM objects WHERE lineage_id IN ($1, $2) AND NOT damaged
                          AND (SELECT pin_id FROM packs WHERE id = pack_id) IS NULL AND digest IN ";
            let mut query = sql!(select, pin.lineage, pin.base());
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

/// Awaits a pin's insertion in a task of its own, so that it finishes even if the caller is cancelled. Otherwise the
/// `Pin` could be dropped, and its `DELETE` sent, before the row arrived, and the row would stay.
pub(super) async fn uncancellable<T: Send + 'static>(
    insertion: impl Future<Output = Result<T, DbError>> + Send + 'static,
) -> Result<T, DbError> {
    tokio::spawn(insertion).await?
}
