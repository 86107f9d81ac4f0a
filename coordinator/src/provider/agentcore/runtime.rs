//! Which runtime, and which of its endpoints, a sandbox is in.

use std::fmt;

use cairn_shared::{Failure, Reason};

use crate::config::Agent;

const DEFAULT_QUALIFIER: &str = "DEFAULT";

/// Its text form is a sandbox's locator.
#[derive(Clone, Debug)]
pub struct Runtime {
    pub arn: String,
    pub qualifier: String,
    pub region: String,
    domain: &'static str,
}

impl Runtime {
    /// The error has the agent's key that is wrong, and what is wrong with it.
    pub fn of(agent: &Agent) -> Result<Self, (&'static str, &'static str)> {
        let qualifier = agent.runtime_qualifier.as_deref().unwrap_or(DEFAULT_QUALIFIER);
        if !is_plain(qualifier) {
            return Err(("runtime_qualifier", "must be the name of one of the runtime's endpoints, such as DEFAULT"));
        }
        Self::new(agent.runtime_arn.as_deref().unwrap_or_default(), qualifier)
            .ok_or(("runtime_arn", "must look like arn:aws:bedrock-agentcore:REGION:ACCOUNT:runtime/ID"))
    }

    pub fn from_locator(locator: &str) -> Result<Self, Failure> {
        let runtime = locator.split_once(' ').and_then(|(arn, qualifier)| Self::new(arn, qualifier));
        runtime.ok_or_else(|| Reason::Internal.because(format!("{locator:?} names no AgentCore runtime")))
    }

    fn new(arn: &str, qualifier: &str) -> Option<Self> {
        let ["arn", partition, "bedrock-agentcore", region, account, resource] = arn.split(':').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        [partition, region, account, resource.strip_prefix("runtime/")?].into_iter().all(is_plain).then(|| Self {
            arn: arn.to_owned(),
            qualifier: qualifier.to_owned(),
            region: region.to_owned(),
            domain: if partition == "aws-cn" { "amazonaws.com.cn" } else { "amazonaws.com" },
        })
    }

    pub fn public_endpoint(&self) -> String {
        format!("https://bedrock-agentcore.{}.{}", self.region, self.domain)
    }

    pub fn websocket_path(&self) -> String {
        format!("/runtimes/{}/ws?qualifier={}", self.arn.replace(':', "%3A").replace('/', "%2F"), self.qualifier)
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.arn, self.qualifier)
    }
}

/// Such a word needs no escaping in a URL.
fn is_plain(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
