//! `ScheduleService`.

use cairn_shared::proto::v1::schedule_service_server::ScheduleService;
use cairn_shared::proto::v1::*;
use cairn_shared::{Failure, Reason};
use tonic::Request;

use super::paging::{PAGE_BYTES, Page};
use super::{Api, Reply, open, reply};
use crate::db::{Capability, StoredSchedule};
use crate::lane::CALENDARS;
use crate::name::Name;
use crate::schedule::{self, Timetable};
use crate::{submission, time};

const TIMES_SHOWN: usize = 5;

#[tonic::async_trait]
impl ScheduleService for Api {
    async fn create_schedule(&self, request: Request<CreateScheduleRequest>) -> Reply<CreateScheduleResponse> {
        let (owner, request) = open(request)?;
        let (db, given) = (&self.coordinator.db, request.schedule.unwrap_or_default());
        let name = Name::parse("schedules", &given.name)?;
        let definition =
            Schedule { name: format!("schedules/{name}"), create_time: Some(time::now()), ..normalize(given)? };
        submission::resolve(&self.coordinator, &owner, schedule::submission_of(&definition)).await?;
        self.require_readable_everywhere(&definition).await?;
        let next_at = schedule::next_time(&definition, db.now().await?)?;
        reply(CreateScheduleResponse {
            schedule: Some(show(db.create_schedule(&owner, &name, &definition, next_at).await?)),
        })
    }

    async fn get_schedule(&self, request: Request<GetScheduleRequest>) -> Reply<GetScheduleResponse> {
        let (owner, request) = open(request)?;
        let stored = self.coordinator.db.schedule(&owner, &Name::parse("schedules", &request.name)?).await?;
        reply(GetScheduleResponse { schedule: Some(show(stored)) })
    }

    async fn list_schedules(&self, request: Request<ListSchedulesRequest>) -> Reply<ListSchedulesResponse> {
        let (owner, request) = open(request)?;
        let page = Page::new(request.page_size, &request.page_token)?;
        let found = self.coordinator.db.schedules(&owner, page.after_name()?, page.limit(), PAGE_BYTES).await?;
        let fill = move |_: &_| page.fill(found.into_iter().map(|it| (it.name.to_string(), show(it))));
        let (schedules, next_page_token) = CALENDARS.run(fill).await?;
        reply(ListSchedulesResponse { schedules, next_page_token })
    }

    async fn update_schedule(&self, request: Request<UpdateScheduleRequest>) -> Reply<UpdateScheduleResponse> {
        let (owner, request) = open(request)?;
        let given = normalize(request.schedule.unwrap_or_default())?;
        let (name, mask) = (Name::parse("schedules", &given.name)?, request.update_mask.unwrap_or_default().paths);
        let seen = self.coordinator.db.schedule(&owner, &name).await?.definition;
        let wanted = edit(&seen, &given, &mask)?;
        if wanted.cron != seen.cron {
            self.require_readable_everywhere(&wanted).await?;
        }
        let submission = schedule::submission_of(&wanted);
        // A schedule whose agent has gone can still be disabled.
        if submission != schedule::submission_of(&seen) {
            submission::resolve(&self.coordinator, &owner, submission).await?;
        }
        let mut locked = self.coordinator.db.lock_schedule(&owner, &name).await?;
        let stored = &mut locked.schedule;
        let edited = edit(&stored.definition, &given, &mask)?;
        let timing = |it: &Schedule| (it.cron.clone(), it.time_zone.clone(), it.disabled);
        if timing(&edited) != timing(&stored.definition) {
            stored.next_at = schedule::next_time(&edited, stored.now)?;
        }
        stored.definition = edited;
        reply(UpdateScheduleResponse { schedule: Some(show(locked.save().await?)) })
    }

    async fn delete_schedule(&self, request: Request<DeleteScheduleRequest>) -> Reply<DeleteScheduleResponse> {
        let (owner, request) = open(request)?;
        self.coordinator.db.delete_schedule(&owner, &Name::parse("schedules", &request.name)?).await?;
        reply(DeleteScheduleResponse {})
    }

    async fn trigger_schedule(&self, request: Request<TriggerScheduleRequest>) -> Reply<TriggerScheduleResponse> {
        let (owner, request) = open(request)?;
        let firing = schedule::trigger(&self.coordinator, &owner, &Name::parse("schedules", &request.name)?).await?;
        reply(TriggerScheduleResponse { firing: Some(firing) })
    }

    async fn list_firings(&self, request: Request<ListFiringsRequest>) -> Reply<ListFiringsResponse> {
        let (owner, request) = open(request)?;
        let (db, page) = (&self.coordinator.db, Page::new(request.page_size, &request.page_token)?);
        let stored = db.schedule(&owner, &Name::parse("schedules", &request.parent)?).await?;
        let found = db.firings(stored.id, page.before_number()?, page.limit()).await?;
        let (firings, next_page_token) = page.fill(found.into_iter().map(|(number, it)| (number.to_string(), it)));
        reply(ListFiringsResponse { firings, next_page_token })
    }
}

impl Api {
    async fn require_readable_everywhere(&self, schedule: &Schedule) -> Result<(), Failure> {
        if !Timetable::of(schedule)?.is_respelled {
            return Ok(());
        }
        let feature = format!("the cron spelling {:?}", schedule.cron);
        self.coordinator.db.require_of_all_replicas(Capability::CronSpellings, &feature).await
    }
}

fn normalize(given: Schedule) -> Result<Schedule, Failure> {
    let full_name = |collection: &str, text: &str| {
        Name::parse_optional(collection, text)
            .map(|name| name.map(|name| format!("{collection}/{name}")).unwrap_or_default())
    };
    Ok(Schedule {
        agent: full_name("agents", &given.agent)?,
        session: full_name("sessions", &given.session)?,
        cron: given.cron.trim().to_owned(),
        time_zone: given.time_zone.trim().to_owned(),
        next_times: Vec::new(),
        ..given
    })
}

fn edit(stored: &Schedule, given: &Schedule, mask: &[String]) -> Result<Schedule, Failure> {
    let mut edited = stored.clone();
    let texts = [
        ("agent", &mut edited.agent, &given.agent),
        ("session", &mut edited.session, &given.session),
        ("prompt", &mut edited.prompt, &given.prompt),
        ("cron", &mut edited.cron, &given.cron),
        ("time_zone", &mut edited.time_zone, &given.time_zone),
    ];
    let is_field =
        |path: &&String| ["*", "disabled"].contains(&path.as_str()) || texts.iter().any(|(name, ..)| name == path);
    if let Some(path) = mask.iter().find(|path| !is_field(path)) {
        return Err(Reason::InvalidArgument
            .because(format!("update_mask has {path:?}; use agent, session, prompt, cron, time_zone or disabled")));
    }
    let is_set =
        |name: &str, has_value| if mask.is_empty() { has_value } else { mask.iter().any(|it| it == name || it == "*") };
    for (name, field, value) in texts {
        if is_set(name, !value.is_empty()) {
            field.clone_from(value);
        }
    }
    if is_set("disabled", given.disabled) {
        edited.disabled = given.disabled;
    }
    Ok(edited)
}

fn show(stored: StoredSchedule) -> Schedule {
    let timetable = Timetable::of(&stored.definition).ok();
    let times = std::iter::successors(stored.next_at, |time| timetable.as_ref()?.after(stored.now.max(*time)));
    Schedule { next_times: times.take(TIMES_SHOWN).map(time::timestamp).collect(), ..stored.definition }
}
