//! Compares a configuration that was read again with the one in use.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::{Config, Limits};

/// Keys and tables, such as `agents.app`.
pub struct Difference {
    pub changed: Vec<String>,
    pub needs_restart: Vec<String>,
}

impl Config {
    /// The configuration to use from now on: `read`, but for the settings that only a restart can change.
    pub fn succeeded_by(&self, read: &Self) -> (Self, Difference) {
        let next = Self {
            agent_files: read.agent_files.clone(),
            agents: read.agents.clone(),
            default_agents: read.default_agents,
            models: read.models.clone(),
            services: read.services.clone(),
            prices: read.prices.clone(),
            spending: read.spending.clone(),
            webhooks: read.webhooks.clone(),
            console: read.console.clone(),
            retention: read.retention.clone(),
            secrets: read.secrets.clone(),
            // These two are given to the operating system and to HTTP/2 at the start.
            limits: Limits { connections: self.limits.connections, calls: self.limits.calls, ..read.limits.clone() },
            tls: if read.tls.is_some() == self.tls.is_some() { read.tls.clone() } else { self.tls.clone() },
            ..self.clone()
        };
        let difference = Difference { changed: self.keys_unlike(&next), needs_restart: next.keys_unlike(read) };
        (next, difference)
    }

    fn keys_unlike(&self, other: &Self) -> Vec<String> {
        let (own, others) = (self.by_key(), other.by_key());
        let keys: BTreeSet<&String> = own.keys().chain(others.keys()).collect();
        keys.into_iter().filter(|key| own.get(*key) != others.get(*key)).cloned().collect()
    }

    /// Every value as text, by its key or by the two first parts of that.
    fn by_key(&self) -> BTreeMap<String, String> {
        let mut values = BTreeMap::new();
        for (key, value) in json!(self).as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            match value.as_object() {
                Some(table) => values.extend(table.iter().map(|(name, it)| (format!("{key}.{name}"), it.to_string()))),
                None => drop(values.insert(key.clone(), value.to_string())),
            }
        }
        // An agent's JSON leaves out what runs do not store.
        values.extend(self.agent_files.iter().map(|(name, agent)| (format!("agents.{name}"), format!("{agent:?}"))));
        values
    }
}
