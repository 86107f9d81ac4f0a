//! `ScheduleService`.

use cairn_shared::proto::v1;
use cairn_shared::proto::v1::schedule_service_server::ScheduleService;
use cairn_shared::proto::v1::*;
use cairn_shared::{Failure, Reason};
use tonic::Request;

use super::paging::{PAGE_BYTES, Page};
use super::{Api, Reply, open, reply};
use crate::db::Capability;
use crate::engine::schedule::Timetable;
use crate::engine::{schedule, submission};
use crate::model::{Name, Schedule, ScheduleDefinition};
use crate::support::compute::CALENDARS;
use crate::support::time;

const NEXT_TIMES_SHOWN: usize = 5;

#[tonic::async_trait]
impl ScheduleService for Api {
    async fn create_schedule(&self, request: Request<CreateScheduleRequest>) -> Reply<CreateScheduleResponse> {
        let (owner, request) = open(request)?;
        let (db, given) = (&self.coordinator.db, request.schedule.unwrap_or_default());
        let name = Name::parse("schedules", &given.name)?;
        let definition = ScheduleDefinition::try_from(given)?;
        submission::resolve(&self.coordinator, &owner, definition.submission(&name)).await?;
        self.require_readable_everywhere(&definition).await?;
        let next_at = schedule::next_time(&definition, db.now().await?)?;
        reply(CreateScheduleResponse {
            schedule: Some(schedule_message(db.create_schedule(&owner, &name, definition, next_at).await?)),
        })
    }

    async fn get_schedule(&self, request: Request<GetScheduleRequest>) -> Reply<GetScheduleResponse> {
        let (owner, request) = open(request)?;
        let stored = self.coordinator.db.schedule(&owner, &Name::parse("schedules", &request.name)?).await?;
        reply(GetScheduleResponse { schedule: Some(schedule_message(stored)) })
    }

    async fn list_schedules(&self, request: Request<ListSchedulesRequest>) -> Reply<ListSchedulesResponse> {
        let (owner, request) = open(request)?;
        let page = Page::new(request.page_size, &request.page_token)?;
        let found = self.coordinator.db.schedules(&owner, page.after_name()?, page.limit(), PAGE_BYTES).await?;
        let fill = move |_: &_| page.fill(found.into_iter().map(|it| (it.name.to_string(), schedule_message(it))));
        let (schedules, next_page_token) = CALENDARS.run(fill).await?;
        reply(ListSchedulesResponse { schedules, next_page_token })
    }

    async fn update_schedule(&self, request: Request<UpdateScheduleRequest>) -> Reply<UpdateScheduleResponse> {
        let (owner, request) = open(request)?;
        let given = request.schedule.unwrap_or_default();
        let (name, mask) = (Name::parse("schedules", &given.name)?, request.update_mask.unwrap_or_default().paths);
        let given = ScheduleDefinition::try_from(given)?;
        let seen = self.coordinator.db.schedule(&owner, &name).await?.definition;
        let wanted = edit(&seen, &given, &mask)?;
        if wanted.cron != seen.cron {
            self.require_readable_everywhere(&wanted).await?;
        }
        let submission = wanted.submission(&name);
        // A schedule whose agent has gone can still be disabled.
        if submission != seen.submission(&name) {
            submission::resolve(&self.coordinator, &owner, submission).await?;
        }
        // The checks above ran without the lock, so the edit is applied again to what the row holds now.
        let mut locked = self.coordinator.db.lock_schedule(&owner, &name).await?;
        let stored = &mut locked.schedule;
        let edited = edit(&stored.definition, &given, &mask)?;
        let timing = |it: &ScheduleDefinition| (it.cron.clone(), it.time_zone.clone(), it.is_disabled);
        if timing(&edited) != timing(&stored.definition) {
            stored.next_at = schedule::next_time(&edited, stored.read_at)?;
        }
        stored.definition = edited;
        reply(UpdateScheduleResponse { schedule: Some(schedule_message(locked.save().await?)) })
    }

    async fn delete_schedule(&self, request: Request<DeleteScheduleRequest>) -> Reply<DeleteScheduleResponse> {
        let (owner, request) = open(request)?;
        self.coordinator.db.delete_schedule(&owner, &Name::parse("schedules", &request.name)?).await?;
        reply(DeleteScheduleResponse {})
    }

    async fn trigger_schedule(&self, request: Request<TriggerScheduleRequest>) -> Reply<TriggerScheduleResponse> {
        let (owner, request) = open(request)?;
        let firing = schedule::trigger(&self.coordinator, &owner, &Name::parse("schedules", &request.name)?).await?;
        reply(TriggerScheduleResponse { firing: Some((&firing).into()) })
    }

    async fn list_firings(&self, request: Request<ListFiringsRequest>) -> Reply<ListFiringsResponse> {
        let (owner, request) = open(request)?;
        let (db, page) = (&self.coordinator.db, Page::new(request.page_size, &request.page_token)?);
        let stored = db.schedule(&owner, &Name::parse("schedules", &request.parent)?).await?;
        let found = db.firings(stored.id, page.before_number()?, page.limit()).await?;
        let (firings, next_page_token) =
            page.fill(found.into_iter().map(|(number, it)| (number.to_string(), (&it).into())));
        reply(ListFiringsResponse { firings, next_page_token })
    }
}

impl Api {
    /// Refuses a cron spelling that an older replica, still running during an upgrade, could not parse.
    async fn require_readable_everywhere(&self, schedule: &ScheduleDefinition) -> Result<(), Failure> {
        if !Timetable::of(schedule)?.is_respelled {
            return Ok(());
        }
        let feature = format!("the cron spelling {:?}", schedule.cron);
        Ok(self.coordinator.db.require_of_all_replicas(Capability::CronSpellings, &feature).await?)
    }
}

/// `stored` with the fields that `mask` names taken from `given`. An empty mask names those that `given` sets.
fn edit(
    stored: &ScheduleDefinition,
    given: &ScheduleDefinition,
    mask: &[String],
) -> Result<ScheduleDefinition, Failure> {
    const PATHS: [&str; 7] = ["*", "agent", "session", "prompt", "cron", "time_zone", "disabled"];
    if let Some(path) = mask.iter().find(|path| !PATHS.contains(&path.as_str())) {
        return Err(Reason::InvalidArgument
            .because(format!("update_mask has {path:?}; use agent, session, prompt, cron, time_zone or disabled")));
    }
    let source = |path: &str, is_given: bool| {
        let is_edited = if mask.is_empty() { is_given } else { mask.iter().any(|it| it == path || it == "*") };
        if is_edited { given } else { stored }
    };
    Ok(ScheduleDefinition {
        agent: source("agent", given.agent.is_some()).agent.clone(),
        session: source("session", given.session.is_some()).session.clone(),
        prompt: source("prompt", !given.prompt.is_empty()).prompt.clone(),
        cron: source("cron", !given.cron.is_empty()).cron.clone(),
        time_zone: source("time_zone", !given.time_zone.is_empty()).time_zone.clone(),
        is_disabled: source("disabled", given.is_disabled).is_disabled,
    })
}

/// The schedule's message, with the next few times that it is due.
fn schedule_message(stored: Schedule) -> v1::Schedule {
    let timetable = Timetable::of(&stored.definition).ok();
    let times = std::iter::successors(stored.next_at, |time| timetable.as_ref()?.after(stored.read_at.max(*time)));
    v1::Schedule {
        next_times: times.take(NEXT_TIMES_SHOWN).map(|due| time::at(due).into()).collect(),
        ..(&stored).into()
    }
}
