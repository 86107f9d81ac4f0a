//! Turns an agent as it is written into the parts that the rest of the server uses.

use cairn_shared::Failure;
use cairn_shared::harness::HarnessKind;

use super::{AgentFile, McpServerFile, RepositoryFile};
use crate::config::{InvalidSetting, check};
use crate::model::repository::{RepositoryPolicy, RepositoryUrl, UrlPattern, parse_branch};
use crate::model::{
    AccessPolicy, Agent, AgentCoreRuntime, AgentCoreSettings, ContainerSettings, HarnessSettings, HostList, McpServer,
    Name, ProviderKind, ProviderSettings,
};

const DEFAULT_QUALIFIER: &str = "DEFAULT";

impl AgentFile {
    pub fn parse(&self) -> Result<Agent, InvalidSetting> {
        let defaults = Self::default();
        let owners: Result<_, _> = self.owners.iter().map(|owner| Name::parse("owners", owner)).collect();
        Ok(Agent {
            harness: self.harness_settings(),
            access: self.access_policy()?,
            provider: self.provider_settings()?,
            environment: self.environment()?,
            timeout: self.timeout,
            warm: self.warm,
            spare: self.spare,
            keep_checkpoints: self.keep_checkpoints,
            keep_salvage: self.keep_salvage,
            answer_within: self.answer_within,
            owners: owners
                .map_err(|failure: Failure| InvalidSetting::new("owners", format!("is wrong: {}", failure.message)))?,
            needs_current_replicas: !self.ask.is_empty()
                || self.model_server.is_some()
                || self.provider == ProviderKind::Kubernetes
                || (self.harness == Some(HarnessKind::Codex)
                    && (self.max_steps.is_some() || self.budget_usd.is_some()))
                || self.ask_hosts
                || self.answer_within != defaults.answer_within
                || self.keep_salvage != defaults.keep_salvage
                || self.context_window.is_some()
                || self.project_settings
                || self.extensions.is_some()
                || !self.codex_config.is_empty()
                || !self.all_services().is_empty()
                || self.repository.as_ref().is_some_and(|repository| repository.github_app.is_some()),
            exclude: self.exclude.clone(),
            json: serde_json::to_string(self).map_err(|error| InvalidSetting::new("harness", error.to_string()))?,
        })
    }

    fn harness_settings(&self) -> HarnessSettings {
        let has_own_network = self.network != "none" || self.direct_model;
        let mcp_server = |(name, McpServerFile { command, args, env, url, service })| match (command, service) {
            (Some(program), _) => (name, McpServer::Command { program, args, env }),
            (None, Some(service)) => (name, McpServer::Service(service)),
            (None, None) => (name, McpServer::Url(url.unwrap_or_default())),
        };
        HarnessSettings {
            kind: self.harness_kind(),
            model: self.model.clone(),
            system_prompt: self.system_prompt.clone(),
            instructions: self.instructions.clone(),
            allowed_tools: self.allowed_tools.clone(),
            denied_tools: self.denied_tools.clone(),
            mcp_servers: self.mcp_servers.clone().into_iter().map(mcp_server).collect(),
            max_steps: self.max_steps,
            budget_usd: self.budget_usd,
            reasoning_effort: self.reasoning_effort.clone(),
            ask: self.ask.clone(),
            context_window: self.context_window,
            project_settings: self.project_settings,
            extensions: self.extensions.clone(),
            codex_config: self.codex_settings().iter().map(|(key, value)| format!("{key}={value}")).collect(),
            env: self.env.clone(),
            env_from: self.env_from.clone(),
            start: self.start.as_deref().map(super::environment::with_lf),
            direct_model: self.direct_model,
            uses_proxy: !has_own_network
                || !self.allow_hosts.is_empty()
                || !self.allow_private_hosts.is_empty()
                || self.ask_hosts,
        }
    }

    fn access_policy(&self) -> Result<AccessPolicy, InvalidSetting> {
        let public_hosts = host_list("allow_hosts", &self.allow_hosts)?;
        let private_hosts = host_list("allow_private_hosts", &self.allow_private_hosts)?;
        if let Some(entry) = private_hosts.first_wildcard() {
            let message = format!("has {entry:?}; name each private host in full");
            return Err(InvalidSetting::new("allow_private_hosts", message));
        }
        Ok(AccessPolicy {
            model_server: self.chosen_model_server().map(str::to_owned),
            public_hosts,
            private_hosts,
            ask_hosts: self.ask_hosts,
            web_fetch: self.web_fetch,
            services: self.all_services(),
            repository: self.repository.as_ref().map(RepositoryFile::parse).transpose()?.unwrap_or_default(),
        })
    }

    fn provider_settings(&self) -> Result<ProviderSettings, InvalidSetting> {
        let container = ContainerSettings {
            image: self.image.clone(),
            cpus: self.cpus,
            memory: self.memory,
            processes: self.processes,
            storage: self.storage,
            workspace_size: self.workspace_size,
            home_size: self.home_size,
            state_size: self.state_size,
            tmp_size: self.tmp_size,
            network: self.network.clone(),
        };
        match self.provider {
            ProviderKind::Docker => Ok(ProviderSettings::Docker(container)),
            ProviderKind::Kubernetes => {
                Ok(ProviderSettings::Kubernetes(container, self.pod.clone().unwrap_or_default().into()))
            }
            ProviderKind::AgentCore => {
                let qualifier = self.runtime_qualifier.as_deref().unwrap_or(DEFAULT_QUALIFIER);
                let message = "must be the name of one of the runtime's endpoints, such as DEFAULT";
                check(AgentCoreRuntime::is_valid_qualifier(qualifier), "runtime_qualifier", message)?;
                let message = "must look like arn:aws:bedrock-agentcore:REGION:ACCOUNT:runtime/ID";
                let runtime = AgentCoreRuntime::new(self.runtime_arn.as_deref().unwrap_or_default(), qualifier)
                    .ok_or_else(|| InvalidSetting::new("runtime_arn", message))?;
                Ok(ProviderSettings::AgentCore(AgentCoreSettings { runtime, lifetime: self.runtime_lifetime.0 }))
            }
        }
    }
}

impl RepositoryFile {
    fn parse(&self) -> Result<RepositoryPolicy, InvalidSetting> {
        let bad = |part: &'static str| {
            move |failure: Failure| InvalidSetting::new("repository", format!("has a bad {part}: {}", failure.message))
        };
        let own = self.url.as_deref().map(RepositoryUrl::parse).transpose().map_err(bad("url"))?;
        let allowed = self.allow_urls.iter().map(|pattern| UrlPattern::parse(pattern));
        Ok(RepositoryPolicy {
            own: self.url.clone().zip(own),
            allowed: allowed.collect::<Result<_, _>>().map_err(bad("entry in allow_urls"))?,
            branch: parse_branch(self.branch.as_deref().unwrap_or_default()).map_err(bad("branch"))?,
            token_env: self.token_env.clone(),
            write_token_env: self.write_token_env.clone(),
            github_app: self.github_app.clone(),
            depth: self.depth,
        })
    }
}

fn host_list(key: &str, entries: &[String]) -> Result<HostList, InvalidSetting> {
    let advice = "write a name such as \"example.org\", \"*.example.org\" or \"example.org:443\", and not a URL";
    HostList::parse(entries).map_err(|entry| InvalidSetting::new(key, format!("has {entry:?}; {advice}")))
}
