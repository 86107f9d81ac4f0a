//! Finds and removes the sessions that have been idle for too long.

use std::collections::HashSet;
use std::time::Duration;

use super::sessions::{SELECT_SESSIONS, session};
use super::{Action, Database, each, sql, stored};
use crate::db::DbError;
use crate::model::{Name, ScheduleId, Session, SessionId};
use crate::support::units::Span;

const PAGE: usize = 256;
const SCHEDULES_PER_READ: usize = 16;
/// It has no unfinished run, has not changed for `$1`, and is not one of Cairn's own, whose owners begin with a dash.
const IS_IDLE: &str = "s.due_at IS NULL AND s.updated_at < (SELECT {now} - $1) AND s.owner NOT LIKE '-%'";

impl Database {
    /// A page of idle sessions, by id.
    pub async fn idle_sessions(&self, idle_for: Duration, after: SessionId) -> Result<Vec<Session>, DbError> {
        let select = format!("{SELECT_SESSIONS} WHERE {IS_IDLE} AND s.id > $2 ORDER BY s.id LIMIT $3");
        each(&self.read(sql!(select, idle_for, after, PAGE)).await?, session)
    }

    /// The owners and the names of the sessions that enabled schedules submit to.
    pub async fn scheduled_sessions(&self) -> Result<HashSet<(Name, Name)>, DbError> {
        let select = format!("SELECT {} FROM schedules WHERE id > $1 ORDER BY id LIMIT $2", super::schedules::COLUMNS);
        let (mut sessions, mut after) = (HashSet::new(), ScheduleId::default());
        loop {
            let page = each(&self.read(sql!(select.clone(), after, SCHEDULES_PER_READ)).await?, stored::schedule)?;
            let Some(last) = page.last() else { return Ok(sessions) };
            after = last.id;
            let enabled = page.into_iter().filter(|schedule| !schedule.definition.is_disabled);
            sessions.extend(enabled.filter_map(|schedule| Some((schedule.owner, schedule.definition.session?))));
        }
    }

    /// Removes a session as `remove_session` does, if it is still idle. Returns whether it did.
    pub async fn expire_session(&self, session: &Session, idle_for: Duration) -> Result<bool, DbError> {
        let mut tx = self.begin().await?;
        let lock = format!("SELECT id FROM sessions s WHERE {IS_IDLE} AND id = $2 {{lock}}");
        if tx.run(sql!(lock, idle_for, session.id)).await?.is_empty() {
            return Ok(false);
        }
        tx.hide_session(session.id).await?;
        let detail = format!("idle for more than {}", Span(idle_for));
        tx.audit(Action::SessionExpire, Some(&session.owner), &session.name.within("sessions"), &detail).await?;
        tx.commit().await.map(|()| true)
    }
}
