//! The entries of `allow_hosts` and `allow_private_hosts`.

use url::Host;

const LONGEST_NAME: usize = 253;

#[derive(Clone, Debug, Default)]
pub struct HostList {
    rules: Vec<Rule>,
}

#[derive(Clone, Debug)]
struct Rule {
    text: String,
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Clone, Debug)]
enum Hosts {
    Any,
    /// Names that end in this suffix, which begins with a dot.
    Below(String),
    Exactly(Host),
}

impl HostList {
    /// Parses the entries, or returns the first that is invalid.
    pub fn parse(entries: &[String]) -> Result<Self, &String> {
        Ok(Self { rules: entries.iter().map(|text| Rule::parse(text).ok_or(text)).collect::<Result<_, _>>()? })
    }

    pub fn any() -> Self {
        Self { rules: vec![Rule { text: "*".to_owned(), hosts: Hosts::Any, port: None }] }
    }

    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().map(|rule| rule.text.as_str())
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// The first entry that stands for more than one host.
    pub fn first_wildcard(&self) -> Option<&str> {
        self.rules.iter().find(|rule| !matches!(rule.hosts, Hosts::Exactly(_))).map(|rule| rule.text.as_str())
    }

    pub fn admits(&self, host: &Host, port: u16) -> bool {
        self.rules.iter().any(|rule| rule.admits(host, port))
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

    fn admits(&self, host: &Host, port: u16) -> bool {
        self.port.is_none_or(|allowed| allowed == port)
            && match &self.hosts {
                Hosts::Any => true,
                Hosts::Below(suffix) => matches!(host, Host::Domain(name) if name.ends_with(suffix)),
                Hosts::Exactly(allowed) => allowed == host,
            }
    }
}

/// Reads a host as a browser would, so that `0x7f.1` and `2130706433` are seen for the addresses that they are.
pub fn parse_host(text: &str) -> Option<Host> {
    let host = Host::parse(text.strip_suffix('.').unwrap_or(text)).ok()?;
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    match &host {
        Host::Domain(name) if name.len() > LONGEST_NAME || !name.split('.').all(is_label) => None,
        _ => Some(host),
    }
}
