//! The pipes to a container, which need no network. The first is its own standard streams, where the image allows that.
//! Any other is the standard streams of an exec of the supervisor's relay, which takes far longer to open.

use std::io;

use bollard::container::LogOutput;
use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::ExecConfig;
use bollard::query_parameters::AttachContainerOptions;
use bytes::Bytes;
use futures::StreamExt;
use tokio_util::io::StreamReader;

use super::container::SUPERVISOR;
use super::daemon::Daemon;
use crate::sandbox::SandboxError;
use crate::support::Pipe;

/// The relay's user. It is not the agent's, so that the agent can neither signal the relay nor impersonate it.
const RELAY_USER: &str = "1001:1001";
/// How Docker's message begins when an exec could not start. It arrives as if it were the exec's own output.
const EXEC_ERROR_PREFIXES: [&str; 2] = ["OCI runtime exec failed", "cannot exec in a"];
/// The size of the read buffer, which holds several of Docker's 32 KiB frames.
const READ_BYTES: usize = 128 * 1024;

/// Call it before the container starts, so that none of its output is missed.
pub async fn attach(daemon: &Daemon, container: &str) -> Result<Box<dyn Pipe>, SandboxError> {
    let options =
        AttachContainerOptions { stream: true, stdin: true, stdout: true, stderr: true, ..Default::default() };
    let attached = daemon.api.attach_container(container, Some(options)).await;
    let attached = attached.map_err(|error| daemon.container_error("attach to a container", error))?;
    let output = attached.output.map(|frame| frame.map_err(io::Error::other).and_then(payload));
    Ok(Box::new(tokio::io::join(StreamReader::new(output), attached.input)))
}

pub async fn open(daemon: &Daemon, container: &str) -> Result<Box<dyn Pipe>, SandboxError> {
    let relay = ExecConfig {
        cmd: Some(vec![SUPERVISOR.to_owned(), "relay".to_owned()]),
        user: Some(RELAY_USER.to_owned()),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..Default::default()
    };
    let started = async {
        let exec = daemon.api.create_exec(container, relay).await?;
        let options = StartExecOptions { detach: false, tty: false, output_capacity: Some(READ_BYTES) };
        daemon.api.start_exec(&exec.id, Some(options)).await
    };
    match started.await.map_err(|error| daemon.container_error("open a pipe to a container", error))? {
        StartExecResults::Attached { output, input } => {
            let output = output.map(|frame| frame.map_err(io::Error::other).and_then(payload));
            Ok(Box::new(tokio::io::join(StreamReader::new(output), input)))
        }
        StartExecResults::Detached => Err(SandboxError::internal("Docker detached from the relay")),
    }
}

fn payload(frame: LogOutput) -> io::Result<Bytes> {
    match frame {
        LogOutput::StdOut { message }
            if EXEC_ERROR_PREFIXES.iter().any(|prefix| message.starts_with(prefix.as_bytes())) =>
        {
            Err(io::Error::other(String::from_utf8_lossy(&message).trim().to_owned()))
        }
        LogOutput::StdOut { message } => Ok(message),
        LogOutput::StdErr { message } => {
            tracing::debug!(said = %message.escape_ascii(), "a container complained");
            Ok(Bytes::new())
        }
        LogOutput::StdIn { .. } | LogOutput::Console { .. } => {
            Err(io::Error::other("Docker's stream lost its framing"))
        }
    }
}
