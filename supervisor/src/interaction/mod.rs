//! What passes between a turn in progress and the people who watch it: their inputs, and the turn's requests.

pub mod client_tools;
mod inputs;
mod requests;

pub(crate) use inputs::Inputs;
pub(crate) use requests::Requests;

use crate::events::Events;

/// A harness's ways to the outside during one turn.
pub(crate) struct Channels {
    pub events: Events,
    pub inputs: Inputs,
    pub requests: Requests,
}

impl Channels {
    pub fn new() -> Self {
        let events = Events::new();
        Self { inputs: Inputs::new(), requests: Requests::new(events.clone()), events }
    }
}
