//! The connection to the Docker daemon, the facts that are read from it once, and the conversion of its errors.

use bollard::errors::Error;
use cairn_shared::failure::chain;

use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::error::ErrorKind;

pub const NOT_FOUND: u16 = 404;
pub const CONFLICT: u16 = 409;

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";
const CALL_TIMEOUT_SECONDS: u64 = 120;

pub struct Daemon {
    pub api: bollard::Docker,
    pub id: String,
    pub memory: Option<u64>,
    pub cpus: i64,
    /// False on a kernel that does not account for swap.
    pub limits_swap: bool,
    /// Whether it is a Docker that starts a second copy of itself to set up each container's network, even an empty one.
    pub has_slow_networks: bool,
    host: String,
}

impl Daemon {
    pub async fn connect(configured: Option<&str>) -> Result<Self, SandboxError> {
        let from_environment = || std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let host = configured.map(str::to_owned).or_else(from_environment).unwrap_or_else(|| DEFAULT_HOST.to_owned());
        if !host.starts_with("unix://") && !host.starts_with('/') {
            return Err(SandboxErrorKind::ProviderRefused.because(format!(
                "Cairn reaches Docker only through a Unix socket, not {host}; set docker.host = \"{DEFAULT_HOST}\""
            )));
        }
        let connected = async {
            let api = bollard::Docker::connect_with_unix(&host, CALL_TIMEOUT_SECONDS, bollard::API_DEFAULT_VERSION)?;
            let api = api.negotiate_version().await?;
            api.info().await.map(|info| (api, info))
        };
        let (api, info) = connected.await.map_err(|error| unavailable(&host, error))?;
        let major_version = info.server_version.and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        Ok(Self {
            api,
            id: info.id.unwrap_or_default(),
            memory: info.mem_total.and_then(|bytes| bytes.try_into().ok()),
            cpus: info.ncpu.unwrap_or(1),
            limits_swap: info.swap_limit == Some(true),
            has_slow_networks: major_version.is_some_and(|major| (20..28).contains(&major)),
            host,
        })
    }

    /// Converts an error of Docker's. `action` completes the sentence "Docker could not ...".
    pub fn error(&self, action: &str, cause: Error) -> SandboxError {
        let Error::DockerResponseServerError { status_code, message } = cause else {
            return unavailable(&self.host, cause);
        };
        let is_transient = status_code >= 500 || status_code == CONFLICT;
        let kind = if is_transient { SandboxErrorKind::ProviderUnavailable } else { SandboxErrorKind::ProviderRefused };
        kind.because(format!("Docker could not {action}")).caused_by(message.trim())
    }

    /// Like `error`, for a call on a container that once existed, so that "not found" means the sandbox is lost.
    pub fn container_error(&self, action: &str, cause: Error) -> SandboxError {
        let (status, error) = (status(&cause), self.error(action, cause));
        match status {
            Some(NOT_FOUND) => error.into_kind(SandboxErrorKind::Lost),
            Some(CONFLICT) => error.into_kind(SandboxErrorKind::Unreachable),
            _ => error,
        }
    }
}

/// The HTTP status of Docker's answer, if it gave one.
pub fn status(error: &Error) -> Option<u16> {
    match error {
        Error::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

fn unavailable(host: &str, cause: Error) -> SandboxError {
    let remedy = if chain(&cause).contains("Permission denied") {
        "add the coordinator's user to the `docker` group"
    } else {
        "start Docker, or name its socket in docker.host or DOCKER_HOST"
    };
    SandboxErrorKind::ProviderUnavailable
        .because(format!("cannot reach the Docker daemon at {host}"))
        .caused_by(cause)
        .with_remedy(remedy)
}
