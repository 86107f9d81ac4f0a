//! Who does things, and the record that is kept of it.

use std::time::SystemTime;

use crate::model::{Name, SessionId};

/// Who is behind a call.
#[derive(Clone, Debug)]
pub struct Actor {
    /// The owner of their token.
    pub author: Name,
    /// `None` for the server's own admin token, which has no name.
    pub token: Option<Name>,
    /// Whether they act in a session that is shared with them.
    pub is_guest: bool,
}

/// What a long call relies on. The call ends when this is withdrawn.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Grant {
    Token(Name),
    Share { session_id: SessionId, guest: Name, needs_write: bool },
}

#[derive(Clone, Debug)]
pub struct AuditRecord {
    pub created_at: SystemTime,
    /// `None` if the server acted by itself.
    pub author: Option<Name>,
    pub token: Option<Name>,
    pub action: String,
    /// `None` if the subject is the deployment's.
    pub owner: Option<Name>,
    pub subject: String,
    pub detail: String,
}
