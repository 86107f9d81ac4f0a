//! The lease holder's view of its run's requests: which are unsettled, who waits for each, and when each expires.
//!
//! The database decides how a request ends (`db/requests.rs`). This only opens them, and passes on the decisions.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use cairn_shared::limits::OPEN_REQUESTS;
use cairn_shared::request::{Answer, Host, Subject};
use cairn_shared::{Failure, Reason};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::log::{Asking, Batch};
use crate::db::{Change, HeldRequest, LeasedRun};
use crate::gateway::HostQuestion;
use crate::model::{Name, Request, Resolution};
use crate::support::units::Span;

/// The most requests that a harness may open in one run.
const MAX_REQUESTS: u64 = 10_000;
/// The most that may be unsettled. It is well above what a supervisor keeps open, since settling lags behind.
const MAX_UNSETTLED: usize = 16 * OPEN_REQUESTS;
/// The most hosts that people are asked about in one run. Further ones are refused.
const MAX_HOSTS: usize = 100;

type Destination = (String, i32);

pub struct Requests {
    run: Name,
    session: Name,
    answer_within: Span,
    /// A request expires by then at the latest, so that its turn can end before its provider ends the sandbox.
    last_chance: Option<Instant>,
    /// Whether the agent or the run asked for the harness to open requests at all.
    are_expected: bool,
    unsettled: HashMap<Name, Unsettled>,
    hosts: HashMap<Destination, HostState>,
}

struct Unsettled {
    asker: Asker,
    /// `None` once it is known to be resolved.
    expires_at: Option<Instant>,
}

enum Asker {
    Harness { number: u64, is_plan: bool },
    Gateway(Destination),
}

enum HostState {
    /// With the connections that wait for the answer.
    Asked(Vec<oneshot::Sender<Answer>>),
    Decided(Answer),
}

impl HostState {
    fn is_awaited(&self) -> bool {
        matches!(self, Self::Asked(connections) if connections.iter().any(|connection| !connection.is_closed()))
    }
}

impl Requests {
    pub fn new(leased: &mut LeasedRun, last_chance: Option<Instant>) -> Self {
        let LeasedRun { run, agent, submission, .. } = &*leased;
        let mut requests = Self {
            run: run.name.clone(),
            session: run.session.clone(),
            answer_within: agent.answer_within,
            last_chance,
            are_expected: !agent.harness.ask.is_empty()
                || submission.is_interactive
                || submission.options != Default::default(),
            unsettled: HashMap::new(),
            hosts: HashMap::new(),
        };
        for held in std::mem::take(&mut leased.requests) {
            requests.remember(&held);
            if let Some(resolution) = held.request.resolution.filter(|_| held.is_settled) {
                requests.settle(&held.request.name, &resolution);
            }
        }
        requests
    }

    /// The name of one of the requests that the turn is waiting for. A host's counts only while a connection waits for
    /// it. Otherwise one attempt that was given up would stop the turn's clock, while the agent works on.
    pub fn any_awaited(&self) -> Option<&Name> {
        let is_awaited = |request: &Unsettled| match &request.asker {
            Asker::Harness { .. } => true,
            Asker::Gateway(destination) => self.hosts.get(destination).is_some_and(HostState::is_awaited),
        };
        self.unsettled.iter().find(|(_, request)| is_awaited(request)).map(|(name, _)| name)
    }

    pub fn waits_for_host(&self) -> bool {
        self.hosts.values().any(HostState::is_awaited)
    }

    /// Ends once no connection waits for a host.
    pub async fn hosts_abandoned(&mut self) {
        for host in self.hosts.values_mut() {
            if let HostState::Asked(connections) = host {
                for connection in connections {
                    connection.closed().await;
                }
            }
        }
    }

    pub fn follow_harness(&mut self, asking: Asking, batch: &mut Batch) -> Result<(), Failure> {
        match asking {
            Asking::Opened(..) if !self.are_expected => {
                return Err(Reason::HarnessFailed.because("the sandbox opened a request in a run that allows none"));
            }
            Asking::Opened(number, _)
                if !(1..=MAX_REQUESTS).contains(&number) || self.unsettled.len() >= MAX_UNSETTLED =>
            {
                let message = format!("the run has opened more than {MAX_REQUESTS} requests; split the work");
                return Err(Reason::OutputTooLarge.because(message));
            }
            Asking::Opened(number, subject) => self.open(Some(number), subject, batch),
            Asking::Withdrawn(withdrawn) => {
                let is_it =
                    |request: &Unsettled| matches!(request.asker, Asker::Harness { number, .. } if number == withdrawn);
                let names = self.unsettled.iter().filter(|(_, request)| is_it(request)).map(|(name, _)| name.clone());
                batch.changes.extend(names.map(Change::WithdrawRequest));
            }
        }
        Ok(())
    }

    /// Answers a connection from an earlier decision, or has it wait for the host's request.
    pub fn ask_about_host(&mut self, HostQuestion { host, port, reply }: HostQuestion, batch: &mut Batch) {
        let destination = (host.clone(), port.into());
        if !self.hosts.contains_key(&destination) && self.hosts.len() < MAX_HOSTS {
            self.open(None, Subject::Host(Host { host, port: port.into() }), batch);
        }
        match self.hosts.get_mut(&destination) {
            Some(HostState::Decided(answer)) => drop(reply.send(answer.clone())),
            Some(HostState::Asked(connections)) => {
                connections.retain(|connection| !connection.is_closed());
                connections.push(reply);
            }
            None => {}
        }
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.unsettled.values().filter_map(|request| request.expires_at).min()
    }

    /// The requests whose time is up. Each is returned once.
    pub fn take_overdue(&mut self) -> Vec<Name> {
        let is_overdue = |request: &mut Unsettled| request.expires_at.take_if(|time| *time <= Instant::now()).is_some();
        self.unsettled.iter_mut().filter_map(|(name, request)| is_overdue(request).then(|| name.clone())).collect()
    }

    /// Passes a resolution to the connections that wait for it. If the harness does, it returns what to send that.
    pub fn settle(&mut self, name: &Name, resolution: &Resolution) -> Option<(u64, Answer)> {
        let asker = self.unsettled.remove(name)?.asker;
        let answer = match (resolution, &asker) {
            (Resolution::Answered { answer, .. }, _) => answer.clone(),
            // A denial would let the model go on before the interrupt, or the end of the turn, that caused this.
            (Resolution::Withdrawn, Asker::Harness { .. }) => return None,
            // With a message, the agent would take it as a request for another plan.
            (Resolution::Withdrawn, _) | (_, Asker::Harness { is_plan: true, .. }) => Answer::Deny(String::new()),
            (Resolution::Expired, _) => Answer::Deny("Nobody answered in time.".to_owned()),
        };
        match asker {
            Asker::Harness { number, .. } => return Some((number, answer)),
            Asker::Gateway(destination) => {
                if let Some(HostState::Asked(connections)) =
                    self.hosts.insert(destination, HostState::Decided(answer.clone()))
                {
                    connections.into_iter().for_each(|connection| drop(connection.send(answer.clone())));
                }
            }
        }
        None
    }

    fn open(&mut self, harness_number: Option<u64>, subject: Subject, batch: &mut Batch) {
        let most = self.last_chance.map_or(Duration::MAX, |time| time.saturating_duration_since(Instant::now()));
        let (created_at, expires_in) = (SystemTime::now(), self.answer_within.0.min(most));
        let request = Request {
            name: Name::random(),
            run: self.run.clone(),
            session: self.session.clone(),
            subject: Some(subject),
            created_at,
            expires_at: created_at + expires_in,
            resolution: None,
        };
        let held = HeldRequest { request, harness_number, expires_in, is_settled: false };
        self.remember(&held);
        batch.push_request(held);
    }

    fn remember(&mut self, HeldRequest { request, harness_number, expires_in, .. }: &HeldRequest) {
        let asker = match &request.subject {
            Some(Subject::Host(Host { host, port })) => {
                self.hosts.insert((host.clone(), *port), HostState::Asked(Vec::new()));
                Asker::Gateway((host.clone(), *port))
            }
            subject => Asker::Harness {
                number: harness_number.unwrap_or(0),
                is_plan: matches!(subject, Some(Subject::Plan(_))),
            },
        };
        let expires_at = request.resolution.is_none().then(|| Instant::now() + *expires_in);
        self.unsettled.insert(request.name.clone(), Unsettled { asker, expires_at });
    }
}
