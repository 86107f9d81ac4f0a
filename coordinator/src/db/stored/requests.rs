//! The stored form of requests and inputs, and their conversions to and from the public messages.

use cairn_shared::Failure;
use cairn_shared::proto::v1;
use cairn_shared::proto::v1::event::Kind;
use prost::Message;

use super::message;
use super::messages::system_time;
use crate::db::sql::Row;
use crate::db::{DbError, DbErrorKind};
use crate::model::{Delivery, Input, Name, ReachedLimit, Request, Resolution};
use crate::support::error::ErrorKind;

const DELIVERIES: [(Delivery, &str); 3] =
    [(Delivery::Delivered, "delivered"), (Delivery::TooLate, "too late"), (Delivery::Unsupported, "unsupported")];

/// Encodes `requests.body`.
pub fn encode_request(request: &Request) -> Vec<u8> {
    v1::Request::from(request.clone()).encode_to_vec()
}

pub fn request(row: &Row) -> Result<Request, DbError> {
    let stored: v1::Request = message(row, "body")?;
    let name = |collection, text: &str| Name::parse(collection, text).map_err(DbError::internal);
    Ok(Request {
        name: name("requests", &stored.name)?,
        run: name("runs", &stored.run)?,
        session: name("sessions", &stored.session)?,
        subject: stored.subject,
        created_at: system_time(stored.create_time),
        expires_at: system_time(stored.expire_time),
        resolution: resolution(row)?,
    })
}

/// Encodes `requests.resolution`.
pub fn encode_resolution(request: &Name, resolution: &Resolution) -> Vec<u8> {
    resolution_message(request, resolution.clone()).encode_to_vec()
}

pub fn resolution(row: &Row) -> Result<Option<Resolution>, DbError> {
    let stored = Some(message::<v1::Resolution>(row, "resolution")?).filter(|stored| !stored.request.is_empty());
    stored.map(Resolution::try_from).transpose().map_err(DbError::internal)
}

/// Encodes `inputs.body`.
pub fn encode_input(input: &Input) -> Vec<u8> {
    v1::Event { kind: Some(input.clone().into()), ..v1::Event::default() }.encode_to_vec()
}

pub fn input(row: &Row) -> Result<Input, DbError> {
    match message::<v1::Event>(row, "body")?.kind {
        Some(Kind::Steer(v1::Steer { author, text })) => Ok(Input::Steer { author: Name::trusted(author), text }),
        Some(Kind::Interrupt(v1::Interrupt { author, limit: 0, .. })) => {
            Ok(Input::Interrupt { author: Name::trusted(author) })
        }
        Some(Kind::Interrupt(v1::Interrupt { limit, message, .. })) => {
            Ok(Input::Limit(ReachedLimit { stop_reason: limit.into(), message }))
        }
        Some(Kind::RequestResolved(resolution)) => Ok(Input::Resolve {
            request: Name::parse("requests", &resolution.request).map_err(DbError::internal)?,
            resolution: resolution.try_into().map_err(DbError::internal)?,
        }),
        _ => Err(DbErrorKind::UpgradeUnfinished.because("the run has an input that this release does not know")),
    }
}

/// The value of `inputs.outcome`.
pub fn delivery_name(delivery: Delivery) -> &'static str {
    DELIVERIES.into_iter().find(|(known, _)| *known == delivery).map_or("", |(_, name)| name)
}

pub fn delivery(name: &str) -> Delivery {
    DELIVERIES.into_iter().find(|(_, known)| *known == name).map_or(Delivery::TooLate, |(delivery, _)| delivery)
}

impl From<Request> for v1::Request {
    fn from(request: Request) -> Self {
        Self {
            name: request.name.within("requests"),
            run: request.run.within("runs"),
            session: request.session.within("sessions"),
            subject: request.subject,
            resolution: request.resolution.map(|resolution| resolution_message(&request.name, resolution)),
            create_time: Some(request.created_at.into()),
            expire_time: Some(request.expires_at.into()),
            owner: String::new(),
        }
    }
}

/// The event that records an input.
impl From<Input> for Kind {
    fn from(input: Input) -> Self {
        match input {
            Input::Steer { author, text } => Self::Steer(v1::Steer { author: author.to_string(), text }),
            Input::Interrupt { author } => {
                Self::Interrupt(v1::Interrupt { author: author.to_string(), ..v1::Interrupt::default() })
            }
            Input::Limit(ReachedLimit { stop_reason, message }) => {
                Self::Interrupt(v1::Interrupt { author: String::new(), limit: stop_reason.into(), message })
            }
            Input::Resolve { request, resolution } => Self::RequestResolved(resolution_message(&request, resolution)),
        }
    }
}

fn resolution_message(request: &Name, resolution: Resolution) -> v1::Resolution {
    let (ending, answer, author) = match resolution {
        Resolution::Answered { answer, author } => (v1::Ending::Answered, Some(answer.into()), author.to_string()),
        Resolution::Expired => (v1::Ending::Expired, None, String::new()),
        Resolution::Withdrawn => (v1::Ending::Withdrawn, None, String::new()),
    };
    v1::Resolution { request: request.within("requests"), ending: ending.into(), answer, author }
}

impl TryFrom<v1::Resolution> for Resolution {
    type Error = Failure;

    fn try_from(message: v1::Resolution) -> Result<Self, Failure> {
        Ok(match message.ending() {
            v1::Ending::Answered => Self::Answered {
                answer: message.answer.unwrap_or_default().try_into()?,
                author: Name::trusted(message.author),
            },
            v1::Ending::Withdrawn => Self::Withdrawn,
            // An ending that a later release added is taken as a no.
            v1::Ending::Expired | v1::Ending::Unspecified => Self::Expired,
        })
    }
}
