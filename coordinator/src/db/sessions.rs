//! Sessions, and the changes to them that are not turns.

use std::collections::HashMap;

use super::checkpoints::checkpoint;
use super::{Action, Database, NewCheckpoint, Row, Scope, Tx, each, new_id, one, sql};
use crate::db::{DbError, DbErrorKind};
use crate::model::{Checkpoint, CheckpointSummary, DamageCount, Name, Session, SessionId, SessionSandbox, TurnNumber};
use crate::support::error::ErrorKind;
use crate::support::time;

pub(super) const SELECT_SESSIONS: &str = "
    SELECT s.id, s.owner, s.name, s.agent, s.lineage_id, s.generation, s.created_at, s.updated_at,
        c.session_id, c.turn, c.parent_turn, c.expired, c.digest, c.manifest, c.summary,
        (SELECT state FROM sandboxes WHERE session_id = s.id) AS sandbox,
        (SELECT id FROM sandboxes WHERE session_id = s.id AND state = 'warm') AS warm_sandbox,
        COALESCE((SELECT title FROM session_titles WHERE session_id = s.id), '') AS title
    FROM sessions s LEFT JOIN checkpoints c ON c.session_id = s.id AND c.turn = s.head";

/// A session that starts with a checkpoint: an import or a fork. Its name is the manifest's.
pub struct NewSession<'a> {
    pub owner: &'a Name,
    pub agent: &'a Name,
    pub parent: Option<&'a Checkpoint>,
    pub checkpoint: NewCheckpoint<'a>,
    /// Whether it is a git checkout, and so is kept as the session's start.
    pub is_checkout: bool,
}

impl Database {
    pub async fn session(&self, owner: &Name, name: &Name) -> Result<Session, DbError> {
        self.find_session(owner, name).await?.ok_or_else(|| not_found(name))
    }

    pub async fn find_session(&self, owner: &Name, name: &Name) -> Result<Option<Session>, DbError> {
        let select = format!("{SELECT_SESSIONS} WHERE s.owner = $1 AND s.name = $2");
        self.read(sql!(select, owner, name)).await?.first().map(session).transpose()
    }

    /// A page of sessions by name, with the scope owner's before shared ones of the same name. `after` is a name, and
    /// its owner if it is a shared one.
    pub async fn sessions(&self, scope: &Scope, after: (&str, &str), limit: usize) -> Result<Vec<Session>, DbError> {
        let select = format!(
            "{SELECT_SESSIONS} WHERE s.id IN (
                 SELECT id FROM (SELECT id FROM sessions WHERE owner = $1 AND name > $4 ORDER BY name LIMIT $6) AS own
                 UNION ALL SELECT id FROM (
                     SELECT id FROM shares JOIN sessions ON id = session_id
                     WHERE guest = $2 AND $3 IN ('', owner) AND (name, owner) > ($4, $5) ORDER BY name, owner LIMIT $6
                 ) AS shared)
             ORDER BY s.name, s.owner <> $1, s.owner LIMIT $6"
        );
        let Scope { owner, guest, host } = scope;
        let query = sql!(select, owner.as_ref(), guest.as_ref(), host.as_ref(), after.0, after.1, limit);
        each(&self.read(query).await?, session)
    }

    pub async fn set_title(&self, owner: &Name, name: &Name, title: &str) -> Result<Session, DbError> {
        let mut tx = self.begin().await?;
        let id = tx.lock_session(owner, name).await?;
        let upsert = "INSERT INTO session_titles (session_id, title) VALUES ($1, $2)
                      ON CONFLICT (session_id) DO UPDATE SET title = excluded.title";
        tx.run(sql!(upsert, id, title)).await?;
        tx.commit_returning_session(id).await
    }

    /// How many runs of each session are queued or running. A session with none is left out.
    pub async fn count_unfinished(&self, sessions: &[Session]) -> Result<HashMap<SessionId, u64>, DbError> {
        let ids: Vec<_> = sessions.iter().map(|session| session.id).collect();
        if ids.is_empty() {
            return Ok(HashMap::new());
        }
        let mut query = sql!(
            "SELECT session_id, COUNT(*) AS runs FROM runs WHERE state IN ('queued', 'running') AND session_id IN "
        );
        query.push_list(&ids);
        query.text += " GROUP BY session_id";
        self.read(query).await?.iter().map(|row| Ok((row.get("session_id")?, row.count("runs")?))).collect()
    }

    /// Fails if the name is taken, so that an import can be refused before its data is sent. This takes no lock, so
    /// `create_session` checks again.
    pub async fn require_new_session(&self, owner: &Name, name: &Name) -> Result<(), DbError> {
        self.find_session(owner, name).await?.map_or(Ok(()), |_| Err(exists(name)))
    }

    pub async fn create_session(&self, new: &NewSession<'_>) -> Result<Session, DbError> {
        let (id, name) = (new_id::<SessionId>(), Name::trusted(new.checkpoint.manifest.session.clone()));
        let mut tx = self.begin().await?;
        if tx.hold_packs(new.checkpoint.pin).await?.is_none() {
            return Err(DbErrorKind::Unavailable
                .because("the new session's data may have been garbage collected before it was committed; try again"));
        }
        let insert = "INSERT INTO sessions (id, owner, name, agent, lineage_id, head, created_at, updated_at)
                      VALUES ($1, $2, $3, $4, $5, 0, {now}, {now}) ON CONFLICT DO NOTHING RETURNING id";
        if tx.run(sql!(insert, id, new.owner, &name, new.agent, new.checkpoint.pin.lineage)).await?.is_empty() {
            return Err(exists(&name));
        }
        tx.insert_checkpoint(id, TurnNumber(0), new.parent, &new.checkpoint).await?;
        match new.parent {
            Some(source) => tx.inherit_start(id, source.session_id).await?,
            None if new.is_checkout => tx.keep_start(id).await?,
            None => {}
        }
        // A fork shares stored data with its source, so a guest's fork stays with the source's owner.
        if let Some((guest, source)) = self.guest().zip(new.parent) {
            tx.inherit_share(id, source, guest).await?;
            let detail = format!("with {guest}, who forked it from {}", source.summary.name.session);
            tx.audit(Action::SessionShare, Some(new.owner), &name.within("sessions"), &detail).await?;
        }
        tx.commit_returning_session(id).await
    }

    pub async fn stop_session(&self, owner: &Name, name: &Name) -> Result<Session, DbError> {
        let mut tx = self.begin().await?;
        let id = tx.lock_session(owner, name).await?;
        tx.require_idle(id, name).await?;
        tx.retire_sandbox_of(id).await?;
        tx.commit_returning_session(id).await
    }

    pub async fn rewind(&self, target: &Checkpoint) -> Result<Session, DbError> {
        let (id, name) = (target.session_id, &target.summary.name.session);
        let not_a_turn = || DbErrorKind::Unsuitable.because("a salvage is not one of the session's turns; recover it");
        let turn = target.turn().ok_or_else(not_a_turn)?;
        let mut tx = self.begin().await?;
        tx.lock_session(&target.owner, name).await?;
        tx.require_idle(id, name).await?;
        tx.checkpoint_at(id, turn).await?.ok_or_else(|| not_found(name))?.require_kept()?;
        tx.run(sql!("UPDATE sessions SET head = $2, updated_at = {now} WHERE id = $1", id, turn)).await?;
        tx.audit(Action::SessionRewind, Some(&target.owner), &name.within("sessions"), &format!("to turn {turn}"))
            .await?;
        tx.retire_sandbox_of(id).await?;
        tx.commit_returning_session(id).await
    }

    /// Commits a visit's files as the turn after `base`, which must still be the head. `None`, with nothing written, if
    /// the collector has dropped objects that the upload relied on.
    pub async fn keep_visit(
        &self,
        base: &Checkpoint,
        new: &NewCheckpoint<'_>,
        keep_checkpoints: u32,
    ) -> Result<Option<CheckpointSummary>, DbError> {
        let mut tx = self.begin().await?;
        tx.lock_idle_at(base, base.turn()).await?;
        if tx.hold_packs(new.pin).await?.is_none() {
            return Ok(None);
        }
        let turn = tx.advance_head(base.session_id, keep_checkpoints, None).await?;
        let kept = tx.insert_checkpoint(base.session_id, turn, Some(base), new).await?;
        tx.retire_sandbox_of(base.session_id).await?;
        tx.audit(Action::VisitKeep, Some(&base.owner), &kept.name.to_string(), "").await?;
        tx.commit().await.map(|()| Some(kept))
    }

    /// Fails as `keep_visit` would at this moment.
    pub async fn require_idle_at(&self, head: &Checkpoint) -> Result<(), DbError> {
        self.begin().await?.lock_idle_at(head, head.turn()).await
    }
}

impl Tx {
    /// Locks the session of `checkpoint`. Fails unless it has no unfinished run and its head is `expected`.
    pub(super) async fn lock_idle_at(
        &mut self,
        checkpoint: &Checkpoint,
        expected: Option<TurnNumber>,
    ) -> Result<(), DbError> {
        let (id, name) = (checkpoint.session_id, &checkpoint.summary.name.session);
        let select = "SELECT head FROM sessions WHERE id = $1 AND owner = $2 {lock}";
        let session = self.run(sql!(select, id, &checkpoint.owner)).await?.pop().ok_or_else(|| not_found(name))?;
        self.require_idle(id, name).await?;
        match session.get::<Option<TurnNumber>>("head")? {
            Some(head) if Some(head) != expected => Err(DbErrorKind::HeadMoved.because(format!(
                "session {name} is now at {name}@{head}, which {} does not build on; fork that to a new session instead",
                checkpoint.summary.name.short()
            ))),
            _ => Ok(()),
        }
    }

    /// Gives the session a new turn as its head, and expires the checkpoints that it no longer keeps. A run's commit
    /// also passes the lineage's damage count, as of its capture.
    pub(super) async fn advance_head(
        &mut self,
        id: SessionId,
        keep_checkpoints: u32,
        damage_seen: Option<DamageCount>,
    ) -> Result<TurnNumber, DbError> {
        let advance = "UPDATE sessions SET last_turn = last_turn + 1, head = last_turn + 1, updated_at = {now},
                       damage_seen = COALESCE($2, damage_seen) WHERE id = $1 RETURNING last_turn";
        let turn: TurnNumber = one(self.run(sql!(advance, id, damage_seen)).await?)?.get("last_turn")?;
        if let last_expired @ 0.. = turn.0 - i64::from(keep_checkpoints) {
            // The new head has the highest turn, so it never expires here.
            let expire = "UPDATE checkpoints SET expired = TRUE WHERE session_id = $1 AND NOT expired AND turn <= $2";
            self.run(sql!(expire, id, last_expired)).await?;
        }
        Ok(turn)
    }

    pub(super) async fn lock_session_by_id(&mut self, id: SessionId) -> Result<(), DbError> {
        self.run(sql!("SELECT id FROM sessions WHERE id = $1 {lock}", id)).await.map(drop)
    }

    /// Keeps the session's row until the transaction ends, so that new rows can refer to it.
    pub(super) async fn keep_session(&mut self, id: SessionId) -> Result<(), DbError> {
        if self.run(sql!("SELECT id FROM sessions WHERE id = $1 {keep}", id)).await?.is_empty() {
            return Err(DbErrorKind::SessionNotFound.because("the session was removed during the call"));
        }
        Ok(())
    }

    pub(super) async fn session(&mut self, id: SessionId) -> Result<Session, DbError> {
        session(&one(self.run(sql!(format!("{SELECT_SESSIONS} WHERE s.id = $1"), id)).await?)?)
    }

    pub(super) async fn lock_session(&mut self, owner: &Name, name: &Name) -> Result<SessionId, DbError> {
        let rows = self.run(sql!("SELECT id FROM sessions WHERE owner = $1 AND name = $2 {lock}", owner, name)).await?;
        rows.first().ok_or_else(|| not_found(name))?.get("id")
    }

    async fn require_idle(&mut self, id: SessionId, name: &Name) -> Result<(), DbError> {
        let select = "SELECT name FROM runs WHERE session_id = $1 AND state IN ('queued', 'running')
                      ORDER BY position LIMIT 1";
        let Some(run) = self.run(sql!(select, id)).await?.pop() else { return Ok(()) };
        let run = run.name("name")?;
        Err(DbErrorKind::SessionBusy
            .because(format!("session {name} has an unfinished run, {run}; wait for it, or cancel it")))
    }

    async fn commit_returning_session(mut self, id: SessionId) -> Result<Session, DbError> {
        let session = self.session(id).await?;
        self.commit().await?;
        Ok(session)
    }
}

pub(super) fn not_found(name: &Name) -> DbError {
    DbErrorKind::SessionNotFound.because(format!("there is no session {name}"))
}

fn exists(name: &Name) -> DbError {
    DbErrorKind::SessionExists.because(format!("session {name} already exists; choose another name, or remove it"))
}

pub(super) fn session(row: &Row) -> Result<Session, DbError> {
    let sandbox = match (row.get("warm_sandbox")?, row.get::<Option<String>>("sandbox")?) {
        (Some(id), _) => SessionSandbox::Warm { id },
        (None, Some(_)) => SessionSandbox::Active,
        (None, None) => SessionSandbox::None,
    };
    Ok(Session {
        id: row.get("id")?,
        owner: row.name("owner")?,
        name: row.name("name")?,
        title: row.get("title")?,
        agent: row.name("agent")?,
        lineage: row.get("lineage_id")?,
        head: row.get::<Option<TurnNumber>>("turn")?.map(|_| checkpoint(row)).transpose()?,
        generation: row.get("generation")?,
        sandbox,
        created_at: time::at(row.get("created_at")?),
        updated_at: time::at(row.get("updated_at")?),
    })
}
