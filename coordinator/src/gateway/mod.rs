//! The sandbox's only way out: to its model, its repository and its allowed hosts.
//!
//! Credentials are added here, so that none is ever inside. All that a sandbox sends is untrusted.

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
use cairn_shared::proto::format::v1::RepositoryPin;
use tokio::sync::mpsc;

use self::budget::{Budget, Pool};
use self::clients::Clients;
use self::egress::{Egress, Policy};
pub use self::egress::{Network, SystemNetwork};
use self::model::Model;
pub use self::notice::Notice;
use self::notice::Notices;
pub use self::route::Route;
use self::web_fetch::WebFetch;
use crate::config::{Agent, Config, Models};
use crate::repository::{self, Location, Remote};
use crate::secret::Secrets;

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

    /// `network` carries all that goes to hosts of the sandbox's own choosing.
    pub fn with(config: &Config, secrets: Secrets, network: Arc<dyn Network>) -> Result<Self, Failure> {
        Ok(Self { models: config.models.clone(), secrets, clients: Clients::new()?, network, memory: Pool::new() })
    }

    /// What one run's sandbox can reach.
    pub fn route(
        &self,
        agent: &Agent,
        repository: Option<&RepositoryPin>,
        notices: mpsc::Sender<Notice>,
    ) -> Result<Arc<Route>, Failure> {
        let notices = Arc::new(Notices::new(notices));
        let policy = Policy::of(agent).map_err(|(key, fault)| Failure::internal(format!("{key} {fault}")))?;
        Ok(Arc::new(Route {
            model: Model::for_agent(agent, &self.models, &self.secrets, &self.clients, notices.clone())?,
            remote: repository.map(|pin| self.remote(agent, pin)),
            egress: Egress::new(policy, self.network.clone(), notices),
            web_fetch: agent.web_fetch.then(|| WebFetch::new(self.clients.tls.clone())),
            budget: Budget::new(&self.memory),
        }))
    }

    /// Asks the remote, and fills in the branch and the commit.
    pub async fn resolve(&self, agent: &Agent, wanted: &RepositoryPin) -> Result<RepositoryPin, Failure> {
        self.remote(agent, wanted)?.resolve(wanted).await
    }

    fn remote(&self, agent: &Agent, pin: &RepositoryPin) -> Result<Remote, Failure> {
        let location = Location::parse(&pin.url)?;
        Remote::new(self.clients.choose(location.is_loopback()), location, agent, &self.secrets)
    }
}

/// Checks an agent's hosts and repository. An error is the key at fault, and the rest of a sentence about it.
pub fn validate(agent: &Agent) -> Result<(), (&'static str, String)> {
    Policy::of(agent)?;
    repository::validate(agent).map_err(|fault| ("repository", fault))
}
