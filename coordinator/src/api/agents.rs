//! `AgentService`.

use cairn_shared::proto::v1::agent_service_server::AgentService;
use cairn_shared::proto::v1::{self, GetAgentRequest, GetAgentResponse, ListAgentsRequest, ListAgentsResponse};
use tonic::Request;

use super::paging::Page;
use super::{Api, Reply, reply};
use crate::config::{Agent, ProviderKind};
use crate::name::Name;

#[tonic::async_trait]
impl AgentService for Api {
    async fn get_agent(&self, request: Request<GetAgentRequest>) -> Reply<GetAgentResponse> {
        let name = Name::parse("agents", &request.get_ref().name)?;
        reply(GetAgentResponse { agent: Some(show(name.as_str(), self.coordinator.config.agent(name.as_str())?)) })
    }

    async fn list_agents(&self, request: Request<ListAgentsRequest>) -> Reply<ListAgentsResponse> {
        let page = Page::new(request.get_ref().page_size, &request.get_ref().page_token)?;
        let rest = self.coordinator.config.agents.iter().filter(|(name, _)| name.as_bytes() > &*page.after);
        let (agents, next_page_token) = page.fill(rest.map(|(name, agent)| (name, show(name, agent))));
        reply(ListAgentsResponse { agents, next_page_token })
    }
}

fn show(name: &str, agent: &Agent) -> v1::Agent {
    v1::Agent {
        name: format!("agents/{name}"),
        harness: v1::Harness::from(agent.harness()).into(),
        model: agent.model.clone().unwrap_or_default(),
        provider: agent.provider.name().to_owned(),
        image: if agent.provider == ProviderKind::Docker { agent.image.clone() } else { String::new() },
        timeout: agent.timeout.0.try_into().ok(),
        warm: agent.warm.0.try_into().ok(),
        allow_hosts: agent.allow_hosts.clone(),
        repository_url: agent.repository.as_ref().and_then(|repository| repository.url.clone()).unwrap_or_default(),
    }
}
