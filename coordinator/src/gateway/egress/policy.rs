//! An agent's `allow_hosts` and `allow_private_hosts`, and what they say about a destination.

use std::fmt;
use std::net::IpAddr;

use http::StatusCode;
use url::Host;

use super::address::{Scope, scope};
use crate::config::Agent;
use crate::gateway::message::Rejection;

const PUBLIC_KEY: &str = "allow_hosts";
const PRIVATE_KEY: &str = "allow_private_hosts";
const LONGEST_NAME: usize = 253;

#[derive(Clone, Debug)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

pub struct Refusal {
    pub message: String,
    /// The line of configuration that would allow it. Empty if none would.
    pub remedy: String,
}

pub struct Policy {
    public: List,
    private: List,
}

struct List {
    key: &'static str,
    rules: Vec<Rule>,
}

struct Rule {
    text: String,
    hosts: Hosts,
    port: Option<u16>,
}

enum Hosts {
    Any,
    /// With its leading dot.
    Below(String),
    Exactly(Host),
}

impl Destination {
    pub fn parse(host: &str, port: u16) -> Result<Self, Rejection> {
        let host =
            parse_host(host).ok_or_else(|| Rejection::new(StatusCode::BAD_REQUEST, "that is not a host's name"))?;
        Ok(Self { host, port })
    }

    /// As the `Host` header has it.
    pub fn authority(&self, usual_port: u16) -> String {
        if self.port == usual_port { self.host.to_string() } else { self.to_string() }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

impl Policy {
    /// An error is the key at fault, and the rest of a sentence about it.
    pub fn of(agent: &Agent) -> Result<Self, (&'static str, String)> {
        let public = List::parse(PUBLIC_KEY, &agent.allow_hosts)?;
        let private = List::parse(PRIVATE_KEY, &agent.allow_private_hosts)?;
        if let Some(rule) = private.rules.iter().find(|rule| !matches!(rule.hosts, Hosts::Exactly(_))) {
            return Err((PRIVATE_KEY, format!("has {:?}; name each private host in full", rule.text)));
        }
        Ok(Self { public, private })
    }

    pub fn check_name(&self, destination: &Destination) -> Result<(), Refusal> {
        if self.public.admits(destination) || self.private.admits(destination) {
            return Ok(());
        }
        let host = destination.host.to_string();
        let remedy = if host == "localhost" { self.private.with(destination) } else { self.public.with(&host) };
        Err(Refusal { message: format!("{destination} is not among the agent's allowed hosts"), remedy })
    }

    /// One address that is not allowed spoils them all.
    pub fn check_addresses(&self, destination: &Destination, addresses: &[IpAddr]) -> Result<(), Refusal> {
        let refuse = |fault: &str, remedy| Err(Refusal { message: format!("{} {fault}", destination.host), remedy });
        match addresses.iter().copied().map(scope).max() {
            None => refuse("does not resolve", String::new()),
            Some(Scope::Public) => self.check_name(destination),
            Some(Scope::Private) if self.private.admits(destination) => Ok(()),
            Some(Scope::Private) => refuse("is at a private address", self.private.with(destination)),
            Some(Scope::Forbidden) => refuse("is at a link-local, multicast or reserved address", String::new()),
        }
    }
}

impl List {
    fn parse(key: &'static str, entries: &[String]) -> Result<Self, (&'static str, String)> {
        let advice = "write a name such as \"example.org\", \"*.example.org\" or \"example.org:443\", and not a URL";
        let rules =
            entries.iter().map(|text| Rule::parse(text).ok_or_else(|| (key, format!("has {text:?}; {advice}"))));
        Ok(Self { key, rules: rules.collect::<Result<_, _>>()? })
    }

    fn admits(&self, destination: &Destination) -> bool {
        self.rules.iter().any(|rule| rule.admits(destination))
    }

    /// The whole line, so that pasting it loses none of the present entries.
    fn with(&self, entry: &impl ToString) -> String {
        let entries = self.rules.iter().map(|rule| rule.text.clone()).chain([entry.to_string()]);
        format!("{} = [{}]", self.key, entries.map(|entry| format!("\"{entry}\"")).collect::<Vec<_>>().join(", "))
    }
}

impl Rule {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let (hosts, port) = match text.rsplit_once(':') {
            // A bare IPv6 address has colons of its own.
            Some((hosts, port)) if hosts.ends_with(']') || !hosts.contains(':') => (hosts, Some(port.parse().ok()?)),
            _ => (text, None),
        };
        let hosts = match hosts.strip_prefix("*.").map(parse_host) {
            None if hosts == "*" => Hosts::Any,
            None => Hosts::Exactly(hosts.parse().map(Host::Ipv6).ok().or_else(|| parse_host(hosts))?),
            Some(Some(Host::Domain(name))) => Hosts::Below(format!(".{name}")),
            Some(_) => return None,
        };
        Some(Self { text: text.to_owned(), hosts, port })
    }

    fn admits(&self, destination: &Destination) -> bool {
        self.port.is_none_or(|port| port == destination.port)
            && match &self.hosts {
                Hosts::Any => true,
                Hosts::Below(suffix) => matches!(&destination.host, Host::Domain(name) if name.ends_with(suffix)),
                Hosts::Exactly(host) => *host == destination.host,
            }
    }
}

/// As a browser would read it, so that `0x7f.1` and `2130706433` are seen for the addresses that they are.
fn parse_host(text: &str) -> Option<Host> {
    let host = Host::parse(text.strip_suffix('.').unwrap_or(text)).ok()?;
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    match &host {
        Host::Domain(name) if name.len() > LONGEST_NAME || !name.split('.').all(is_label) => None,
        _ => Some(host),
    }
}
