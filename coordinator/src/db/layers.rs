//! The record of each layer. A layer is only a cache, so whatever race is lost here costs time and nothing else.

use std::collections::HashSet;
use std::time::Duration;

use super::{Database, Row, each, one, sql};
use crate::db::DbError;
use crate::model::{Layer, LayerContents, LineageId};

const COLUMNS: &str = "id, state, secret, lineage_id, session_id, digest, size";
/// How many layers are compared for one sandbox.
const MAX_CANDIDATES: usize = 64;

impl Database {
    /// The layers of a lineage and of its base that are ready or being filled, newest first.
    pub async fn layers_for(&self, place: &str, lineage: LineageId) -> Result<Vec<Layer>, DbError> {
        let select = format!(
            "SELECT {COLUMNS} FROM layers WHERE place = $1 AND lineage_id IN ($2, (SELECT base_id FROM lineages WHERE id = $2))
             AND (state = 'ready' OR (state = 'filling' AND replica_id IN (SELECT id FROM replicas WHERE expires_at > {{now}})))
             ORDER BY created_at DESC LIMIT $3"
        );
        each(&self.read(sql!(select, place, lineage, MAX_CANDIDATES)).await?, layer)
    }

    /// Records a layer before it is filled. Returns false if the place's layers would then be over `budget`, or one with
    /// the same files is there.
    pub async fn record_layer(&self, place: &str, new: &Layer, budget: u64) -> Result<bool, DbError> {
        let mut tx = self.begin().await?;
        // Replicas take turns on this row, so that two cannot both have the last of the budget.
        tx.run(sql!("SELECT id FROM deployment {lock}")).await?;
        let insert = "
            INSERT INTO layers (id, state, place, replica_id, secret, lineage_id, session_id, digest, size, created_at, used_at)
            SELECT $1, 'filling', $2, $3, $4, $5, $6, $7, $8, {now}, {now}
            WHERE (SELECT COALESCE(SUM(size), 0) FROM layers WHERE place = $2) + $8 <= $9 AND NOT EXISTS (
                SELECT 1 FROM layers WHERE place = $2 AND lineage_id = $5 AND digest = $7 AND state <> 'retired')
            RETURNING id";
        let Layer { id, secret, lineage, session_id, contents: LayerContents { digest, size }, .. } = new.clone();
        let values = sql!(insert, &*id, place, self.replica, &*secret, lineage, session_id, digest, size, budget);
        let is_recorded = !tx.run(values).await?.is_empty();
        tx.commit().await.map(|()| is_recorded)
    }

    pub async fn mark_layer_ready(&self, id: &str) -> Result<(), DbError> {
        self.write(sql!("UPDATE layers SET state = 'ready' WHERE id = $1 AND state = 'filling'", id)).await.map(drop)
    }

    pub async fn mark_layer_used(&self, id: &str) -> Result<(), DbError> {
        self.write(sql!("UPDATE layers SET used_at = {now} WHERE id = $1 AND used_at < {now} - 1000", id))
            .await
            .map(drop)
    }

    /// Returns whether it was this call that retired it.
    pub async fn retire_layer(&self, id: &str) -> Result<bool, DbError> {
        let update = "UPDATE layers SET state = 'retired' WHERE id = $1 AND state <> 'retired' RETURNING id";
        Ok(!self.write(sql!(update, id)).await?.is_empty())
    }

    /// Retires the layers that have gone unused, that have lost their filler, or whose lineage keeps no checkpoint any
    /// more. Returns the ids of all of the place's retired layers.
    pub async fn retired_layers(&self, place: &str, unused_for: Duration) -> Result<Vec<String>, DbError> {
        let retire = "
            UPDATE layers SET state = 'retired' WHERE state <> 'retired' AND (used_at < {now} - $1
                OR (state = 'filling' AND replica_id NOT IN (SELECT id FROM replicas WHERE expires_at > {now}))
                OR NOT EXISTS (SELECT 1 FROM sessions s JOIN checkpoints c ON c.session_id = s.id
                               WHERE s.lineage_id = layers.lineage_id AND NOT c.expired))";
        self.write(sql!(retire, unused_for)).await?;
        // If its daemon ever comes back, a layer is removed for having no row.
        self.write(sql!("DELETE FROM layers WHERE used_at < {now} - 2 * $1", unused_for)).await?;
        let rows = self.read(sql!("SELECT id FROM layers WHERE place = $1 AND state = 'retired'", place)).await?;
        each(&rows, |row| row.get("id"))
    }

    /// The size of all of a place's layers, and those that could be evicted, in the order to try them.
    pub async fn layer_usage(&self, place: &str) -> Result<(u64, Vec<Layer>), DbError> {
        let total = "SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) AS size FROM layers WHERE place = $1";
        let select = format!(
            "SELECT {COLUMNS} FROM layers WHERE place = $1 AND state <> 'filling' ORDER BY state DESC, used_at"
        );
        Ok((
            one(self.read(sql!(total, place)).await?)?.count("size")?,
            each(&self.read(sql!(select, place)).await?, layer)?,
        ))
    }

    pub async fn recorded_layers(&self) -> Result<HashSet<String>, DbError> {
        self.read(sql!("SELECT id FROM layers")).await?.iter().map(|row| row.get("id")).collect()
    }

    pub async fn forget_layer(&self, id: &str) -> Result<(), DbError> {
        self.write(sql!("DELETE FROM layers WHERE id = $1", id)).await.map(drop)
    }
}

fn layer(row: &Row) -> Result<Layer, DbError> {
    Ok(Layer {
        id: row.get("id")?,
        secret: row.get("secret")?,
        is_ready: row.get::<String>("state")? == "ready",
        lineage: row.get("lineage_id")?,
        session_id: row.get("session_id")?,
        contents: LayerContents { digest: row.digest("digest")?, size: row.count("size")? },
    })
}
