//! Which engine answers on the socket, and how it differs from a plain Docker.

use bollard::models::{SystemInfo, SystemVersion};

use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::error::ErrorKind;

pub struct Engine {
    /// Such as "rootless Docker 26.1.5".
    pub name: String,
    /// The same for every replica that reaches it.
    pub id: String,
    pub is_podman: bool,
    /// False on a kernel that does not account for swap.
    pub limits_swap: bool,
    /// Whether it is a Docker that starts a second copy of itself to set up each container's network, even an empty one.
    pub has_slow_networks: bool,
    is_rootless: bool,
    is_snap: bool,
    missing_controllers: Vec<&'static str>,
}

impl Engine {
    pub fn of(info: &SystemInfo, version: &SystemVersion) -> Self {
        let is_podman = version.components.iter().flatten().any(|component| component.name.starts_with("Podman"));
        let is_rootless = info.security_options.iter().flatten().any(|option| option == "name=rootless");
        let [number, root, host, id] = [&info.server_version, &info.docker_root_dir, &info.name, &info.id]
            .map(|it| it.clone().unwrap_or_default());
        let (is_snap, major) =
            (root.starts_with("/var/snap/"), number.split('.').next().and_then(|it| it.parse().ok()));
        let controllers = [("cpu", info.cpu_cfs_quota), ("memory", info.memory_limit), ("pids", info.pids_limit)];
        let kind = if is_podman {
            "Podman"
        } else if is_snap {
            "Snap's Docker"
        } else {
            "Docker"
        };
        Self {
            name: format!("{}{kind} {number}", if is_rootless { "rootless " } else { "" }),
            // Podman makes up a new id for each call.
            id: if is_podman { format!("podman:{host}:{root}") } else { id },
            is_podman,
            limits_swap: info.swap_limit == Some(true),
            has_slow_networks: !is_podman && major.is_some_and(|major: u32| (20..28).contains(&major)),
            is_rootless,
            is_snap,
            missing_controllers: controllers
                .into_iter()
                .filter(|(_, has)| *has == Some(false))
                .map(|(name, _)| name)
                .collect(),
        }
    }

    /// Fails if it cannot bound a container.
    pub fn require_limits(&self) -> Result<(), SandboxError> {
        if self.missing_controllers.is_empty() {
            return Ok(());
        }
        let remedy = if self.is_rootless {
            "on cgroup v2, give systemd's user@.service a drop-in with `Delegate=cpu memory pids`, and log in again"
        } else {
            "enable that in the kernel; `docker info` has the engine's own warnings"
        };
        let missing = self.missing_controllers.join(" or ");
        let message = format!("{} has no {missing} controller of cgroups, so it cannot bound a sandbox", self.name);
        Err(SandboxErrorKind::Insecure.because(message).with_remedy(remedy))
    }

    /// The likely cause of a first process that could not be run, if that is the engine and not the image.
    pub fn explain_no_start(&self) -> Option<SandboxError> {
        self.is_snap.then(|| {
            let message = format!(
                "{} could not start the sandbox, since its AppArmor profile forbids no-new-privileges",
                self.name
            );
            SandboxErrorKind::ProviderRefused
                .because(message)
                .with_remedy("install Docker from its own or your distribution's packages")
        })
    }
}
