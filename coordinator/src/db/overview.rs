//! Finds sessions by what is happening in them, for a person's list.

use std::collections::{HashMap, HashSet};

use super::search::SearchKey;
use super::sessions::{SELECT_SESSIONS, session};
use super::{Database, FoundRun, Scope, each, sql, stored};
use crate::db::DbError;
use crate::model::{LineageId, Session, SessionId};

/// Sorts sessions by when they were updated. The constant puts those with an unfinished run after any real time.
const RANK: &str = "updated_at + CASE WHEN due_at IS NULL THEN 0 ELSE 1000000000000000 END";

pub struct FoundSession {
    pub key: SearchKey,
    pub session: Session,
    pub is_published: bool,
}

impl Database {
    /// A page of the sessions that have `text` in their name or title, by falling rank.
    pub async fn search_sessions(
        &self,
        Scope { owner, guest, host }: &Scope,
        (text, lineage): (&str, Option<LineageId>),
        (rank, id): SearchKey,
        limit: usize,
    ) -> Result<Vec<FoundSession>, DbError> {
        let matches = format!(
            r"SELECT id AS found, {RANK} AS rank FROM (
                  SELECT id, name, lineage_id, updated_at, due_at FROM sessions WHERE owner = $1
                  UNION ALL SELECT id, name, lineage_id, updated_at, due_at FROM shares JOIN sessions ON id = session_id
                      WHERE guest = $2 AND $3 IN ('', owner)) AS visible
              WHERE ({RANK}, id) < ($4, $5) AND $6 IN (0, lineage_id) AND ($7 = '%%' OR LOWER(name) LIKE LOWER($7) ESCAPE '\'
                  OR (SELECT LOWER(title) FROM session_titles WHERE session_id = id) LIKE LOWER($7) ESCAPE '\')
              ORDER BY rank DESC, id DESC LIMIT $8"
        );
        let select = format!(
            "SELECT described.*, rank, EXISTS (SELECT 1 FROM publications p
                 WHERE p.session_id = found AND p.turn = described.turn) AS is_published
             FROM ({matches}) AS page JOIN ({SELECT_SESSIONS}) AS described ON described.id = found
             ORDER BY rank DESC, found DESC"
        );
        let pattern = format!("%{}%", text.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_"));
        let query = sql!(
            select,
            owner.as_ref(),
            guest.as_ref(),
            host.as_ref(),
            rank,
            id,
            lineage.map_or(0, |it| it.0),
            &*pattern,
            limit
        );
        each(&self.read(query).await?, |row| {
            Ok(FoundSession {
                key: (row.get("rank")?, row.get("id")?),
                session: session(row)?,
                is_published: row.get("is_published")?,
            })
        })
    }

    /// Those of the sessions in which one of the last 10 turns has changed files since the last publish.
    pub async fn with_unpublished_changes(&self, sessions: &[SessionId]) -> Result<HashSet<SessionId>, DbError> {
        if sessions.is_empty() {
            return Ok(HashSet::new());
        }
        let mut query = sql!(
            "SELECT s.id, c.expired, c.summary FROM sessions s
             JOIN checkpoints c ON c.session_id = s.id AND c.turn BETWEEN s.head - 9 AND s.head
             WHERE c.turn > (SELECT COALESCE(MAX(turn), 0) FROM publications WHERE session_id = s.id AND turn <= s.head)
                 AND s.id IN "
        );
        query.push_list(sessions);
        let changes = |row: &_| Ok((stored::checkpoint(row)?.changed_files > 0).then_some(row.get("id")?));
        Ok(each(&self.read(query).await?, changes)?.into_iter().flatten().collect())
    }

    /// The oldest unfinished run of each session, or else its latest.
    pub async fn current_runs(
        &self,
        sessions: &[SessionId],
        running_limit: Option<u32>,
    ) -> Result<HashMap<SessionId, FoundRun>, DbError> {
        if sessions.is_empty() {
            return Ok(HashMap::new());
        }
        let mut query = sql!(
            "SELECT 0 AS at, 0 AS size, COALESCE(
                 (SELECT id FROM runs WHERE session_id = s.id AND state IN ('queued', 'running') ORDER BY position LIMIT 1),
                 (SELECT id FROM runs WHERE session_id = s.id ORDER BY position DESC LIMIT 1)) AS found
             FROM sessions s WHERE s.id IN "
        );
        query.push_list(sessions);
        let found = self.describe_runs(query, 1, running_limit).await?;
        Ok(found.into_iter().map(|found| (found.run.session_id, found)).collect())
    }
}
