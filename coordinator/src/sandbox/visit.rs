//! The throwaway sandboxes of visits.

use std::sync::Arc;

use super::{Plan, Registration, Sandboxes, SupervisorConnection};
use crate::db::{Database, failpoint, retry_while_down};
use crate::sandbox::SandboxError;

/// Dropping it retires the sandbox. If the replica dies first, another does that.
pub struct VisitSandbox {
    pub connection: Arc<SupervisorConnection>,
    _row: RecordedVisit,
}

struct RecordedVisit {
    db: Database,
    id: String,
}

impl Sandboxes {
    pub async fn create_for_visit(&self, plan: &Plan<'_>) -> Result<VisitSandbox, SandboxError> {
        let registration = Registration::new(plan)?;
        let row = RecordedVisit { db: self.db.clone(), id: registration.address.id.clone() };
        self.db.record_visit(&registration.record(plan)).await?;
        failpoint::hit("after_record_visit").await?;
        Ok(VisitSandbox { connection: self.start(registration, plan).await?, _row: row })
    }
}

impl Drop for RecordedVisit {
    fn drop(&mut self) {
        let (db, id) = (self.db.clone(), std::mem::take(&mut self.id));
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { retry_while_down(|| db.retire_visit(&id)).await.is_ok() });
        }
    }
}
