//! Decides whose resources a call reaches. A handler gets an owner only from here.
//!
//! Names belong to owners. A name means the caller's own, unless the `cairn-owner` header names another owner. If the
//! caller has nothing of that name, it means the one in a session that is shared with them. A submission is the exception,
//! since it creates a session that does not exist: otherwise sharing one under the right name would capture another
//! owner's prompts.

use std::ops::Deref;
use std::sync::Arc;

use cairn_shared::{Failure, Reason};
use futures::future::select_all;

use super::access::{Identity, only_reads};
use crate::db::{Action, Scope, SharedSession, Subject};
use crate::engine::Coordinator;
use crate::model::{Actor, Agent, CheckpointRef, Grant, Name};

/// One call. It is also the coordinator, as a handle that records changes as this caller's.
#[derive(Clone)]
pub struct Caller {
    pub coordinator: Arc<Coordinator>,
    pub(super) identity: Identity,
    /// The token, and the shares that the call has relied on so far.
    grants: Vec<Grant>,
}

/// What a call does to a session.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Read,
    Write,
    /// What no guest may do.
    Own,
}

impl Caller {
    pub(super) fn new(coordinator: &Coordinator, identity: Identity) -> Self {
        let actor = Actor { author: identity.author.clone(), token: identity.token.clone(), is_guest: false };
        let grants = identity.token.clone().map(Grant::Token).into_iter().collect();
        Self { coordinator: coordinator.acting_as(actor), identity, grants }
    }

    /// The owner of the caller's token.
    pub fn author(&self) -> &Name {
        &self.identity.author
    }

    pub fn quota_name(&self) -> &Name {
        self.identity.quota_name()
    }

    pub fn is_admin(&self) -> bool {
        self.identity.is_admin()
    }

    pub fn names_owner(&self) -> bool {
        self.identity.named_owner.is_some()
    }

    pub fn may_see(&self, agent: &Agent) -> bool {
        self.is_admin() || agent.is_open_to(self.author())
    }

    /// An agent that the caller may see.
    pub fn agent(&self, name: &Name) -> Result<Arc<Agent>, Failure> {
        let config = self.config();
        if self.is_admin() { config.agent(name) } else { config.agent_for(name, self.author()) }.cloned()
    }

    /// The owner of what cannot be shared, such as a schedule or a new session. `subject` is for the audit log.
    pub async fn owner(&self, subject: &str) -> Result<Name, Failure> {
        if let Some(host) = self.host() {
            return Err(Reason::PermissionDenied
                .because(format!("only an admin token can do this for {host}; a share reaches just its session")));
        }
        let owner = self.quota_name();
        if owner != self.author() {
            self.audit_act(Some(owner), subject, &self.identity.method).await?;
        }
        Ok(owner.clone())
    }

    /// Like `owner`, or `None` for all owners if the caller asks for that and is an administrator.
    pub async fn owner_or_all(&self, subject: &str, wants_all: bool) -> Result<Option<Name>, Failure> {
        if !wants_all {
            return self.owner(subject).await.map(Some);
        }
        self.require_admin("all_owners")?;
        self.audit_act(None, subject, &format!("{}, for all owners", self.identity.method)).await?;
        Ok(None)
    }

    /// A page that is open reads the same things every few seconds, which would bury the rest of the log.
    async fn audit_act(&self, owner: Option<&Name>, subject: &str, detail: &str) -> Result<(), Failure> {
        let is_polling = self.identity.sign_in.is_some() && only_reads(&self.identity.method);
        if !is_polling || !self.db.was_just_audited(Action::OwnerAct, owner, subject, detail).await? {
            self.db.audit(Action::OwnerAct, owner, subject, detail).await?;
        }
        Ok(())
    }

    pub fn require_admin(&self, what: &str) -> Result<(), Failure> {
        let refusal = || Reason::PermissionDenied.because(format!("{what} needs an admin token; ask an administrator"));
        self.is_admin().then_some(()).ok_or_else(refusal)
    }

    /// The sessions that a listing covers.
    pub async fn scope(&self, subject: &str, include_shared: bool) -> Result<Scope, Failure> {
        if let Some(host) = self.host() {
            return Ok(Scope { owner: None, guest: Some(self.author().clone()), host: Some(host.clone()) });
        }
        let owner = self.owner(subject).await?;
        let guest = Some(owner.clone()).filter(|owner| include_shared && owner == self.author());
        Ok(Scope { owner: Some(owner), guest, host: None })
    }

    /// The owner of the session that `subject` is in, if the caller may do what it needs there.
    pub async fn reach(&mut self, subject: Subject<'_>, need: Need) -> Result<Name, Failure> {
        if self.names_owner() && self.host().is_none() {
            return self.owner(&name_of(subject)).await;
        }
        let mut found = self.db.shared_sessions(self.author(), self.host(), subject).await?;
        match (found.pop(), found.pop()) {
            (Some(shared), None) => self.enter_as_guest(shared, need),
            (Some(one), Some(other)) => Err(Reason::InvalidArgument.because(format!(
                "both {} and {} share a {} with you; say which owner's you mean",
                other.owner,
                one.owner,
                name_of(subject).replace("s/", " named ")
            ))),
            (None, _) if self.host().is_some() => Err(not_found(subject)),
            (None, _) => Ok(self.author().clone()),
        }
    }

    /// Parses a session's name, and finds its owner.
    pub async fn session(&mut self, name: &str, need: Need) -> Result<(Name, Name), Failure> {
        let name = Name::parse("sessions", name)?;
        Ok((self.reach(Subject::Session(&name), need).await?, name))
    }

    pub async fn checkpoint(&mut self, name: &str, need: Need) -> Result<(Name, CheckpointRef), Failure> {
        let reference = CheckpointRef::parse(name)?;
        Ok((self.reach((&reference).into(), need).await?, reference))
    }

    /// Steering a turn, answering it or visiting its files is as good as using its agent.
    pub fn require_open_to_guest(&self, agent: &Name) -> Result<(), Failure> {
        match (self.db.guest(), self.config()) {
            (Some(guest), config) if config.agents.contains_key(agent) => config.agent_for(agent, guest).map(drop),
            _ => Ok(()),
        }
    }

    /// The owner of the session that a prompt goes to.
    pub async fn submit_to(&mut self, session: Option<&Name>) -> Result<Name, Failure> {
        match session {
            Some(session) if self.host().is_some() => self.reach(Subject::Session(session), Need::Write).await,
            _ => self.owner(&session.map_or("sessions".to_owned(), |session| session.within("sessions"))).await,
        }
    }

    /// Returns once the caller's token or one of the shares that it relies on no longer holds.
    pub async fn until_withdrawn(&self) -> Failure {
        if self.grants.is_empty() {
            return std::future::pending().await;
        }
        let waits = self.grants.iter().map(|grant| Box::pin(self.db.until_withdrawn(grant)));
        match self.grants[select_all(waits).await.1] {
            Grant::Token(_) => Reason::Unauthenticated
                .because("the token was revoked or has expired; ask an administrator for a new one"),
            Grant::Share { .. } => {
                Reason::PermissionDenied.because("the session is no longer shared with you for this; ask its owner")
            }
        }
    }

    /// For a call that may take long without being a stream.
    pub async fn unless_withdrawn<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        tokio::select! {
            result = work => result,
            failure = self.until_withdrawn() => Err(failure),
        }
    }

    /// The other owner whose shared sessions the caller has asked for.
    fn host(&self) -> Option<&Name> {
        self.identity.named_owner.as_ref().filter(|named| *named != self.author() && !self.is_admin())
    }

    fn enter_as_guest(&mut self, shared: SharedSession, need: Need) -> Result<Name, Failure> {
        let (SharedSession { id, owner, name, agent, can_write }, guest) = (shared, self.author().clone());
        let refuse = |why: &str| Err(Reason::PermissionDenied.because(format!("session {name} is {owner}'s, {why}")));
        match need {
            Need::Own => return refuse("and only its owner can do that"),
            Need::Write if !can_write => {
                return refuse("and is shared with you only to read; ask for a share to write");
            }
            Need::Write | Need::Read => {}
        }
        self.grants.push(Grant::Share { session_id: id, guest: guest.clone(), needs_write: need == Need::Write });
        self.coordinator = self.acting_as(Actor { author: guest, token: self.identity.token.clone(), is_guest: true });
        if need == Need::Write {
            self.require_open_to_guest(&agent)?;
        }
        Ok(owner)
    }
}

impl Deref for Caller {
    type Target = Coordinator;

    fn deref(&self) -> &Coordinator {
        &self.coordinator
    }
}

fn name_of(subject: Subject<'_>) -> String {
    match subject {
        Subject::Session(name) => name.within("sessions"),
        Subject::Run(name) => name.within("runs"),
        Subject::Request(name) => name.within("requests"),
    }
}

/// What is not shared looks exactly like what does not exist.
fn not_found(subject: Subject<'_>) -> Failure {
    match subject {
        Subject::Session(name) => Reason::SessionNotFound.because(format!("there is no session {name}")),
        Subject::Run(name) => Reason::RunNotFound.because(format!("there is no run {name}")),
        Subject::Request(name) => Reason::RequestNotFound.because(format!("there is no request {name}")),
    }
}
