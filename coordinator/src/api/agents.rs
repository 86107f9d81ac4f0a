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
        let (caller, request) = self.open(request)?;
        let name = Name::parse("agents", &request.name)?;
        reply(GetAgentResponse { agent: Some(messages::agent(&name, &*caller.agent(&name)?)) })
    }

    async fn list_agents(&self, request: Request<ListAgentsRequest>) -> Reply<ListAgentsResponse> {
        let (caller, request) = self.open(request)?;
        let (page, config) = (Page::new(request.page_size, &request.page_token)?, caller.config());
        let rest = config
            .agents
            .iter()
            .filter(|(name, agent)| name.as_str().as_bytes() > &*page.after && caller.may_see(agent));
        let (agents, next_page_token) =
            page.fill(rest.map(|(name, agent)| (name.as_str(), messages::agent(name, agent))));
        reply(ListAgentsResponse { agents, next_page_token })
    }
}
