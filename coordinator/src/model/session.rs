//! A session: one conversation with one workspace.

use std::time::SystemTime;

use crate::model::{Checkpoint, Generation, LineageId, Name, SessionId};

#[derive(Clone, Debug)]
pub struct Session {
    pub id: SessionId,
    pub owner: Name,
    pub name: Name,
    /// Empty until it has had a prompt, or been given a title.
    pub title: String,
    /// The agent that a submission gets if it names none.
    pub agent: Name,
    pub lineage: LineageId,
    /// The checkpoint that the next turn continues from. `None` before the first turn completes.
    pub head: Option<Checkpoint>,
    /// The generation of its newest sandbox, or 0 if it has had none.
    pub generation: Generation,
    pub sandbox: SessionSandbox,
    pub created_at: SystemTime,
    pub updated_at: SystemTime,
}

/// Lets another owner, the guest, into a session.
#[derive(Clone, Debug)]
pub struct Share {
    pub guest: Name,
    pub can_write: bool,
}

#[derive(Clone, Debug)]
pub enum SessionSandbox {
    None,
    /// A run is using it.
    Active,
    /// It holds the head, and waits for the next turn.
    Warm {
        id: String,
    },
}
