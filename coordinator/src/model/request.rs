//! Requests, which a turn waits on, and inputs, which people send to a turn.

use std::time::SystemTime;

use cairn_shared::request::{Answer, Subject};
use cairn_shared::{Failure, Reason};

use crate::model::{Name, ReachedLimit};

#[derive(Clone, Debug)]
pub struct Request {
    pub name: Name,
    pub run: Name,
    pub session: Name,
    /// `None` for a kind that a later release added.
    pub subject: Option<Subject>,
    pub created_at: SystemTime,
    pub expires_at: SystemTime,
    /// `None` while it is open.
    pub resolution: Option<Resolution>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resolution {
    Answered { answer: Answer, author: Name },
    Expired,
    Withdrawn,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    Steer {
        author: Name,
        text: String,
    },
    Interrupt {
        author: Name,
    },
    /// An interrupt of Cairn's own.
    Limit(ReachedLimit),
    Resolve {
        request: Name,
        resolution: Resolution,
    },
}

/// What has become of an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Pending,
    Delivered,
    /// The agent had finished.
    TooLate,
    /// The sandbox's image is from a release that has no inputs.
    Unsupported,
}

impl Request {
    /// Checks that the answer suits what is asked. Text in reply to a plan sends the plan back.
    pub fn accept(&self, answer: Answer) -> Result<Answer, Failure> {
        let unsuited = |wanted: &str| Err(Reason::InvalidArgument.because(format!("request {} {wanted}", self.name)));
        match (&self.subject, answer) {
            (None, _) => Err(Reason::UpgradeUnfinished.because("only a newer replica can take an answer to this")),
            (_, answer @ Answer::Deny(_)) => Ok(answer),
            (Some(Subject::Approval(_) | Subject::Host(_)), Answer::Reply(_)) => {
                unsuited("asks for permission; allow it, or deny it with a message")
            }
            (Some(Subject::Plan(_)), Answer::Reply(message)) => Ok(Answer::Deny(message)),
            (Some(Subject::Question(_)), answer) if answer.text().trim().is_empty() => {
                unsuited("is a question; reply with text, or deny it")
            }
            (Some(Subject::ClientCall(_)), Answer::Allow | Answer::AllowForRun) => {
                unsuited("is a call of a client's tool; reply with its result, or deny it")
            }
            (_, answer) => Ok(answer),
        }
    }
}

impl Resolution {
    /// Completes the sentence "request X was already ...".
    pub fn describe(&self) -> String {
        match self {
            Self::Answered { answer: Answer::Allow | Answer::AllowForRun, author } => format!("allowed by {author}"),
            Self::Answered { answer: Answer::Deny(_), author } => format!("denied by {author}"),
            Self::Answered { answer: Answer::Reply(_), author } => format!("answered by {author}"),
            Self::Expired => "denied, because nobody answered in time".to_owned(),
            Self::Withdrawn => "withdrawn, because its turn was interrupted or went on without it".to_owned(),
        }
    }
}
