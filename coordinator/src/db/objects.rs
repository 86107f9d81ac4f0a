//! Where each object of a lineage is stored.
//!
//! A pack that is being uploaded has the `pin_id` of its upload, and only lookups under that pin find its objects. A
//! commit clears `pin_id` on all of the upload's packs at once, which makes their objects held.

use cairn_shared::format::Digest;

use super::sql::Query;
use super::{Database, Pin, Row, Tx, each, new_id, sql};
use crate::db::DbError;
use crate::model::{LineageId, PackId};

pub(super) const DIGESTS_PER_QUERY: usize = 1024;
const SELECT_OBJECTS: &str = "SELECT digest, pack_id, start, size, facts, damaged FROM objects";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pack {
    pub id: PackId,
    /// Its SHA-256 in hexadecimal.
    pub name: String,
    pub size: u64,
}

/// Where one copy of an object is: its pack, and its range of bytes there.
#[derive(Clone, Debug)]
pub struct Location {
    pub digest: Digest,
    pub pack: PackId,
    pub start: u64,
    pub size: u64,
    /// What a link to the object must say, as `storage::verify` encodes it.
    pub facts: Vec<u8>,
    pub damaged: bool,
}

impl Pack {
    pub fn new(name: String, size: u64) -> Self {
        Self { id: new_id(), name, size }
    }
}

impl Database {
    /// Every copy of these objects that is held in the lineage or its base, or that this pin has added.
    pub async fn locate(&self, pin: &Pin, digests: &[Digest]) -> Result<Vec<Location>, DbError> {
        let mut found = Vec::with_capacity(digests.len());
        for digests in digests.chunks(DIGESTS_PER_QUERY) {
            // A subquery, because with a join the planner might start from the packs instead of the digests.
            let select = format!(
                "{SELECT_OBJECTS} WHERE lineage_id IN ($1, $3)
                 AND COALESCE((SELECT pin_id FROM packs WHERE id = pack_id), $2) = $2 AND digest IN "
            );
            let mut query = sql!(select, pin.lineage, pin.id, pin.base());
            query.push_list(digests);
            found.extend(each(&self.read(query).await?, location)?);
        }
        Ok(found)
    }

    /// Every held object of the lineage and its base, unless there are more than `most`.
    pub async fn locate_all(&self, pin: &Pin, most: usize) -> Result<Option<Vec<Location>>, DbError> {
        let select = format!(
            "{SELECT_OBJECTS} WHERE pack_id IN (
                 SELECT id FROM packs WHERE lineage_id IN ($1, $3) AND pin_id IS NULL AND dropped_at IS NULL) LIMIT $2"
        );
        let rows = self.read(sql!(select, pin.lineage, most + 1, pin.base())).await?;
        (rows.len() <= most).then(|| each(&rows, location)).transpose()
    }

    /// Looks up a pack. `None` once it has been dropped.
    pub async fn pack(&self, id: PackId) -> Result<Option<Pack>, DbError> {
        let select = "SELECT id, name, size FROM packs WHERE id = $1 AND dropped_at IS NULL";
        self.read(sql!(select, id)).await?.first().map(pack).transpose()
    }

    pub async fn held_packs(&self, pin: &Pin) -> Result<Vec<Pack>, DbError> {
        let select = "SELECT id, name, size FROM packs WHERE lineage_id = $1 AND pin_id IS NULL AND dropped_at IS NULL";
        each(&self.read(sql!(select, pin.lineage)).await?, pack)
    }

    /// The objects of these packs, ordered by pack and offset.
    pub async fn objects_in(&self, packs: &[PackId]) -> Result<Vec<Location>, DbError> {
        let mut query = sql!(format!("{SELECT_OBJECTS} WHERE pack_id IN "));
        query.push_list(packs);
        query.text += " ORDER BY pack_id, start";
        each(&self.read(query).await?, location)
    }

    /// Records a pack and its objects under the pin. Call it before storing the pack, since the collector deletes a
    /// stored pack that has no row. It is safe to repeat.
    pub async fn register_pack(&self, pin: &Pin, pack: &Pack, objects: &[Location]) -> Result<(), DbError> {
        let mut tx = self.begin().await?;
        let insert = "INSERT INTO packs (id, lineage_id, name, size, pin_id) VALUES ($1, $2, $3, $4, $5)
                      ON CONFLICT DO NOTHING RETURNING id";
        if tx.run(sql!(insert, pack.id, pin.lineage, &*pack.name, pack.size, pin.id)).await?.is_empty() {
            return Ok(());
        }
        // Inserting in the order of the index touches fewer of its pages.
        let mut objects: Vec<_> = objects.iter().collect();
        objects.sort_unstable_by_key(|object| object.digest);
        let row = |object: &Location| {
            let Location { digest, start, size, facts, .. } = object.clone();
            [digest.into(), pin.lineage.into(), pack.id.into(), start.into(), size.into(), facts.into()]
        };
        let insert = "INSERT INTO objects (digest, lineage_id, pack_id, start, size, facts) VALUES";
        for query in Query::inserts(insert, objects.into_iter().map(row).collect()) {
            tx.run(query).await?;
        }
        tx.commit().await
    }

    /// Records which of a pack's objects are damaged. The rest are sound, even if they were marked before.
    pub async fn record_damage(&self, pack: PackId, damaged: &[Digest]) -> Result<(), DbError> {
        let mut tx = self.begin().await?;
        // If the pack is a base's, every lineage that has the base may link to the damage.
        let raise = "UPDATE lineages SET damage = damage + 1 WHERE id = (SELECT lineage_id FROM packs WHERE id = $1)
                     OR base_id = (SELECT lineage_id FROM packs WHERE id = $1)";
        tx.run(sql!(raise, pack)).await?;
        tx.run(sql!("UPDATE objects SET damaged = FALSE WHERE pack_id = $1 AND damaged", pack)).await?;
        for digests in damaged.chunks(DIGESTS_PER_QUERY) {
            let mut query = sql!("UPDATE objects SET damaged = TRUE WHERE pack_id = $1 AND digest IN ", pack);
            query.push_list(digests);
            tx.run(query).await?;
        }
        tx.commit().await
    }
}

impl Tx {
    pub(super) async fn create_lineage(&mut self) -> Result<LineageId, DbError> {
        let id: LineageId = new_id();
        self.run(sql!("INSERT INTO lineages (id) VALUES ($1)", id)).await?;
        Ok(id)
    }

    /// Tells the collector that the lineage's kept checkpoints have changed, and locks it. Returns its row.
    pub(super) async fn touch_lineage(&mut self, lineage: LineageId) -> Result<Option<Row>, DbError> {
        let update = "UPDATE lineages SET version = version + 1 WHERE id = $1 RETURNING version, damage";
        Ok(self.run(sql!(update, lineage)).await?.pop())
    }
}

pub(super) fn pack(row: &Row) -> Result<Pack, DbError> {
    Ok(Pack { id: row.get("id")?, name: row.get("name")?, size: row.count("size")? })
}

fn location(row: &Row) -> Result<Location, DbError> {
    Ok(Location {
        digest: row.digest("digest")?,
        pack: row.get("pack_id")?,
        start: row.count("start")?,
        size: row.count("size")?,
        facts: row.get("facts")?,
        damaged: row.get("damaged")?,
    })
}
