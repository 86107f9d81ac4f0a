//! The connection to the Docker daemon, the facts that are read from it once, and the conversion of its errors.

use bollard::errors::Error;
use cairn_shared::failure::chain;

use super::engine::Engine;
use super::host::{DEFAULT_HOST, find_host};
use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::error::ErrorKind;

pub const NOT_FOUND: u16 = 404;
pub const CONFLICT: u16 = 409;

const CALL_TIMEOUT_SECONDS: u64 = 120;

pub struct Daemon {
    pub api: bollard::Docker,
    pub engine: Engine,
    pub memory: Option<u64>,
    pub cpus: i64,
    pub host: String,
}

impl Daemon {
    pub async fn connect(configured: Option<String>) -> Result<Self, SandboxError> {
        let host = tokio::task::spawn_blocking(|| find_host(configured)).await?;
        if !host.starts_with("unix://") && !host.starts_with('/') {
            return Err(SandboxErrorKind::ProviderRefused.because(format!(
                "Cairn reaches Docker only through a Unix socket, not {host}; set docker.host = \"{DEFAULT_HOST}\""
            )));
        }
        let connected = async {
            let api = bollard::Docker::connect_with_unix(&host, CALL_TIMEOUT_SECONDS, bollard::API_DEFAULT_VERSION)?;
            let api = api.negotiate_version().await?;
            Ok((api.info().await?, api.version().await?, api))
        };
        let (info, version, api) = connected.await.map_err(|error| unavailable(&host, error))?;
        let (engine, memory) = (Engine::of(&info, &version), info.mem_total.and_then(|bytes| bytes.try_into().ok()));
        Ok(Self { api, engine, memory, cpus: info.ncpu.unwrap_or(1), host })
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
        // Podman's answer for a name that is taken.
        Error::DockerResponseServerError { status_code: 500, message }
            if message.contains("name is already in use") =>
        {
            Some(CONFLICT)
        }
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
