//! `AgentService`.

use cairn_shared::proto::v1::agent_service_server::AgentService;
use cairn_shared::proto::v1::{GetAgentRequest, GetAgentResponse, ListAgentsRequest, ListAgentsResponse};
use tonic::Request;

use super::paging::Page;
use super::{Api, Reply, messages, reply};
use crate::model::Name;

#[tonic::async_trait]
impl AgentService for Api {
    async fn get_agent(&self, request: Request<GetAgentRequest>) -> Reply<GetAgentResponse> {
        let name = Name::parse("agents", &request.get_ref().name)?;
        reply(GetAgentResponse { agent: Some(messages::agent(&name, self.coordinator.config.agent(&name)?)) })
    }

    async fn list_agents(&self, request: Request<ListAgentsRequest>) -> Reply<ListAgentsResponse> {
        let page = Page::new(request.get_ref().page_size, &request.get_ref().page_token)?;
        let rest = self.coordinator.config.agents.iter().filter(|(name, _)| name.as_str().as_bytes() > &*page.after);
        let (agents, next_page_token) =
            page.fill(rest.map(|(name, agent)| (name.as_str(), messages::agent(name, agent))));
        reply(ListAgentsResponse { agents, next_page_token })
    }
}
