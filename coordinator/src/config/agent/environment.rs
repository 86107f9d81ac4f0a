//! An agent's `setup` keys.

use std::path::{Component, Path};
use std::sync::Arc;

use cairn_shared::harness::HarnessKind;

use super::AgentFile;
use crate::config::{InvalidSetting, check, is_variable_name};
use crate::model::Environment;
use crate::support::units::Span;

const MAX_FILES: usize = 100;

impl AgentFile {
    pub(super) fn environment(&self) -> Result<Option<Environment>, InvalidSetting> {
        let Some(script) = self.setup.as_deref().map(with_lf) else { return Ok(None) };
        let builder = self.builder().parse().map_err(|error| match error.key.concat().strip_prefix("allow_") {
            Some(hosts) => InvalidSetting::new(&format!("setup_{hosts}"), error.message),
            None => error,
        })?;
        let depth = self.repository.as_ref().and_then(|repository| repository.depth);
        let hosts = (&self.setup_hosts, &self.setup_private_hosts, &self.network);
        let settings = (&script, hosts, &self.setup_env_from, &self.setup_files, &self.env, &self.exclude, depth);
        Ok(Some(Environment {
            settings: serde_json::to_string(&settings)
                .map_err(|error| InvalidSetting::new("setup", error.to_string()))?,
            script,
            files: self.setup_files.clone(),
            max_age: self.setup_max_age,
            builder: Arc::new(builder),
        }))
    }

    /// The agent that runs the script. It has this one's sandbox and repository, and none of its other rights.
    fn builder(&self) -> Self {
        let own = self.clone();
        Self {
            env: own.env,
            env_from: own.setup_env_from,
            allow_hosts: own.setup_hosts,
            allow_private_hosts: own.setup_private_hosts,
            repository: own.repository,
            exclude: own.exclude,
            timeout: own.timeout,
            warm: Span::seconds(0),
            keep_salvage: Span::seconds(0),
            provider: own.provider,
            image: own.image,
            cpus: own.cpus,
            memory: own.memory,
            processes: own.processes,
            storage: own.storage,
            workspace_size: own.workspace_size,
            home_size: own.home_size,
            state_size: own.state_size,
            tmp_size: own.tmp_size,
            network: own.network,
            pod: own.pod,
            runtime_arn: own.runtime_arn,
            runtime_qualifier: own.runtime_qualifier,
            runtime_lifetime: own.runtime_lifetime,
            ..Self::new(HarnessKind::Shell)
        }
    }

    pub(super) fn validate_environment(&self) -> Result<(), InvalidSetting> {
        for (key, script) in [("setup", &self.setup), ("start", &self.start)] {
            let is_script = script.as_ref().is_none_or(|it| !it.trim().is_empty() && !it.contains('\0'));
            check(is_script, key, "is empty or has a NUL; write a bash script, or remove it")?;
        }
        for (key, is_set) in [
            ("setup_hosts", !self.setup_hosts.is_empty()),
            ("setup_private_hosts", !self.setup_private_hosts.is_empty()),
            ("setup_env_from", !self.setup_env_from.is_empty()),
            ("setup_files", !self.setup_files.is_empty()),
            ("setup_max_age", self.setup_max_age != Self::default().setup_max_age),
        ] {
            check(!is_set || self.setup.is_some(), key, "has no effect without a setup script; add one, or remove it")?;
        }
        check(!self.setup_max_age.0.is_zero(), "setup_max_age", "must be more than 0s")?;
        let are_variables = self.setup_env_from.iter().all(|name| !name.is_empty() && is_variable_name(name));
        check(are_variables, "setup_env_from", "must list the names of variables")?;
        check(self.setup_files.len() <= MAX_FILES, "setup_files", "has more than 100 paths; name their folder")?;
        for path in &self.setup_files {
            let is_below = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            let is_plain = Path::new(path).components().all(is_below) && Path::new(path).file_name().is_some();
            let message =
                format!("has {path:?}; name a file or a folder from the top of the repository, with no wildcard");
            check(is_plain && !path.contains(['*', '?']), "setup_files", &message)?;
        }
        let message = "needs a repository to find them in; add one, or remove it";
        check(self.setup_files.is_empty() || self.repository.is_some(), "setup_files", message)
    }
}

/// A script in a file with CRLF line ends has them too, and bash would take each as part of a command.
pub(super) fn with_lf(script: &str) -> String {
    script.replace("\r\n", "\n")
}
