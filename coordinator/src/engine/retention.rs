//! Removes what `[retention]` no longer keeps.

use std::collections::HashSet;
use std::time::Duration;

use crate::db::{Database, DbError};
use crate::engine::Coordinator;
use crate::model::{Name, Session, SessionId};

/// Goes through the sessions that have been idle for some time. One that an enabled schedule uses is spared.
pub struct IdleSessions<'a> {
    db: &'a Database,
    idle_for: Duration,
    scheduled: HashSet<(Name, Name)>,
    page: std::vec::IntoIter<Session>,
    after: SessionId,
}

pub async fn apply(coordinator: &Coordinator) -> Result<(), DbError> {
    let (db, config) = (&coordinator.db, coordinator.config());
    db.expire_audit_records(config.retention.audit.0).await?;
    db.expire_deliveries(config.retention.deliveries.0).await?;
    db.expire_sign_ins().await?;
    let Some(idle_for) = config.retention.sessions else { return Ok(()) };
    let mut idle = IdleSessions::new(db, idle_for.0).await?;
    while idle.remove_next().await?.is_some() {}
    Ok(())
}

impl<'a> IdleSessions<'a> {
    pub async fn new(db: &'a Database, idle_for: Duration) -> Result<Self, DbError> {
        Ok(Self {
            db,
            idle_for,
            scheduled: db.scheduled_sessions().await?,
            page: Default::default(),
            after: SessionId(0),
        })
    }

    pub async fn next(&mut self) -> Result<Option<Session>, DbError> {
        loop {
            if self.page.len() == 0 {
                self.page = self.db.idle_sessions(self.idle_for, self.after).await?.into_iter();
            }
            let Some(session) = self.page.next() else { return Ok(None) };
            self.after = session.id;
            if !self.scheduled.contains(&(session.owner.clone(), session.name.clone())) {
                return Ok(Some(session));
            }
        }
    }

    /// Removes the next one that is still idle, and returns it.
    pub async fn remove_next(&mut self) -> Result<Option<Session>, DbError> {
        while let Some(session) = self.next().await? {
            if self.db.expire_session(&session, self.idle_for).await? {
                tracing::info!(owner = %session.owner, session = %session.name, "removed an idle session");
                self.db.purge_session(session.id).await?;
                return Ok(Some(session));
            }
        }
        Ok(None)
    }
}
