//! What a session has pushed, and which of its reviewers' comments it has been given.
//!
//! A commit is recorded before it is pushed. So after a crash the branch is either where it was or at a recorded commit,
//! and a commit that has no record was pushed by somebody else.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::json;

use super::{Action, Database, Query, each, sql};
use crate::db::DbError;
use crate::model::{Checkpoint, Name, SessionId, TurnNumber, WebhookEvent};

/// How many of a branch's publications are read. An older one counts as somebody else's.
const REMEMBERED: u64 = 200;

#[derive(Clone, Debug)]
pub struct Publication {
    pub commit: String,
    /// The newest commit in its history that somebody else had put on the branch. Empty if there is none.
    pub foreign_commit: String,
    /// The turn that it was made from. `None` for a salvage.
    pub turn: Option<TurnNumber>,
}

impl Database {
    /// Newest first.
    pub async fn publications(&self, session: SessionId, branch: &str) -> Result<Vec<Publication>, DbError> {
        let select = "SELECT commit_id, foreign_commit, turn FROM publications WHERE session_id = $1 AND branch = $2
                      ORDER BY created_at DESC LIMIT $3";
        each(&self.read(sql!(select, session, branch, REMEMBERED)).await?, |row| {
            Ok(Publication {
                commit: row.get("commit_id")?,
                foreign_commit: row.get("foreign_commit")?,
                turn: row.get("turn")?,
            })
        })
    }

    pub async fn last_published_branch(&self, session: SessionId) -> Result<Option<String>, DbError> {
        let select = "SELECT branch FROM publications WHERE session_id = $1 ORDER BY created_at DESC LIMIT 1";
        self.read(sql!(select, session)).await?.first().map(|row| row.get("branch")).transpose()
    }

    pub async fn record_publication(&self, of: &Checkpoint, branch: &str, new: &Publication) -> Result<(), DbError> {
        let upsert = "INSERT INTO publications (session_id, branch, commit_id, foreign_commit, turn, created_at)
                      VALUES ($1, $2, $3, $4, $5, {now}) ON CONFLICT (session_id, branch, commit_id)
                      DO UPDATE SET foreign_commit = excluded.foreign_commit, turn = excluded.turn, created_at = {now}";
        let mut tx = self.begin().await?;
        tx.keep_session(of.session_id).await?;
        tx.run(sql!(upsert, of.session_id, branch, &*new.commit, &*new.foreign_commit, new.turn)).await?;
        let detail = format!("{} to {branch}", new.commit);
        tx.audit(Action::SessionPush, Some(&of.owner), &of.summary.name.to_string(), &detail).await?;
        tx.commit().await
    }

    /// Records that the host has taken a push, and tells the webhooks.
    pub async fn finish_publishing(
        &self,
        of: &Checkpoint,
        (branch, commit): (&str, &str),
        pull_request_url: Option<&str>,
    ) -> Result<(), DbError> {
        let (name, mut tx) = (&of.summary.name, self.begin().await?);
        let detail =
            format!("{commit} is on {branch}{}", pull_request_url.map(|url| format!(", in {url}")).unwrap_or_default());
        tx.audit(Action::SessionPublish, Some(&of.owner), &name.to_string(), &detail.replace(char::is_control, " "))
            .await?;
        let data = json!({
            "owner": of.owner.as_str(),
            "author": self.author(&of.owner).as_str(),
            "session": name.session.within("sessions"),
            "checkpoint": name.to_string(),
            "repository_url": of.manifest.repository.as_ref().map(|revision| &revision.url),
            "branch": branch,
            "commit": commit,
            "pull_request_url": pull_request_url,
        });
        tx.queue_deliveries(WebhookEvent::SessionPublished, [Some(&of.owner), self.guest()], data).await?;
        tx.commit().await
    }

    /// Whether `turn` is `earlier`, or was made from it.
    pub async fn continues(&self, session: SessionId, turn: TurnNumber, earlier: TurnNumber) -> Result<bool, DbError> {
        let select = "WITH RECURSIVE line (turn) AS (
                          SELECT turn FROM checkpoints WHERE session_id = $1 AND turn = $2
                          UNION SELECT c.parent_turn FROM checkpoints c JOIN line ON c.turn = line.turn
                          WHERE c.session_id = $1 AND c.parent_turn >= $3)
                      SELECT turn FROM line WHERE turn = $3";
        Ok(!self.read(sql!(select, session, turn, earlier)).await?.is_empty())
    }

    /// Takes or renews the right to open the session's pull requests, or with no time gives it up. Returns false if
    /// another holder has it.
    pub async fn lock_pull_requests(&self, session: SessionId, holder: &Name, time: Duration) -> Result<bool, DbError> {
        let upsert = "INSERT INTO pull_request_locks (session_id, holder, expires_at) VALUES ($1, $2, {now} + $3)
                      ON CONFLICT (session_id) DO UPDATE SET holder = excluded.holder, expires_at = excluded.expires_at
                      WHERE pull_request_locks.holder = $2 OR pull_request_locks.expires_at <= {now} RETURNING holder";
        let mut tx = self.begin().await?;
        tx.keep_session(session).await?;
        let is_held = !tx.run(sql!(upsert, session, holder, time)).await?.is_empty();
        tx.commit().await.map(|()| is_held)
    }

    /// The review items in the prompts of runs that have completed, or still may.
    pub async fn addressed_items(&self, owner: &Name, session: SessionId) -> Result<HashSet<String>, DbError> {
        let select = "SELECT item FROM review_items i JOIN runs r ON r.owner = $1 AND r.name = i.run_name
                      WHERE i.session_id = $2 AND r.session_id = $2 AND r.state NOT IN ('failed', 'cancelled')";
        self.read(sql!(select, owner, session)).await?.iter().map(|row| row.get("item")).collect()
    }

    /// Call it before the run is submitted. The items count only once the run exists.
    pub async fn record_review_items(&self, session: SessionId, run: &Name, items: &[&str]) -> Result<(), DbError> {
        let rows = items.iter().map(|item| [session.into(), (*item).into(), run.into()]).collect();
        let mut tx = self.begin().await?;
        tx.keep_session(session).await?;
        for mut insert in Query::inserts("INSERT INTO review_items (session_id, item, run_name) VALUES ", rows) {
            insert.text += " ON CONFLICT DO NOTHING";
            tx.run(insert).await?;
        }
        tx.commit().await
    }
}
