//! Counts the replicas that died while working on each run. `engine::turn::trial` uses the counts to find and fail a
//! run that causes crashes, and explains what a *trial* is.

use super::{Database, Lease, Tx, one, sql};
use crate::db::DbError;

#[derive(Clone, Copy, Debug, Default)]
pub struct Crashes {
    pub in_all: u64,
    /// Those that happened while the run was on trial.
    pub on_trial: u64,
}

impl Database {
    pub async fn set_on_trial(&self, lease: &Lease, is_on_trial: bool) -> Result<(), DbError> {
        let mut tx = self.begin_fenced(lease).await?;
        tx.run(sql!("UPDATE takeovers SET is_on_trial = $2 WHERE run_id = $1", lease.run_id, is_on_trial)).await?;
        tx.commit().await
    }
}

impl Tx {
    /// Records that this lease ends because its holder chose to end it.
    pub(super) async fn record_release(&mut self, lease: &Lease) -> Result<(), DbError> {
        let upsert = "INSERT INTO takeovers (run_id, released_epoch) VALUES ($1, $2)
                      ON CONFLICT (run_id) DO UPDATE SET released_epoch = $2, is_on_trial = FALSE";
        self.run(sql!(upsert, lease.run_id, lease.epoch)).await.map(drop)
    }

    /// Records that a run which had a lease before has a new one. That counts as a crash of the last holder, unless it
    /// released its lease or the caller says that it `is_excused`, as after an outage of the database.
    pub(super) async fn record_takeover(&mut self, lease: &Lease, is_excused: bool) -> Result<Crashes, DbError> {
        // If the last lease was released, its epoch is this one's minus 2: one rise for the release, one for acquiring.
        let upsert = "
            INSERT INTO takeovers (run_id, crashes) VALUES ($1, $3) ON CONFLICT (run_id) DO UPDATE SET
                crashes = takeovers.crashes + CASE WHEN takeovers.released_epoch = $2 AND $2 > 0 THEN 0 ELSE $3 END,
                trial_crashes = takeovers.trial_crashes + CASE WHEN takeovers.is_on_trial THEN $3 ELSE 0 END,
                is_on_trial = FALSE
            RETURNING crashes, trial_crashes";
        let row = one(self.run(sql!(upsert, lease.run_id, lease.epoch.0 - 2, i64::from(!is_excused))).await?)?;
        Ok(Crashes { in_all: row.count("crashes")?, on_trial: row.count("trial_crashes")? })
    }
}
