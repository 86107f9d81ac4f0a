//! A turn's requests. Each is announced in the journal, and then waits for the answer that the coordinator sends.
//!
//! Only that answer can allow anything. A request whose asker gives up is withdrawn, and one that outlives its turn is
//! denied.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use cairn_shared::limits::{LISTED_ITEM_BYTES, LISTED_ITEMS, OPEN_REQUESTS, REQUEST_TEXT_BYTES, truncate};
use cairn_shared::request::{Answer, Approval, Subject};
use tokio::sync::{Semaphore, oneshot, watch};

use crate::events::Events;

/// Clones share the turn's requests.
#[derive(Clone)]
pub struct Requests(Arc<Shared>);

struct Shared {
    events: Events,
    /// One permit for each request that may be open. It is closed when the turn ends.
    slots: Semaphore,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    last_number: u64,
    open: HashMap<u64, oneshot::Sender<Answer>>,
    /// The tools, each with its command if it runs one, that were allowed for the rest of the run.
    allowed: HashSet<(String, String)>,
    /// Whether the coordinator's gateway has a request of its own open.
    waits_for_host: bool,
}

/// Withdraws its request when it is dropped, unless that has been answered.
struct OpenRequest<'a>(&'a Shared, u64);

impl Requests {
    pub fn new(events: Events) -> Self {
        Self(Arc::new(Shared { events, slots: Semaphore::new(OPEN_REQUESTS), state: watch::Sender::default() }))
    }

    /// Opens a request, and waits for its answer. Dropping the future withdraws the request.
    pub async fn ask(&self, mut subject: Subject) -> Answer {
        let turn_ended = || Answer::Deny("The turn has ended.".to_owned());
        let Ok(_slot) = self.0.slots.acquire().await else { return turn_ended() };
        let ((sender, answer), mut number) = (oneshot::channel(), 0);
        self.0.state.send_modify(|state| {
            state.last_number += 1;
            number = state.last_number;
            state.open.insert(number, sender);
        });
        let _open = OpenRequest(&self.0, number);
        shorten(&mut subject);
        self.0.events.request_opened(number, subject).await;
        answer.await.unwrap_or_else(|_| turn_ended())
    }

    /// Like `ask`, unless a call like this one was allowed for the rest of the run.
    pub async fn approve(&self, approval: Approval) -> Answer {
        let call = (approval.tool.clone(), approval.command.clone());
        if self.0.state.borrow().allowed.contains(&call) {
            return Answer::Allow;
        }
        let answer = self.ask(Subject::Approval(approval)).await;
        if answer == Answer::AllowForRun {
            self.0.state.send_modify(|state| _ = state.allowed.insert(call));
        }
        answer
    }

    /// Does nothing if the request is no longer open, so it is safe to repeat.
    pub fn answer(&self, number: u64, answer: Answer) {
        self.0.state.send_modify(|state| _ = state.open.remove(&number).map(|asker| asker.send(answer)));
    }

    pub fn set_waits_for_host(&self, waits: bool) {
        self.0.state.send_if_modified(|state| std::mem::replace(&mut state.waits_for_host, waits) != waits);
    }

    /// Returns once the turn is waiting for a person, or once it is not.
    pub async fn until_waiting(&self, wanted: bool) {
        let matches = |state: &State| (state.waits_for_host || !state.open.is_empty()) == wanted;
        self.0.state.subscribe().wait_for(matches).await.ok();
    }

    /// Denies the open requests and all later ones.
    pub fn close(&self) {
        self.0.slots.close();
        self.0.state.send_modify(|state| state.open.clear());
    }
}

impl Drop for OpenRequest<'_> {
    fn drop(&mut self) {
        let Self(shared, number) = *self;
        if shared.state.send_if_modified(|state| state.open.remove(&number).is_some()) {
            shared.events.request_withdrawn(number);
        }
    }
}

/// Cuts a request's texts so that it fits in an event.
fn shorten(subject: &mut Subject) {
    match subject {
        Subject::Approval(approval) => {
            for name in [&mut approval.call_id, &mut approval.tool] {
                truncate(name, LISTED_ITEM_BYTES);
            }
            for text in [&mut approval.input, &mut approval.command, &mut approval.patch] {
                approval.truncated |= truncate(text, REQUEST_TEXT_BYTES);
            }
        }
        Subject::Question(question) => {
            truncate(&mut question.text, REQUEST_TEXT_BYTES);
            question.choices.truncate(LISTED_ITEMS);
            for choice in &mut question.choices {
                truncate(&mut choice.label, LISTED_ITEM_BYTES);
                truncate(&mut choice.description, 4 * LISTED_ITEM_BYTES);
            }
        }
        Subject::Plan(plan) => _ = truncate(&mut plan.text, REQUEST_TEXT_BYTES),
        // A cut input would not be JSON, so `client_tools` refuses a long one instead.
        Subject::ClientCall(_) | Subject::Host(_) => {}
    }
}
