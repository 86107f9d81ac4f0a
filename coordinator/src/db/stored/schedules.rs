//! Converts schedules and their firings to and from the public messages that are stored.

use cairn_shared::proto::v1;
use cairn_shared::{Failure, Reason};

use crate::model::{
    Firing, FiringOutcome, FiringPublication, Name, Publishing, Schedule, ScheduleDefinition, Submission,
};

/// Leaves `next_times` empty, since they are not stored.
impl From<&Schedule> for v1::Schedule {
    fn from(schedule: &Schedule) -> Self {
        let ScheduleDefinition { agent, session, prompt, cron, time_zone, is_disabled, options, publish } =
            schedule.definition.clone();
        Self {
            name: schedule.name.within("schedules"),
            agent: agent.map(|agent| agent.within("agents")).unwrap_or_default(),
            session: session.map(|session| session.within("sessions")).unwrap_or_default(),
            prompt,
            cron,
            time_zone,
            disabled: is_disabled,
            options: (options != Submission::default()).then(|| options.into()),
            publish: publish.map(|Publishing { branch, pull_request }| v1::Publishing { branch, pull_request }),
            next_times: Vec::new(),
            create_time: Some(schedule.created_at.into()),
        }
    }
}

impl TryFrom<v1::Schedule> for ScheduleDefinition {
    type Error = Failure;

    fn try_from(message: v1::Schedule) -> Result<Self, Failure> {
        let options = Submission::try_from(message.options.unwrap_or_default())?;
        if options.run.is_some() || options.session.is_some() || options.agent.is_some() || !options.prompt.is_empty() {
            return Err(Reason::InvalidArgument
                .because("options cannot have a run_id, session, agent or prompt; use the schedule's own fields"));
        }
        Ok(Self {
            options,
            publish: message.publish.map(|v1::Publishing { branch, pull_request }| Publishing { branch, pull_request }),
            agent: Name::parse_optional("agents", &message.agent)?,
            session: Name::parse_optional("sessions", &message.session)?,
            prompt: message.prompt,
            cron: message.cron.trim().to_owned(),
            time_zone: message.time_zone.trim().to_owned(),
            is_disabled: message.disabled,
        })
    }
}

impl From<&Firing> for v1::Firing {
    fn from(firing: &Firing) -> Self {
        let mut message =
            Self { due_time: Some(firing.due_at.into()), triggered: firing.was_triggered, ..Self::default() };
        message.publication = firing.publication.as_ref().map(Into::into);
        match &firing.outcome {
            FiringOutcome::Started { run, status } => {
                message.run = run.within("runs");
                message.set_run_state(status.map(Into::into).unwrap_or_default());
            }
            FiringOutcome::Skipped(failure) => message.skipped = Some(failure.into()),
        }
        message
    }
}

impl From<&FiringPublication> for v1::Publication {
    fn from(publication: &FiringPublication) -> Self {
        let FiringPublication { is_done, branch, commit, pull_request_url, failure } = publication.clone();
        Self { done: is_done, branch, commit, pull_request_url, error: failure.as_ref().map(Into::into) }
    }
}

impl From<v1::Publication> for FiringPublication {
    fn from(v1::Publication { done, branch, commit, pull_request_url, error }: v1::Publication) -> Self {
        Self { is_done: done, branch, commit, pull_request_url, failure: error.map(Into::into) }
    }
}
