//! What a sandbox's container looks like, and the check that Docker made it so.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, HealthConfig, HostConfig, HostConfigLogConfig, ImageInspect, Mount,
    MountPoint, MountType, MountVolumeOptions,
};
use cairn_shared::handshake::IMAGE_LAYOUT;
use sha2::{Digest, Sha256};

use super::daemon::Daemon;
use super::engine::Engine;
use crate::model::{Address, ContainerSettings, WorkspaceStorage};
use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::error::ErrorKind;
use crate::support::units::Size;

pub const DEPLOYMENT_LABEL: &str = "cairn.deployment";
pub const SANDBOX_LABEL: &str = "cairn.sandbox";
pub const LAYER_LABEL: &str = "cairn.layer";
const LAYOUT_LABEL: &str = "cairn.layout";
pub const SUPERVISOR: &str = "/usr/local/bin/cairn-supervisor";

pub const AGENT_USER: &str = "1000:1000";
/// Fixed, so that the agent sees the same host name in every sandbox of its session.
const HOST_NAME: &str = "sandbox";
const HOSTS_FILE: &str = "/etc/hosts";
const PODMANS_CAPABILITIES: &str =
    "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID SYS_CHROOT";
const PODMANS_MOUNT_OPTIONS: [&str; 5] = ["", "rprivate", "nosuid", "nodev", "tmpcopyup"];

/// A folder that the agent can write to.
#[derive(Debug)]
struct Writable {
    path: &'static str,
    storage: WorkspaceStorage,
    size: Size,
    mode: &'static str,
}

/// The ways in which one container differs from the plainest.
#[derive(Default)]
pub struct Extras {
    /// Each takes the place of any writable folder at its path.
    pub mounts: Vec<Mount>,
    /// The path on the host of a hosts file. With one, Docker is asked to leave the container's empty network alone.
    pub hosts_file: Option<String>,
}

/// Whether the image has today's layout, which `handshake::IMAGE_LAYOUT` describes.
pub fn is_current(image: &ImageInspect) -> bool {
    let label = image.config.as_ref().and_then(|config| config.labels.as_ref()?.get(LAYOUT_LABEL));
    label.and_then(|label| label.parse::<u32>().ok()).is_some_and(|layout| layout >= IMAGE_LAYOUT)
}

/// The labels of a sandbox's container and volumes, by which they are found and removed.
pub fn labels(address: &Address, deployment: &str) -> HashMap<String, String> {
    HashMap::from([
        (DEPLOYMENT_LABEL.to_owned(), deployment.to_owned()),
        (SANDBOX_LABEL.to_owned(), address.id.clone()),
    ])
}

/// Mounts a volume, which Docker makes with these labels if it does not exist. An empty volume is first given the owner
/// and the files of the image's folder at `path`.
pub fn volume(name: String, path: &str, read_only: bool, labels: HashMap<String, String>) -> Mount {
    Mount {
        typ: Some(MountType::VOLUME),
        source: Some(name),
        target: Some(path.to_owned()),
        read_only: Some(read_only),
        volume_options: Some(MountVolumeOptions { labels: Some(labels), ..Default::default() }),
        ..Default::default()
    }
}

pub fn name(address: &Address) -> String {
    format!("cairn-{}", address.id)
}

/// A hash of all that shapes a container. A warm or spare sandbox is reused only while this stays the same.
pub fn fingerprint(image: &str, network: &str, settings: &ContainerSettings) -> String {
    let ContainerSettings { cpus, memory, processes, .. } = settings;
    let folders = writable(settings).map(|folder| (folder.storage == WorkspaceStorage::Disk, folder.size.0));
    hex::encode(Sha256::digest(format!("{image} {network} {cpus} {} {processes} {folders:?}", memory.0)))
}

/// The request that creates a sandbox's container, with all of its confinement.
pub fn describe(
    address: &Address,
    deployment: &str,
    settings: &ContainerSettings,
    image: &ImageInspect,
    network: String,
    daemon: &Daemon,
    Extras { mounts, hosts_file }: Extras,
) -> Result<ContainerCreateBody, SandboxError> {
    let (labels, is_attached) = (labels(address, deployment), is_current(image));
    let is_replaced = |folder: &Writable| mounts.iter().any(|mount| mount.target.as_deref() == Some(folder.path));
    let own_folders = writable(settings).into_iter().filter(|folder| !is_replaced(folder));
    let (on_disk, in_memory): (Vec<_>, Vec<_>) = own_folders.partition(|it| it.storage == WorkspaceStorage::Disk);
    let volumes = (on_disk.iter().map(|folder| (folder.path, false)))
        .chain(declared_volumes(image, settings)?.into_iter().map(|path| (path, true)))
        .enumerate()
        .map(|(number, (path, read_only))| {
            volume(format!("{}-{number}", name(address)), path, read_only, labels.clone())
        });
    #[allow(clippy::cast_possible_truncation, reason = "the configuration keeps it under 4,096")]
    let nano_cpus = (settings.cpus * 1e9) as i64;
    let memory = i64::try_from(settings.memory.0).unwrap_or(i64::MAX);
    let tmpfs = in_memory.iter().map(|folder| (folder.path.to_owned(), folder.tmpfs_options(&daemon.engine)));
    // Podman would make these writable, and as large as the memory.
    let masks = ["/run", "/var/tmp"].into_iter().filter(|_| daemon.engine.is_podman);
    let masks = masks.map(|path| (path.to_owned(), "ro,size=1m".to_owned()));
    let host_config = HostConfig {
        readonly_rootfs: Some(true),
        cap_drop: Some(vec!["ALL".to_owned()]),
        security_opt: Some(vec!["no-new-privileges".to_owned()]),
        // Docker refuses a limit that is above what the host has.
        nano_cpus: Some(nano_cpus.min(daemon.cpus.saturating_mul(1_000_000_000))),
        memory: Some(memory),
        memory_swap: Some(memory),
        pids_limit: Some(settings.processes.into()),
        // Without a network, Docker does not make the container's own name resolve.
        extra_hosts: (network == "none" && hosts_file.is_none()).then(|| vec![format!("{HOST_NAME}:127.0.0.1")]),
        network_mode: Some(network),
        ipc_mode: Some("private".to_owned()),
        // The supervisor must be PID 1, whatever the daemon's default is.
        init: Some(false),
        log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
        tmpfs: Some(tmpfs.chain(masks).collect()),
        mounts: Some(volumes.chain(mounts).collect()),
        binds: hosts_file.as_ref().map(|file| vec![format!("{file}:{HOSTS_FILE}:ro")]),
        ..Default::default()
    };
    Ok(ContainerCreateBody {
        image: Some(address.locator.clone()),
        entrypoint: Some(vec![SUPERVISOR.to_owned()]),
        cmd: Some(vec![if is_attached { "attached" } else { "docker" }.to_owned()]),
        open_stdin: Some(is_attached),
        stdin_once: Some(is_attached),
        network_disabled: Some(hosts_file.is_some()),
        user: Some(AGENT_USER.to_owned()),
        working_dir: Some("/".to_owned()),
        hostname: Some(HOST_NAME.to_owned()),
        // An image's own health check would run as the agent between turns.
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".to_owned()]), ..Default::default() }),
        labels: Some(labels),
        host_config: Some(host_config),
        ..Default::default()
    })
}

fn writable(settings: &ContainerSettings) -> [Writable; 5] {
    [
        Writable { path: "/workspace", storage: settings.storage, size: settings.workspace_size, mode: "755" },
        Writable { path: "/home/agent", storage: settings.storage, size: settings.home_size, mode: "755" },
        Writable { path: "/state", storage: settings.storage, size: settings.state_size, mode: "755" },
        Writable { path: "/tmp", storage: WorkspaceStorage::Tmpfs, size: settings.tmp_size, mode: "1777" },
        Writable { path: "/dev/shm", storage: WorkspaceStorage::Tmpfs, size: settings.tmp_size, mode: "1777" },
    ]
}

impl Writable {
    /// The memory limit bounds the number of files, so the default `nr_inodes`, which depends on the host, is lifted.
    /// The supervisors of older images need `strictatime` to notice writes through `mmap`.
    /// Podman refuses both, and has `U` for the owner.
    fn tmpfs_options(&self, engine: &Engine) -> String {
        let particular = if engine.is_podman { "U" } else { "strictatime,nr_inodes=0,uid=1000,gid=1000" };
        format!("rw,exec,nosuid,nodev,size={},{particular},mode={}", self.size.0, self.mode)
    }
}

/// The image's own `VOLUME`s, to be mounted read-only. Otherwise each would be unbounded space on the host's disk.
fn declared_volumes<'a>(
    image: &'a ImageInspect,
    settings: &ContainerSettings,
) -> Result<BTreeSet<&'a str>, SandboxError> {
    let mut volumes = BTreeSet::new();
    for volume in image.config.iter().flat_map(|config| config.volumes.iter().flatten()) {
        match writable(settings).iter().find(|folder| Path::new(volume).starts_with(folder.path)) {
            None => volumes.extend([volume.trim_end_matches('/')]),
            Some(folder) if Path::new(volume) == Path::new(folder.path) => {}
            Some(folder) => {
                return Err(SandboxErrorKind::ImageIncompatible.because(format!(
                    "the image {} declares the volume {volume}, inside {}; build it without that VOLUME",
                    settings.image, folder.path
                )));
            }
        }
    }
    Ok(volumes)
}

/// Checks that a created container has every protection that was asked for. Docker drops a limit that its kernel lacks
/// with only a warning, and a proxy in front of the daemon can change anything.
pub fn confirm(
    wanted: &ContainerCreateBody,
    found: &ContainerInspectResponse,
    engine: &Engine,
) -> Result<(), SandboxError> {
    let asked = wanted.host_config.clone().unwrap_or_default();
    let given = found.host_config.clone().unwrap_or_default();
    let config = found.config.clone().unwrap_or_default();
    let is_private = |mode: &Option<String>| matches!(mode.as_deref(), None | Some("" | "private"));
    let options = given.security_opt.as_deref().unwrap_or_default();
    let is_ours = |name: &Option<String>, writable: Option<bool>| {
        let mut mounts = asked.mounts.iter().flatten();
        mounts.any(|mount| mount.source == *name && mount.read_only.map(|read_only| !read_only) == writable)
    };
    let is_hosts_file = |mount: &MountPoint| {
        asked.binds.is_some() && mount.destination.as_deref() == Some(HOSTS_FILE) && mount.rw == Some(false)
    };
    let only_our_mounts =
        found.mounts.iter().flatten().all(|mount| is_ours(&mount.name, mount.rw) || is_hosts_file(mount));
    let only_our_binds = given.binds.iter().flatten().eq(asked.binds.iter().flatten());
    // Podman spells out the capabilities that it would have given, and adds to a mount's options.
    let dropped = given.cap_drop.clone().unwrap_or_default();
    let drops_all = given.cap_drop == asked.cap_drop
        || (engine.is_podman && PODMANS_CAPABILITIES.split(' ').all(|name| dropped.iter().any(|it| it == name)));
    let (our_tmpfs, its_tmpfs) = (asked.tmpfs.clone().unwrap_or_default(), given.tmpfs.clone().unwrap_or_default());
    let adds_little = |added: &str| added.split(',').all(|option| PODMANS_MOUNT_OPTIONS.contains(&option));
    let is_as_asked = |(path, ours): (&String, &String)| {
        // Once the container has started, Podman spells out `U`.
        let spellings = [ours.clone(), ours.replace(",U,", ",uid=1000,gid=1000,")];
        spellings.iter().any(|ours| its_tmpfs.get(path).and_then(|its| its.strip_prefix(ours)).is_some_and(adds_little))
    };
    let has_our_tmpfs = our_tmpfs.len() == its_tmpfs.len() && our_tmpfs.iter().all(is_as_asked);

    let protections = [
        ("uid 1000", config.user == wanted.user),
        ("the supervisor as its first process", config.entrypoint == wanted.entrypoint && given.init != Some(true)),
        ("a read-only root", given.readonly_rootfs == Some(true)),
        ("an unprivileged mode", given.privileged != Some(true)),
        ("all capabilities dropped", drops_all && is_empty(&given.cap_add)),
        ("no-new-privileges", options.iter().any(|option| option == "no-new-privileges")),
        ("its system call filter", !options.iter().any(|option| option.ends_with("unconfined"))),
        ("a CPU limit", given.nano_cpus == asked.nano_cpus),
        ("a memory limit", given.memory == asked.memory),
        ("swap turned off", given.memory_swap == asked.memory_swap || !engine.limits_swap),
        ("a process limit", given.pids_limit == asked.pids_limit),
        ("bounded tmpfs mounts", has_our_tmpfs),
        ("only its own mounts", only_our_mounts && only_our_binds && is_empty(&given.devices)),
        ("the network that was asked for", given.network_mode == asked.network_mode),
        ("its own namespaces", [&given.pid_mode, &given.ipc_mode, &given.uts_mode].into_iter().all(is_private)),
    ];
    let missing: Vec<_> = protections.iter().filter(|(_, holds)| !holds).map(|(name, _)| *name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(SandboxErrorKind::Insecure.because(format!(
        "Docker made the container without {}, so it was not started; \
         see the warnings of `docker info`, and any proxy or plugin in front of the daemon",
        missing.join(", ")
    )))
}

fn is_empty<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_none_or(Vec::is_empty)
}
