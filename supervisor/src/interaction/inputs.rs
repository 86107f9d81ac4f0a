//! A turn's steers and its interrupt, on their way from the coordinator to the harness.
//!
//! A steer can arrive just as the agent finishes. So the harness ends its turn only if [`Inputs::close_if_empty`]
//! succeeds, and from then on steers are refused. Each is therefore either refused or seen by the harness.

use std::collections::{HashMap, VecDeque};

use tokio::sync::watch;

pub struct Inputs(watch::Sender<State>);

#[derive(Default)]
struct State {
    steers: VecDeque<String>,
    is_interrupted: bool,
    is_closed: bool,
    /// Whether each numbered input was accepted, so that a repeated call gets the same reply and has no effect.
    verdicts: HashMap<u64, bool>,
}

impl Inputs {
    pub fn new() -> Self {
        Self(watch::Sender::default())
    }

    /// Returns whether the steer came in time.
    pub fn steer(&self, number: u64, text: String) -> bool {
        self.once(number, |state| {
            let is_in_time = !state.is_closed && !state.is_interrupted;
            state.steers.extend(is_in_time.then_some(text));
            is_in_time
        })
    }

    /// Returns whether the interrupt came in time.
    pub fn interrupt(&self, number: u64) -> bool {
        self.once(number, |state| {
            state.is_interrupted |= !state.is_closed;
            state.is_interrupted
        })
    }

    fn once(&self, number: u64, accept: impl FnOnce(&mut State) -> bool) -> bool {
        let mut verdict = false;
        self.0.send_modify(|state| {
            verdict = state.verdicts.get(&number).copied().unwrap_or_else(|| accept(state));
            state.verdicts.insert(number, verdict);
        });
        verdict
    }

    /// Waits for the next steer. It is cancel safe.
    pub async fn next_steer(&self) -> String {
        self.0.subscribe().wait_for(|state| !state.steers.is_empty()).await.ok();
        let mut steer = None;
        self.0.send_modify(|state| steer = state.steers.pop_front());
        steer.unwrap_or_default()
    }

    pub async fn interrupted(&self) {
        self.0.subscribe().wait_for(|state| state.is_interrupted).await.ok();
    }

    pub fn is_interrupted(&self) -> bool {
        self.0.borrow().is_interrupted
    }

    /// Refuses all further inputs, unless a steer is waiting for the harness. Returns whether it did.
    pub fn close_if_empty(&self) -> bool {
        self.0.send_modify(|state| state.is_closed |= state.steers.is_empty());
        self.0.borrow().is_closed
    }

    /// Refuses all further inputs. Returns how many steers the harness never took.
    pub fn close(&self) -> usize {
        self.0.send_modify(|state| state.is_closed = true);
        self.0.borrow().steers.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_steer_is_taken_once_or_refused() {
        let inputs = Inputs::new();
        assert!(inputs.steer(1, "first".into()) && inputs.steer(1, "first".into()));
        assert!(!inputs.close_if_empty());
        assert_eq!(inputs.next_steer().await, "first");
        assert!(inputs.close_if_empty());
        assert!(inputs.steer(1, "first".into()));
        assert!(!inputs.steer(2, "late".into()) && !inputs.interrupt(3));
        assert_eq!((inputs.close(), inputs.is_interrupted()), (0, false));
    }
}
