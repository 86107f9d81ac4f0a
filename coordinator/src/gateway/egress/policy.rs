//! An agent's `allow_hosts` and `allow_private_hosts`, and what they say about a destination.

use std::fmt;
use std::net::IpAddr;

use http::StatusCode;
use url::Host;

use super::address::{Scope, scope};
use crate::gateway::message::Rejection;
use crate::model::{AccessPolicy, HostList, parse_host};

const PUBLIC_KEY: &str = "allow_hosts";
const PRIVATE_KEY: &str = "allow_private_hosts";
/// The endings of names that are never public.
const PRIVATE_DOMAINS: [&str; 6] = [".localhost", ".local", ".localdomain", ".internal", ".lan", ".home.arpa"];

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
    public: HostList,
    private: HostList,
    ask_hosts: bool,
}

impl Destination {
    pub fn parse(host: &str, port: u16) -> Result<Self, Rejection> {
        let host =
            parse_host(host).ok_or_else(|| Rejection::new(StatusCode::BAD_REQUEST, "that is not a host's name"))?;
        Ok(Self { host, port })
    }

    /// The value of a `Host` header, which leaves out the scheme's default port.
    pub fn authority(&self, default_port: u16) -> String {
        if self.port == default_port { self.host.to_string() } else { self.to_string() }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

impl Policy {
    pub fn of(access: &AccessPolicy) -> Self {
        Self { public: access.public_hosts.clone(), private: access.private_hosts.clone(), ask_hosts: access.ask_hosts }
    }

    /// Whether a person may be asked about an unlisted host: only if, without a lookup, it seems to be public.
    pub fn may_ask_about(&self, destination: &Destination) -> bool {
        self.ask_hosts
            && match &destination.host {
                Host::Ipv4(address) => scope((*address).into()) == Scope::Public,
                Host::Ipv6(address) => scope((*address).into()) == Scope::Public,
                Host::Domain(name) => name.contains('.') && !PRIVATE_DOMAINS.iter().any(|end| name.ends_with(end)),
            }
    }

    pub fn check_name(&self, destination: &Destination) -> Result<(), Refusal> {
        if self.public.admits(&destination.host, destination.port)
            || self.private.admits(&destination.host, destination.port)
        {
            return Ok(());
        }
        let host = destination.host.to_string();
        let remedy = if host == "localhost" {
            line_with(PRIVATE_KEY, &self.private, destination)
        } else {
            line_with(PUBLIC_KEY, &self.public, &host)
        };
        Err(Refusal { message: format!("{destination} is not among the agent's allowed hosts"), remedy })
    }

    /// Refuses the host if any one of its addresses is forbidden, or is private while the host is not listed as such.
    pub fn check_addresses(&self, destination: &Destination, addresses: &[IpAddr]) -> Result<(), Refusal> {
        let refuse = |fault: &str, remedy| Err(Refusal { message: format!("{} {fault}", destination.host), remedy });
        match addresses.iter().copied().map(scope).max() {
            None => refuse("does not resolve", String::new()),
            Some(Scope::Public) => Ok(()),
            Some(Scope::Private) if self.private.admits(&destination.host, destination.port) => Ok(()),
            Some(Scope::Private) => {
                refuse("is at a private address", line_with(PRIVATE_KEY, &self.private, destination))
            }
            Some(Scope::Forbidden) => refuse("is at a link-local, multicast or reserved address", String::new()),
        }
    }
}

/// The line of configuration that adds `entry` to a list. It has the present entries too, so that it can be pasted.
fn line_with(key: &str, list: &HostList, entry: &impl ToString) -> String {
    let entry = entry.to_string();
    format!(
        "{key} = [{}]",
        list.entries().chain([&*entry]).map(|entry| format!("\"{entry}\"")).collect::<Vec<_>>().join(", ")
    )
}
