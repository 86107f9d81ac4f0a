//! `ConfigurationService`.

use cairn_shared::proto::v1::configuration_service_server::ConfigurationService;
use cairn_shared::proto::v1::{self, ReloadConfigurationRequest, ReloadConfigurationResponse, RunError};
use tonic::Request;

use super::{Api, Reply, reply};
use crate::engine::reload;
use crate::model::Reload;

#[tonic::async_trait]
impl ConfigurationService for Api {
    async fn reload_configuration(
        &self,
        request: Request<ReloadConfigurationRequest>,
    ) -> Reply<ReloadConfigurationResponse> {
        let (caller, _) = self.open(request)?;
        let message = |Reload { replica, changed, needs_restart, error }| v1::Reload {
            replica,
            changed,
            needs_restart,
            error: error.map(|(reason, message)| RunError { reason, message }),
        };
        reply(ReloadConfigurationResponse {
            reloads: reload::everywhere(&caller).await?.into_iter().map(message).collect(),
        })
    }
}
