//! Shares, which let a guest into another owner's session.

use std::collections::HashMap;

use super::{Action, Database, Signal, Tx, each, one, sql};
use crate::db::{DbError, DbErrorKind};
use crate::model::{Checkpoint, CheckpointRef, Name, SessionId, Share};
use crate::support::error::ErrorKind;

const MAX_SHARES: u64 = 100;

/// What a call names, from which its session can be found.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Session(&'a Name),
    Run(&'a Name),
    Request(&'a Name),
}

/// The sessions that a listing covers.
#[derive(Clone, Default)]
pub struct Scope {
    /// All of this owner's.
    pub owner: Option<Name>,
    /// Those that are shared with this guest: by anybody, or only by `host`.
    pub guest: Option<Name>,
    pub host: Option<Name>,
}

/// A session, as one of its guests knows it.
pub struct SharedSession {
    pub id: SessionId,
    pub owner: Name,
    pub name: Name,
    pub agent: Name,
    pub can_write: bool,
}

impl<'a> From<&'a CheckpointRef> for Subject<'a> {
    fn from(reference: &'a CheckpointRef) -> Self {
        match reference {
            CheckpointRef::Head(session) | CheckpointRef::Turn(session, _) => Self::Session(session),
            CheckpointRef::Run(run) | CheckpointRef::Salvage(run) => Self::Run(run),
        }
    }
}

impl Database {
    pub async fn share(&self, owner: &Name, name: &Name, share: &Share) -> Result<(), DbError> {
        let mut tx = self.begin().await?;
        let id = tx.lock_session(owner, name).await?;
        let Share { guest, can_write } = share;
        let upsert = "INSERT INTO shares (session_id, guest, can_write) VALUES ($1, $2, $3)
                      ON CONFLICT (session_id, guest) DO UPDATE SET can_write = excluded.can_write, source_id = NULL";
        tx.run(sql!(upsert, id, guest, *can_write)).await?;
        tx.run(sql!("UPDATE shares SET can_write = $3 WHERE source_id = $1 AND guest = $2", id, guest, *can_write))
            .await?;
        let detail = format!("with {guest}, to {}", if *can_write { "write" } else { "read" });
        tx.audit(Action::SessionShare, Some(owner), &name.within("sessions"), &detail).await?;
        let count = "SELECT COUNT(*) AS shares FROM shares WHERE session_id = $1";
        if one(tx.run(sql!(count, id)).await?)?.count("shares")? > MAX_SHARES {
            let message = format!("a session can be shared with at most {MAX_SHARES} owners; take a share back first");
            return Err(DbErrorKind::Unsuitable.because(message));
        }
        // It may have become read-only.
        tx.signal(Signal::Grants);
        tx.commit().await
    }

    pub async fn unshare(&self, owner: &Name, name: &Name, guest: &Name) -> Result<(), DbError> {
        let mut tx = self.begin().await?;
        let id = tx.lock_session(owner, name).await?;
        if tx
            .run(sql!("DELETE FROM shares WHERE session_id = $1 AND guest = $2 RETURNING guest", id, guest))
            .await?
            .is_empty()
        {
            return Err(DbErrorKind::ShareNotFound.because(format!("session {name} is not shared with {guest}")));
        }
        tx.run(sql!("DELETE FROM shares WHERE source_id = $1 AND guest = $2", id, guest)).await?;
        tx.audit(Action::SessionUnshare, Some(owner), &name.within("sessions"), &format!("from {guest}")).await?;
        tx.signal(Signal::Grants);
        tx.commit().await
    }

    /// A session that is not shared is left out.
    pub async fn shares_of(&self, sessions: &[SessionId]) -> Result<HashMap<SessionId, Vec<Share>>, DbError> {
        let mut shares = HashMap::<_, Vec<_>>::new();
        if !sessions.is_empty() {
            let mut query = sql!("SELECT session_id, guest, can_write FROM shares WHERE session_id IN ");
            query.push_list(sessions);
            query.text += " ORDER BY session_id, guest";
            for row in self.read(query).await? {
                let share = Share { guest: row.name("guest")?, can_write: row.get("can_write")? };
                shares.entry(row.get("session_id")?).or_default().push(share);
            }
        }
        Ok(shares)
    }

    pub async fn is_guest_of(&self, guest: &Name, owner: &Name) -> Result<bool, DbError> {
        let select = "SELECT guest FROM shares WHERE guest = $1
                      AND (SELECT owner FROM sessions WHERE id = session_id) = $2 LIMIT 1";
        Ok(!self.read(sql!(select, guest, owner)).await?.is_empty())
    }

    /// The first two of the guest's shared sessions that `subject` may mean. Without an `owner`, it means none of them if
    /// the guest has something of that name themselves.
    pub async fn shared_sessions(
        &self,
        guest: &Name,
        owner: Option<&Name>,
        subject: Subject<'_>,
    ) -> Result<Vec<SharedSession>, DbError> {
        let (name, is_meant, own) = match subject {
            Subject::Session(name) => (name, "s.name = $3", "sessions WHERE owner = $1 AND name = $3"),
            Subject::Run(name) => (
                name,
                "s.id = (SELECT session_id FROM runs WHERE runs.owner = s.owner AND runs.name = $3)",
                "runs WHERE owner = $1 AND name = $3",
            ),
            Subject::Request(name) => {
                (name, "s.id = (SELECT session_id FROM requests WHERE name = $3)", "runs WHERE FALSE")
            }
        };
        let select = format!(
            "SELECT s.id, s.owner, s.name, s.agent, h.can_write FROM shares h JOIN sessions s ON s.id = h.session_id
             WHERE h.guest = $1 AND {is_meant} AND (s.owner = $2 OR ($2 = '' AND NOT EXISTS (SELECT 1 FROM {own}))) LIMIT 2"
        );
        each(&self.read(sql!(select, guest, owner, name)).await?, |row| {
            Ok(SharedSession {
                id: row.get("id")?,
                owner: row.name("owner")?,
                name: row.name("name")?,
                agent: row.name("agent")?,
                can_write: row.get("can_write")?,
            })
        })
    }
}

impl Tx {
    /// Shares a guest's new fork with them, for as long as they have the share that it came from. The lock makes an
    /// `unshare` wait, so that it finds this fork too.
    pub(super) async fn inherit_share(
        &mut self,
        id: SessionId,
        source: &Checkpoint,
        guest: &Name,
    ) -> Result<(), DbError> {
        let select = "SELECT COALESCE(source_id, session_id) AS source_id FROM shares
                      WHERE session_id = $1 AND guest = $2 AND can_write {lock}";
        let share = self.run(sql!(select, source.session_id, guest)).await?.pop();
        let share = share.ok_or_else(|| super::sessions::not_found(&source.summary.name.session))?;
        let insert = "INSERT INTO shares (session_id, guest, can_write, source_id) VALUES ($1, $2, TRUE, $3)";
        self.run(sql!(insert, id, guest, share.get::<SessionId>("source_id")?)).await.map(drop)
    }

    /// Checks a guest's share again, with the session locked. It may have been taken back since the call began, or the
    /// session removed and its name used again.
    pub(super) async fn require_guests_share(&mut self, id: SessionId, name: &Name) -> Result<(), DbError> {
        let Some(guest) = self.db.guest().cloned() else { return Ok(()) };
        let select = "SELECT guest FROM shares WHERE session_id = $1 AND guest = $2 AND can_write";
        self.run(sql!(select, id, &guest)).await?.first().map(drop).ok_or_else(|| super::sessions::not_found(name))
    }
}
