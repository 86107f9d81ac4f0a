//! The stubs of every service, over one connection.

use crate::v1::agent_service_client::AgentServiceClient;
use crate::v1::audit_service_client::AuditServiceClient;
use crate::v1::checkpoint_service_client::CheckpointServiceClient;
use crate::v1::configuration_service_client::ConfigurationServiceClient;
use crate::v1::environment_service_client::EnvironmentServiceClient;
use crate::v1::overview_service_client::OverviewServiceClient;
use crate::v1::publish_service_client::PublishServiceClient;
use crate::v1::request_service_client::RequestServiceClient;
use crate::v1::run_service_client::RunServiceClient;
use crate::v1::schedule_service_client::ScheduleServiceClient;
use crate::v1::session_service_client::SessionServiceClient;
use crate::v1::sign_in_service_client::SignInServiceClient;
use crate::v1::store_service_client::StoreServiceClient;
use crate::v1::token_service_client::TokenServiceClient;
use crate::v1::usage_service_client::UsageServiceClient;
use crate::v1::visit_service_client::VisitServiceClient;
use crate::v1::webhook_service_client::WebhookServiceClient;
use crate::{Error, Result, Transport};

/// The most items that the server puts in a page.
pub const PAGE_SIZE: i32 = 1000;

/// Clones share one connection. If it is lost, the next call opens another.
#[derive(Clone)]
pub struct Client {
    pub(crate) transport: Transport,
    pub(crate) names_owner: bool,
}

impl Client {
    /// Whether its calls say whose sessions they are for.
    pub fn names_owner(&self) -> bool {
        self.names_owner
    }

    pub fn agents(&self) -> AgentServiceClient<Transport> {
        AgentServiceClient::new(self.transport.clone())
    }

    pub fn environments(&self) -> EnvironmentServiceClient<Transport> {
        EnvironmentServiceClient::new(self.transport.clone())
    }

    pub fn sessions(&self) -> SessionServiceClient<Transport> {
        SessionServiceClient::new(self.transport.clone())
    }

    pub fn runs(&self) -> RunServiceClient<Transport> {
        RunServiceClient::new(self.transport.clone())
    }

    pub fn requests(&self) -> RequestServiceClient<Transport> {
        RequestServiceClient::new(self.transport.clone())
    }

    pub fn visits(&self) -> VisitServiceClient<Transport> {
        VisitServiceClient::new(self.transport.clone())
    }

    pub fn publishing(&self) -> PublishServiceClient<Transport> {
        PublishServiceClient::new(self.transport.clone())
    }

    pub fn checkpoints(&self) -> CheckpointServiceClient<Transport> {
        CheckpointServiceClient::new(self.transport.clone())
    }

    pub fn schedules(&self) -> ScheduleServiceClient<Transport> {
        ScheduleServiceClient::new(self.transport.clone())
    }

    pub fn store(&self) -> StoreServiceClient<Transport> {
        StoreServiceClient::new(self.transport.clone())
    }

    pub fn usage(&self) -> UsageServiceClient<Transport> {
        UsageServiceClient::new(self.transport.clone())
    }

    pub fn audit(&self) -> AuditServiceClient<Transport> {
        AuditServiceClient::new(self.transport.clone())
    }

    pub fn webhooks(&self) -> WebhookServiceClient<Transport> {
        WebhookServiceClient::new(self.transport.clone())
    }

    pub fn configuration(&self) -> ConfigurationServiceClient<Transport> {
        ConfigurationServiceClient::new(self.transport.clone())
    }

    pub fn overview(&self) -> OverviewServiceClient<Transport> {
        OverviewServiceClient::new(self.transport.clone())
    }

    pub fn sign_ins(&self) -> SignInServiceClient<Transport> {
        SignInServiceClient::new(self.transport.clone())
    }

    pub fn tokens(&self) -> TokenServiceClient<Transport> {
        TokenServiceClient::new(self.transport.clone())
    }
}

/// Up to `limit` items of a paged list. `fetch` takes a page token, and returns that page and the next token.
pub async fn pages<T>(limit: usize, fetch: impl AsyncFn(String) -> Result<(Vec<T>, String)>) -> Result<Vec<T>> {
    let (mut items, mut token) = (Vec::new(), String::new());
    loop {
        let (page, next) = fetch(token).await?;
        items.extend(page);
        if next.is_empty() || items.len() >= limit {
            items.truncate(limit);
            return Ok(items);
        }
        token = next;
    }
}

/// Unwraps a field that the API always sets.
pub fn required<T>(field: Option<T>) -> Result<T> {
    field.ok_or(Error::IncompleteReply)
}
