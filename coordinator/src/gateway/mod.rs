//! The proxy that carries a sandbox's requests to its model, its repository and its allowed hosts.
//!
//! Credentials are added here, so that the sandbox never has them. All that a sandbox sends is untrusted.

mod budget;
mod clients;
mod egress;
mod git;
mod message;
mod model;
mod notice;
mod proxy;
mod route;
mod web_fetch;

use std::sync::Arc;

use cairn_shared::Failure;
use tokio::sync::mpsc;

use self::budget::{Budget, Pool};
use self::clients::Clients;
use self::egress::{Egress, Policy};
pub use self::egress::{HostQuestion, Network, SystemNetwork};
use self::git::Remote;
pub use self::git::{RemoteError, RemoteErrorKind};
use self::model::Model;
use self::notice::Notices;
pub use self::notice::{HostRefusal, Notice};
pub use self::route::Route;
use self::web_fetch::WebFetch;
use crate::config::{Config, Models};
use crate::model::AccessPolicy;
use crate::model::repository::Revision;
use crate::support::secret::Secrets;

pub struct Gateway {
    models: Models,
    secrets: Secrets,
    clients: Clients,
    network: Arc<dyn Network>,
    memory: Pool,
}

impl Gateway {
    pub fn new(config: &Config) -> Result<Self, Failure> {
        Self::with(config, Secrets::from_environment(), Arc::new(SystemNetwork))
    }

    /// Like `new`, with given secrets and network. `network` is used only for hosts that the sandbox chooses.
    pub fn with(config: &Config, secrets: Secrets, network: Arc<dyn Network>) -> Result<Self, Failure> {
        Ok(Self { models: config.models.clone(), secrets, clients: Clients::new()?, network, memory: Pool::new() })
    }

    /// Builds the route that serves one run's connections. It fails if the agent's model has no key.
    pub fn route(
        &self,
        access: &AccessPolicy,
        repository: Option<&Revision>,
        notices: mpsc::Sender<Notice>,
    ) -> Result<Arc<Route>, Failure> {
        let notices = Arc::new(Notices::new(notices));
        let egress = Arc::new(Egress::new(Policy::of(access), self.network.clone(), notices.clone()));
        Ok(Arc::new(Route {
            model: Model::for_agent(access, &self.models, &self.secrets, &self.clients, notices)?,
            remote: repository.map(|revision| self.remote(access, revision)),
            web_fetch: access.web_fetch.then(|| WebFetch::new(egress.clone(), self.clients.tls.clone())),
            egress,
            budget: Budget::new(&self.memory),
        }))
    }

    /// Asks the git host for the branch and commit that `wanted` leaves open, and checks those that it names.
    pub async fn resolve(&self, access: &AccessPolicy, wanted: &Revision) -> Result<Revision, RemoteError> {
        self.remote(access, wanted)?.resolve(wanted).await
    }

    fn remote(&self, access: &AccessPolicy, revision: &Revision) -> Result<Remote, RemoteError> {
        Remote::new(&revision.url, &access.repository, &self.clients, &self.secrets)
    }
}
