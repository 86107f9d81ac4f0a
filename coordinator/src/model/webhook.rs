//! Webhooks, and the events on their way to them.

use std::time::SystemTime;

use url::Url;

use crate::model::{Name, WebhookId};

#[derive(Clone)]
pub struct Webhook {
    pub id: WebhookId,
    pub owner: Name,
    pub name: Name,
    pub url: Url,
    /// The key of its signatures.
    pub secret: Vec<u8>,
    /// The names of the events that it wants. Empty means all.
    pub events: Vec<String>,
    pub all_owners: bool,
    pub is_disabled: bool,
    pub created_at: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WebhookEvent {
    RunEnded,
    RequestOpened,
    SessionPublished,
    SpendingWarning,
    SpendingCapped,
}

/// One event for one webhook.
#[derive(Clone, Debug)]
pub struct WebhookDelivery {
    pub name: Name,
    pub event: String,
    pub body: String,
    pub attempts: u32,
    pub state: WebhookDeliveryState,
    /// What became of the last attempt.
    pub outcome: String,
    pub created_at: SystemTime,
}

#[derive(Clone, Copy, Debug)]
pub enum WebhookDeliveryState {
    Pending { due_at: SystemTime },
    Delivered,
    Failed,
}

impl WebhookEvent {
    pub const ALL: [Self; 5] =
        [Self::RunEnded, Self::RequestOpened, Self::SessionPublished, Self::SpendingWarning, Self::SpendingCapped];

    /// Its `type` in a delivery's body, which never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::RunEnded => "run.ended",
            Self::RequestOpened => "request.opened",
            Self::SessionPublished => "session.published",
            Self::SpendingWarning => "spending.warning",
            Self::SpendingCapped => "spending.capped",
        }
    }
}
