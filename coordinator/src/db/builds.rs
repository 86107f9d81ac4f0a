//! An agent's builds, and the lineages that link to their bases.
//!
//! A build is a run, so its lease, log, takeover and commit are those of any other. The races that it adds are:
//!
//! - **Two replicas start a build.** Each takes the number after the last that it saw, and only once that build has
//!   ended. The primary key lets one of them in.
//! - **A session links to a base as it is given up.** Both update the build's row first. A link that comes second finds
//!   the build no longer kept. A release that comes second finds the link.

use super::checkpoints::{SELECT_CHECKPOINTS, checkpoint};
use super::runs::COLUMNS;
use super::{Database, Lease, NewRun, Row, each, one, sql, stored};
use crate::config::Limits;
use crate::db::DbError;
use crate::model::repository::Revision;
use crate::model::{Build, BuildNumber, BuildSource, Checkpoint, DamageCount, LineageId, Name, RunId};
use crate::support::time;

/// What a session's lineage has after [`Database::link_base`].
pub struct Linked {
    pub lineage: LineageId,
    pub damage: DamageCount,
    pub base: LineageId,
}

impl Database {
    /// Newest first.
    pub async fn builds(&self, agent: &Name) -> Result<Vec<Build>, DbError> {
        let select = format!(
            "SELECT {COLUMNS}, agent, number, lineage_id, recipe, url, branch, commit_id, scope, files, cause, is_kept,
                 {{now}} - created_at AS age, {{now}} - used_at AS unused_for,
                 COALESCE((SELECT damage FROM lineages WHERE lineages.id = lineage_id), 0) AS damage
             FROM builds JOIN runs ON runs.id = run_id WHERE agent = $1 ORDER BY number DESC"
        );
        each(&self.read(sql!(select, agent)).await?, build)
    }

    pub async fn agents_with_builds(&self) -> Result<Vec<Name>, DbError> {
        each(&self.read(sql!("SELECT DISTINCT agent FROM builds")).await?, |row| row.name("agent"))
    }

    /// Queues a build's run, unless its number has been taken. Returns whether it did.
    pub async fn start_build(
        &self,
        number: BuildNumber,
        run: &NewRun,
        source: &BuildSource,
        cause: &str,
        limits: &Limits,
    ) -> Result<bool, DbError> {
        let mut tx = self.begin().await?;
        let Some(queued) = tx.submit(run, limits).await? else { return Ok(false) };
        let insert = "INSERT INTO builds (agent, number, run_id, lineage_id, recipe, url, branch, commit_id, scope, cause, used_at)
                      SELECT $1, $2, $3, lineage_id, $5, $6, $7, $8, $9, $10, {now} FROM sessions WHERE id = $4
                      ON CONFLICT DO NOTHING RETURNING number";
        let BuildSource { recipe, revision: Revision { url, branch, commit }, scope } = source.clone();
        let values = sql!(
            insert,
            &run.agent_name,
            number,
            queued.id,
            queued.session_id,
            &*recipe,
            &*url,
            &*branch,
            &*commit,
            &*scope,
            cause
        );
        if tx.run(values).await?.is_empty() {
            return Ok(false);
        }
        tx.commit().await.map(|()| true)
    }

    /// It needs no fence, since every attempt at a build checks out the same commit.
    pub async fn record_build_files(&self, run_id: RunId, files: &str) -> Result<(), DbError> {
        self.write(sql!("UPDATE builds SET files = $2 WHERE run_id = $1", run_id, files)).await.map(drop)
    }

    pub async fn base_of(&self, lineage: LineageId) -> Result<Option<LineageId>, DbError> {
        let rows = self.read(sql!("SELECT base_id FROM lineages WHERE id = $1", lineage)).await?;
        rows.first().map_or(Ok(None), |row| row.get("base_id"))
    }

    /// The checkpoint of the lineage's base, if it has one.
    pub async fn base_checkpoint(&self, lineage: LineageId) -> Result<Option<Checkpoint>, DbError> {
        let select = format!(
            "{SELECT_CHECKPOINTS} WHERE s.lineage_id = (SELECT base_id FROM lineages WHERE id = $1) AND c.turn = s.head"
        );
        self.read(sql!(select, lineage)).await?.first().map(checkpoint).transpose()
    }

    /// Gives the session's lineage this base. `None` if that has been given up meanwhile.
    ///
    /// A lineage never changes its base. So a session that has another keeps it if it has a head or a salvage, and
    /// otherwise moves to a new lineage.
    pub async fn link_base(&self, lease: &Lease, base: LineageId) -> Result<Option<Linked>, DbError> {
        let (mut tx, session_id) = (self.begin_fenced(lease).await?, lease.session_id);
        let select = "SELECT lineage_id, base_id, damage, (head IS NOT NULL
                          OR EXISTS (SELECT 1 FROM salvages WHERE session_id = $1 AND NOT expired)) AS has_work
                      FROM sessions JOIN lineages ON lineages.id = lineage_id WHERE sessions.id = $1";
        let found = one(tx.run(sql!(select, session_id)).await?)?;
        let mut linked = Linked { lineage: found.get("lineage_id")?, damage: found.get("damage")?, base };
        match found.get::<Option<LineageId>>("base_id")? {
            Some(own) if own == base || found.get("has_work")? => return Ok(Some(Linked { base: own, ..linked })),
            Some(_) => {
                tx.touch_lineage(linked.lineage).await?;
                (linked.lineage, linked.damage) = (tx.create_lineage().await?, DamageCount(0));
                tx.run(sql!("DELETE FROM checkpoints WHERE session_id = $1", session_id)).await?;
                let update = "UPDATE sessions SET lineage_id = $2, damage_seen = 0 WHERE id = $1";
                tx.run(sql!(update, session_id, linked.lineage)).await?;
            }
            None => {}
        }
        tx.run(sql!("UPDATE lineages SET base_id = $2 WHERE id = $1", linked.lineage, base)).await?;
        let hold = "UPDATE builds SET used_at = {now} WHERE lineage_id = $1 AND is_kept RETURNING number";
        if tx.run(sql!(hold, base)).await?.is_empty() {
            return Ok(None);
        }
        tx.commit().await.map(|()| Some(linked))
    }

    /// Leaves the data of a build that has ended to the collector, unless a lineage links to it. Returns whether it did.
    pub async fn release_build(&self, build: &Build) -> Result<bool, DbError> {
        let mut tx = self.begin().await?;
        tx.touch_lineage(build.lineage).await?;
        tx.run(sql!("UPDATE builds SET is_kept = FALSE WHERE run_id = $1", build.run.id)).await?;
        if !tx.run(sql!("SELECT id FROM lineages WHERE base_id = $1 LIMIT 1", build.lineage)).await?.is_empty() {
            return Ok(false);
        }
        tx.run(sql!("UPDATE checkpoints SET expired = TRUE WHERE session_id = $1", build.run.session_id)).await?;
        tx.commit().await.map(|()| true)
    }

    /// Deletes a released build, and leaves its session and its log to `purge_removed_sessions`.
    pub async fn forget_build(&self, build: &Build) -> Result<(), DbError> {
        let mut tx = self.begin().await?;
        tx.hide_session(build.run.session_id).await?;
        tx.run(sql!("DELETE FROM builds WHERE run_id = $1", build.run.id)).await?;
        tx.commit().await
    }
}

fn build(row: &Row) -> Result<Build, DbError> {
    let revision = Revision { url: row.get("url")?, branch: row.get("branch")?, commit: row.get("commit_id")? };
    Ok(Build {
        agent: row.name("agent")?,
        number: row.get("number")?,
        run: stored::run(row)?,
        lineage: row.get("lineage_id")?,
        source: BuildSource { recipe: row.get("recipe")?, revision, scope: row.get("scope")? },
        files: row.get("files")?,
        cause: row.get("cause")?,
        is_kept: row.get("is_kept")?,
        is_damaged: row.count("damage")? > 0,
        age: time::duration(row.get("age")?),
        unused_for: time::duration(row.get("unused_for")?),
    })
}
