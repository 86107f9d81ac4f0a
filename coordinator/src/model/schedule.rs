//! A schedule: a prompt that is submitted at set times, or on demand.

use std::time::SystemTime;

use crate::model::{Name, RunFailure, RunStatus, ScheduleId, Submission};
use crate::support::time::Millis;

#[derive(Clone, Debug)]
pub struct Schedule {
    pub id: ScheduleId,
    pub owner: Name,
    pub name: Name,
    pub definition: ScheduleDefinition,
    pub created_at: SystemTime,
    /// When it is next due. `None` if it is disabled, or fires only on demand.
    pub next_at: Option<Millis>,
    /// The database's clock when the schedule was read. Replicas compare with this, since their own clocks differ.
    pub read_at: Millis,
}

/// The part of a schedule that its owner sets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScheduleDefinition {
    pub agent: Option<Name>,
    /// The session to submit to. `None` makes a new one each time.
    pub session: Option<Name>,
    pub prompt: String,
    /// Empty for a schedule that fires only on demand.
    pub cron: String,
    /// Empty means UTC.
    pub time_zone: String,
    pub is_disabled: bool,
}

/// One time that a schedule came due or was triggered.
#[derive(Clone, Debug)]
pub struct Firing {
    pub due_at: SystemTime,
    pub was_triggered: bool,
    pub outcome: FiringOutcome,
}

#[derive(Clone, Debug)]
pub enum FiringOutcome {
    /// `status` is `None` once the run's session has been removed.
    Started {
        run: Name,
        status: Option<RunStatus>,
    },
    Skipped(RunFailure),
}

impl ScheduleDefinition {
    /// What the schedule of this name submits when it fires.
    pub fn submission(&self, schedule: &Name) -> Submission {
        Submission {
            session: self.session.clone(),
            agent: self.agent.clone(),
            prompt: self.prompt.clone(),
            metadata: [("schedule".to_owned(), schedule.within("schedules"))].into(),
            ..Submission::default()
        }
    }
}
