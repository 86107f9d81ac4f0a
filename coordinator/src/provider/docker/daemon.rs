//! The connection to Docker, what never changes about it, and its errors in Cairn's terms.

use bollard::errors::Error;
use cairn_shared::failure::chain;
use cairn_shared::{Failure, Reason};

pub const NOT_FOUND: u16 = 404;
pub const CONFLICT: u16 = 409;

const USUAL_HOST: &str = "unix:///var/run/docker.sock";
const CALL_SECONDS: u64 = 120;

pub struct Daemon {
    pub api: bollard::Docker,
    pub id: String,
    pub memory: Option<u64>,
    pub cpus: i64,
    /// False on a kernel that does not account for swap.
    pub limits_swap: bool,
    host: String,
}

impl Daemon {
    pub async fn connect(configured: Option<&str>) -> Result<Self, Failure> {
        let from_environment = || std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let host = configured.map(str::to_owned).or_else(from_environment).unwrap_or_else(|| USUAL_HOST.to_owned());
        if !host.starts_with("unix://") && !host.starts_with('/') {
            return Err(Reason::ProviderRefused.because(format!(
                "Cairn reaches Docker only through a Unix socket, not {host}; set docker.host = \"{USUAL_HOST}\""
            )));
        }
        let connected = async {
            let api = bollard::Docker::connect_with_unix(&host, CALL_SECONDS, bollard::API_DEFAULT_VERSION)?;
            let api = api.negotiate_version().await?;
            api.info().await.map(|info| (api, info))
        };
        let (api, info) = connected.await.map_err(|error| unavailable(&host, &error))?;
        Ok(Self {
            api,
            id: info.id.unwrap_or_default(),
            memory: info.mem_total.and_then(|bytes| bytes.try_into().ok()),
            cpus: info.ncpu.unwrap_or(1),
            limits_swap: info.swap_limit == Some(true),
            host,
        })
    }

    /// `action` completes "Docker could not".
    pub fn failure(&self, action: &str, error: &Error) -> Failure {
        match error {
            Error::DockerResponseServerError { status_code, message } => {
                let may_pass = *status_code >= 500 || *status_code == CONFLICT;
                let reason = if may_pass { Reason::ProviderUnavailable } else { Reason::ProviderRefused };
                reason.because(format!("Docker could not {action}: {}", message.trim()))
            }
            _ => unavailable(&self.host, error),
        }
    }

    /// For a call about a container that is known to have existed.
    pub fn container_failure(&self, action: &str, error: &Error) -> Failure {
        let failure = self.failure(action, error);
        match status(error) {
            Some(NOT_FOUND) => Reason::SandboxLost.because(failure.message),
            Some(CONFLICT) => Reason::SandboxUnreachable.because(failure.message),
            _ => failure,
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

fn unavailable(host: &str, error: &Error) -> Failure {
    let cause = chain(error);
    let remedy = if cause.contains("Permission denied") {
        "add the coordinator's user to the `docker` group"
    } else {
        "start Docker, or name its socket in docker.host or DOCKER_HOST"
    };
    Reason::ProviderUnavailable.because(format!("cannot reach the Docker daemon at {host} ({cause}); {remedy}"))
}
