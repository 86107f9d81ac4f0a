//! The proxy that carries a sandbox's requests to its model, repository, services and allowed hosts.
//!
//! Credentials are added here, so that the sandbox never has them. All that a sandbox sends is untrusted.

mod budget;
mod clients;
mod egress;
pub mod forge;
mod git;
mod message;
mod model;
mod notice;
mod proxy;
mod route;
mod service;
mod upstreams;
mod web_fetch;
mod webhook;

use std::sync::Arc;

use arc_swap::ArcSwap;
use cairn_shared::{Failure, Reason};
use tokio::sync::mpsc;

use self::budget::{Budget, Pool};
use self::clients::Clients;
use self::egress::{Egress, Policy};
pub use self::egress::{HostQuestion, Network, SystemNetwork};
use self::git::AppTokens;
pub use self::git::{Branches, PushPermit, Remote, RemoteError, RemoteErrorKind, Rights};
use self::model::Model;
pub use self::model::{Charge, Ledger, Reading, Server, probe};
use self::notice::Notices;
pub use self::notice::{HostRefusal, Notice};
pub use self::route::Route;
use self::upstreams::CurrentUpstreams;
pub use self::upstreams::Upstreams;
use self::web_fetch::WebFetch;
pub use self::webhook::WEBHOOK_TIMEOUT;
use crate::config::Config;
use crate::model::repository::{DEFAULT_TOKEN_ENV, Revision};
use crate::model::{AccessPolicy, Name};
use crate::support::secret::Secrets;

pub struct Gateway {
    upstreams: CurrentUpstreams,
    app_tokens: Arc<AppTokens>,
    clients: Clients,
    network: Arc<dyn Network>,
    memory: Pool,
}

impl Gateway {
    pub fn new(config: &Config) -> Result<Self, Failure> {
        Self::with(config, Secrets::load(config.secrets.as_deref())?, Arc::new(SystemNetwork))
    }

    /// Like `new`, with given secrets and network. `network` is used only for hosts that the sandbox chooses.
    pub fn with(config: &Config, secrets: Secrets, network: Arc<dyn Network>) -> Result<Self, Failure> {
        let clients = Clients::new()?;
        let upstreams = ArcSwap::from_pointee(Upstreams::new(config, secrets, &clients)).into();
        Ok(Self { upstreams, app_tokens: Arc::default(), clients, network, memory: Pool::new() })
    }

    /// The model servers and services of a configuration that was read again. Fails if one that is in use has lost its key.
    pub fn prepare_reload(&self, config: &Config, secrets: Secrets) -> Result<Upstreams, Failure> {
        let next = Upstreams::new(config, secrets, &self.clients);
        self.upstreams.load().require_none_lost(&next, config).map(|()| next).map_err(|failure| {
            Reason::ConfigInvalid
                .because(format!("nothing was reloaded, since agents would stop working: {}", failure.message))
        })
    }

    /// Uses them from the next request on.
    pub fn reload(&self, upstreams: Upstreams) {
        self.upstreams.store(upstreams.into());
    }

    pub fn secrets(&self) -> Arc<Secrets> {
        self.upstreams.load().secrets.clone()
    }

    /// Fails if the server has no key.
    pub fn model_server(&self, name: &str) -> Result<Arc<Server>, Failure> {
        self.upstreams.load().model_server(name)
    }

    /// Builds the route that serves one run's connections. It fails if the agent's model or a service has no key.
    /// Without a `ledger` it serves no model.
    pub fn route(
        &self,
        access: &AccessPolicy,
        repository: Option<&Revision>,
        ledger: Option<Arc<dyn Ledger>>,
        notices: mpsc::Sender<Notice>,
    ) -> Result<Arc<Route>, Failure> {
        let remote = repository.map(|revision| self.remote(access, revision, Rights::Fetch));
        self.build_route(access, remote, ledger, notices).map(Arc::new)
    }

    /// A route with nothing on it but the repository, where it lets through the one push that `permit` describes.
    pub fn route_for_push(
        &self,
        access: &AccessPolicy,
        repository: &Revision,
        permit: Arc<PushPermit>,
        notices: mpsc::Sender<Notice>,
    ) -> Result<Arc<Route>, Failure> {
        let remote = Some(self.remote(access, repository, Rights::Push));
        Ok(Arc::new(Route { push: Some(permit), ..self.build_route(&AccessPolicy::default(), remote, None, notices)? }))
    }

    /// Asks the git host for the branch and commit that `wanted` leaves open, and checks those that it names.
    pub async fn resolve(&self, access: &AccessPolicy, wanted: &Revision) -> Result<Revision, RemoteError> {
        self.remote(access, wanted, Rights::Fetch)?.resolve(wanted).await
    }

    /// Fails unless the agent may use the repository, and has a credential for any rights beyond fetching.
    pub fn remote(&self, access: &AccessPolicy, revision: &Revision, rights: Rights) -> Result<Remote, RemoteError> {
        Remote::new(&revision.url, &access.repository, rights, self)
    }

    /// The agents that would send the token that is meant for GitHub to another host.
    pub fn lenders_of_default_token<'a>(&self, config: &'a Config) -> impl Iterator<Item = &'a Name> {
        let is_set = self.secrets().get(DEFAULT_TOKEN_ENV).is_some();
        config
            .agents
            .iter()
            .filter(move |(_, agent)| is_set && agent.access.repository.lends_default_token())
            .map(|(name, _)| name)
    }

    fn build_route(
        &self,
        access: &AccessPolicy,
        remote: Option<Result<Remote, RemoteError>>,
        ledger: Option<Arc<dyn Ledger>>,
        notices: mpsc::Sender<Notice>,
    ) -> Result<Route, Failure> {
        let notices = Arc::new(Notices::new(notices));
        let egress = Arc::new(Egress::new(Policy::of(access), self.network.clone(), notices.clone()));
        let model = access.model_server.as_ref().zip(ledger);
        access.services.iter().try_for_each(|name| self.upstreams.load().service(name).map(drop))?;
        Ok(Route {
            model: model.map(|(name, ledger)| Model::new(name, self.upstreams.clone(), ledger, notices)).transpose()?,
            remote,
            push: None,
            services: access.services.clone(),
            upstreams: self.upstreams.clone(),
            web_fetch: access.web_fetch.then(|| WebFetch::new(egress.clone(), self.clients.tls.clone())),
            egress,
            budget: Budget::new(&self.memory),
        })
    }
}
