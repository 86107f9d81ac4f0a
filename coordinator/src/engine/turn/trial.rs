//! Stops a run that keeps crashing replicas, without blaming the runs that were beside it.
//!
//! A crash counts against every run that the replica had, since nobody knows which one caused it. A run that has seen
//! two is a suspect. Suspects resume one at a time, and each is *on trial* for its first seconds, which is when a
//! takeover replays whatever caused the crash. A run fails once two replicas have died during its trials.
//!
//! A run that had been waiting for an answer for as long as a trial lasts is not counted, since it may wait for a day. If
//! it is the cause after all, the next replica dies before it has waited that long again.

use std::convert::Infallible;
use std::time::Duration;

use cairn_shared::Reason;
use cairn_shared::sync::lock;
use tokio::time::{sleep, timeout};

use super::Turn;
use crate::db::{Crashes, retry_while_down};
use crate::engine::steps::TurnError;
use crate::sandbox::SandboxError;

const CRASHES_TO_SUSPECT: u64 = 2;
const TRIAL_CRASHES_TO_FAIL: u64 = 2;
/// The limit on all crashes, on trial or not. It stops a run that crashes replicas only after its trial has ended.
const CRASHES_TO_FAIL: u64 = 8;
/// How long the replica must survive a suspect's running harness for the trial to end.
pub const TRIAL_TIME: Duration = Duration::from_secs(3);
/// After waiting this long for its trial, a suspect goes on without one.
const SLOT_TIMEOUT: Duration = Duration::from_secs(120);

impl Turn {
    /// Fails a run that has crashed too many replicas, and puts a suspect on trial.
    pub(super) async fn begin_trial(&self) -> Result<(), TurnError> {
        let Crashes { in_all, on_trial } = self.leased.crashes;
        if on_trial >= TRIAL_CRASHES_TO_FAIL || in_all >= CRASHES_TO_FAIL {
            return Err(match self.leased.run.state.is_prompted {
                true => Reason::ReplicaCrashed
                    .because(format!(
                        "{in_all} replicas crashed while they had this run, so no other takes it over; \
                     ask an administrator to read their logs before you send the prompt again"
                    ))
                    .into(),
                false => {
                    SandboxError::lost("every coordinator that began the run stopped before it had started").into()
                }
            });
        }
        if in_all >= CRASHES_TO_SUSPECT
            && let Ok(Ok(slot)) = timeout(SLOT_TIMEOUT, self.coordinator.trial_slot.clone().acquire_owned()).await
        {
            tracing::info!(crashes = in_all, "resuming a run that may have crashed its replicas");
            retry_while_down(|| self.coordinator.db.set_on_trial(&self.leased.lease, true)).await?;
            *lock(&self.trial) = Some(slot);
        }
        Ok(())
    }

    /// Ends the run's trial, if it has one, after `TRIAL_TIME`. It never returns, so that it can be raced against the
    /// harness. If the harness ends first, the trial lasts through the capture.
    pub(super) fn end_trial_after_delay(&self) -> impl Future<Output = Infallible> + use<> {
        let (trial, db, lease) = (self.trial.clone(), self.coordinator.db.clone(), self.leased.lease);
        async move {
            if lock(&trial).is_some() {
                sleep(TRIAL_TIME).await;
                // If the lease is lost, the turn learns that for itself.
                let _ = retry_while_down(|| db.set_on_trial(&lease, false)).await;
                *lock(&trial) = None;
            }
            std::future::pending().await
        }
    }

    /// For a run that `begin_trial` has failed: whether to try a salvage. That gets one attempt, as a trial of its own,
    /// since the capture may be what crashes replicas.
    pub(super) async fn may_salvage_after_crashes(&self) -> bool {
        let Crashes { in_all, on_trial } = self.leased.crashes;
        on_trial <= TRIAL_CRASHES_TO_FAIL
            && in_all <= CRASHES_TO_FAIL
            && self.coordinator.db.set_on_trial(&self.leased.lease, true).await.is_ok()
    }
}
