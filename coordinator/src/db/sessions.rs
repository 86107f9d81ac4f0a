//! Sessions, and the changes to them that are not turns.

use cairn_shared::proto::v1;
use cairn_shared::{Failure, Reason};

use super::checkpoints::checkpoint;
use super::{Database, NewCheckpoint, Row, StoredCheckpoint, Tx, each, new_id, one, sql};
use crate::name::Name;
use crate::time::timestamp;

const SELECT_SESSIONS: &str = "
    SELECT s.id, s.owner, s.name, s.agent, s.lineage_id, s.generation, s.created_at, s.updated_at,
        c.session_id, c.turn, c.parent_turn, c.expired, c.digest, c.manifest, c.summary,
        (SELECT state FROM sandboxes WHERE session_id = s.id) AS sandbox,
        (SELECT id FROM sandboxes WHERE session_id = s.id AND state = 'warm') AS warm_sandbox
    FROM sessions s LEFT JOIN checkpoints c ON c.session_id = s.id AND c.turn = s.head";

#[derive(Clone, Debug)]
pub struct StoredSession {
    pub id: i64,
    pub name: Name,
    pub agent: Name,
    pub lineage: i64,
    pub head: Option<StoredCheckpoint>,
    pub warm_sandbox: Option<String>,
    /// Without the count of unfinished runs, which only [`Database::count_unfinished`] pays for.
    pub summary: v1::Session,
}

/// A session that starts with a checkpoint: an import or a fork. Its name is the manifest's.
pub struct NewSession<'a> {
    pub owner: &'a Name,
    pub agent: &'a Name,
    pub parent: Option<&'a StoredCheckpoint>,
    pub checkpoint: NewCheckpoint<'a>,
}

impl Database {
    pub async fn session(&self, owner: &Name, name: &Name) -> Result<StoredSession, Failure> {
        self.find_session(owner, name).await?.ok_or_else(|| not_found(name))
    }

    pub async fn find_session(&self, owner: &Name, name: &Name) -> Result<Option<StoredSession>, Failure> {
        let select = format!("{SELECT_SESSIONS} WHERE s.owner = $1 AND s.name = $2");
        self.read(sql!(select, owner, name)).await?.first().map(session).transpose()
    }

    pub async fn sessions(&self, owner: &Name, after: &str, limit: usize) -> Result<Vec<StoredSession>, Failure> {
        let select = format!("{SELECT_SESSIONS} WHERE s.owner = $1 AND s.name > $2 ORDER BY s.name LIMIT $3");
        each(&self.read(sql!(select, owner, after, limit)).await?, session)
    }

    /// Fills in how many unfinished runs each session has.
    pub async fn count_unfinished(&self, sessions: &mut [StoredSession]) -> Result<(), Failure> {
        let ids: Vec<_> = sessions.iter().map(|session| session.id).collect();
        if ids.is_empty() {
            return Ok(());
        }
        let mut query = sql!(
            "SELECT session_id, COUNT(*) AS runs FROM runs WHERE state IN ('queued', 'running') AND session_id IN "
        );
        query.push_list(&ids);
        query.text += " GROUP BY session_id";
        for row in self.read(query).await? {
            let id: i64 = row.get("session_id")?;
            if let Some(session) = sessions.iter_mut().find(|session| session.id == id) {
                session.summary.unfinished_runs = i32::try_from(row.count("runs")?).unwrap_or(i32::MAX);
            }
        }
        Ok(())
    }

    /// Fails early, before an import's data is sent. `create_session` decides.
    pub async fn require_new_session(&self, owner: &Name, name: &Name) -> Result<(), Failure> {
        self.find_session(owner, name).await?.map_or(Ok(()), |_| Err(exists(name)))
    }

    pub async fn create_session(&self, new: &NewSession<'_>) -> Result<StoredSession, Failure> {
        let (id, name) = (new_id(), Name::parse("sessions", &new.checkpoint.manifest.session)?);
        let mut tx = self.begin().await?;
        if tx.hold_packs(new.checkpoint.pin).await?.is_none() {
            return Err(Reason::DatabaseUnavailable.because("this replica lost its hold on the data; try again"));
        }
        let insert = "INSERT INTO sessions (id, owner, name, agent, lineage_id, head, created_at, updated_at)
                      VALUES ($1, $2, $3, $4, $5, 0, {now}, {now}) ON CONFLICT DO NOTHING RETURNING id";
        if tx.run(sql!(insert, id, new.owner, &name, new.agent, new.checkpoint.pin.lineage)).await?.is_empty() {
            return Err(exists(&name));
        }
        tx.insert_checkpoint(id, 0, new.parent, &new.checkpoint).await?;
        tx.commit_and_show(id).await
    }

    pub async fn stop_session(&self, owner: &Name, name: &Name) -> Result<StoredSession, Failure> {
        let mut tx = self.begin().await?;
        let id = tx.lock_session(owner, name).await?;
        tx.require_idle(id, name).await?;
        tx.retire_sandbox_of(id).await?;
        tx.commit_and_show(id).await
    }

    pub async fn rewind(&self, target: &StoredCheckpoint) -> Result<StoredSession, Failure> {
        let (id, name) = (target.session_id, &target.session);
        let mut tx = self.begin().await?;
        tx.lock_session(&target.owner, name).await?;
        tx.require_idle(id, name).await?;
        tx.checkpoint_at(id, target.turn).await?.ok_or_else(|| not_found(name))?.require_kept()?;
        tx.run(sql!("UPDATE sessions SET head = $2, updated_at = {now} WHERE id = $1", id, target.turn)).await?;
        tx.retire_sandbox_of(id).await?;
        tx.commit_and_show(id).await
    }
}

impl Tx {
    pub(super) async fn session(&mut self, id: i64) -> Result<StoredSession, Failure> {
        session(&one(self.run(sql!(format!("{SELECT_SESSIONS} WHERE s.id = $1"), id)).await?)?)
    }

    pub(super) async fn lock_session(&mut self, owner: &Name, name: &Name) -> Result<i64, Failure> {
        let rows = self.run(sql!("SELECT id FROM sessions WHERE owner = $1 AND name = $2 {lock}", owner, name)).await?;
        rows.first().ok_or_else(|| not_found(name))?.get("id")
    }

    async fn require_idle(&mut self, id: i64, name: &Name) -> Result<(), Failure> {
        let select = "SELECT name FROM runs WHERE session_id = $1 AND state IN ('queued', 'running')
                      ORDER BY position LIMIT 1";
        let Some(run) = self.run(sql!(select, id)).await?.pop() else { return Ok(()) };
        let run = run.name("name")?;
        Err(Reason::SessionBusy
            .because(format!("session {name} has an unfinished run; wait for it, or `cairn cancel {run}`")))
    }

    async fn commit_and_show(mut self, id: i64) -> Result<StoredSession, Failure> {
        let session = self.session(id).await?;
        self.commit().await?;
        Ok(session)
    }
}

fn not_found(name: &Name) -> Failure {
    Reason::SessionNotFound.because(format!("there is no session {name}; see `cairn sessions`"))
}

fn exists(name: &Name) -> Failure {
    Reason::SessionExists.because(format!("session {name} already exists; choose another name, or remove it"))
}

fn session(row: &Row) -> Result<StoredSession, Failure> {
    let (name, agent) = (row.name("name")?, row.name("agent")?);
    let head = row.get::<Option<i64>>("turn")?.map(|_| checkpoint(row)).transpose()?;
    let shown = head.as_ref().map(|head| head.summary.clone()).unwrap_or_default();
    let sandbox_state = match row.get::<Option<String>>("sandbox")?.as_deref() {
        None => v1::SandboxState::None,
        Some("warm") => v1::SandboxState::Warm,
        Some(_) => v1::SandboxState::Active,
    };
    let summary = v1::Session {
        name: format!("sessions/{name}"),
        agent: format!("agents/{agent}"),
        harness: shown.harness,
        head: shown.name,
        generation: row.get("generation")?,
        sandbox_state: sandbox_state.into(),
        unfinished_runs: 0,
        repository: shown.repository,
        create_time: Some(timestamp(row.get("created_at")?)),
        update_time: Some(timestamp(row.get("updated_at")?)),
    };
    Ok(StoredSession {
        id: row.get("id")?,
        name,
        agent,
        lineage: row.get("lineage_id")?,
        head,
        warm_sandbox: row.get("warm_sandbox")?,
        summary,
    })
}
