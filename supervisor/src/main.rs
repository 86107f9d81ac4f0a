use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use cairn_shared::handshake;
use cairn_supervisor::interaction::client_tools;
use cairn_supervisor::{Supervisor, agentcore, docker, holder, pod, process, procfs, relay};

const USAGE: &str =
    "usage: cairn-supervisor docker | attached | agentcore | pod | pod-folders | relay | hold | version";

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let result = match arguments.next().unwrap_or_default().to_str() {
        Some("docker") => supervise(docker::serve),
        Some("attached") => supervise(docker::serve_attached),
        Some("hold") => holder::run(arguments),
        Some("agentcore") => supervise(agentcore::serve),
        Some("pod") => supervise(async |supervisor| pod::serve(supervisor, arguments.next().unwrap_or_default()).await),
        Some("pod-folders") => pod::make_folders(arguments),
        Some("relay") => relay::run(docker::SOCKET),
        Some(client_tools::RELAY_MODE) => relay::run(client_tools::SOCKET),
        Some(process::LAUNCH_MODE) => {
            let error = process::launch(arguments);
            eprintln!("cairn-supervisor: {error}");
            // The codes that shells use for a program that is missing, and for one that cannot be run.
            return ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
        }
        Some("version") => {
            let (version, layout) = (env!("CARGO_PKG_VERSION"), handshake::IMAGE_LAYOUT);
            println!("cairn-supervisor {version} layout {layout} protocol {}", handshake::VERSION);
            Ok(())
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    result.inspect_err(|error| eprintln!("cairn-supervisor: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Serves coordinators until none has called for the idle timeout, and then kills the agent's processes.
fn supervise(serve: impl AsyncFnOnce(Arc<Supervisor>) -> io::Result<()>) -> io::Result<()> {
    process::harden()?;
    procfs::enter()?;
    // The runtime has one thread, so no other call can run between a call's epoch check and the work that it guards.
    // Idle blocking threads are never stopped: once the agent has reached the sandbox's process limit, no new thread
    // could be started.
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().thread_keep_alive(Duration::MAX).build()?;
    let result = runtime.block_on(async {
        let supervisor = Supervisor::new()?;
        tokio::select! {
            result = serve(supervisor.clone()) => result,
            () = supervisor.idle_timeout() => Ok(()),
        }
    });
    runtime.shutdown_background();
    result.and(process::tree::kill_all())
}
