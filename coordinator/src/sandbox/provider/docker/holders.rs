//! Keeps tmpfs volumes ready to be the upper halves of sandboxes' overlays.
//!
//! Only a running container can make the two folders that an overlay needs in a tmpfs, and starting one for each sandbox
//! would double the wait. So one container, a *holder*, readies a batch of them. A mounted overlay keeps its tmpfs alive
//! without it. A holder is replaced soon after its first use, since it also keeps alive those of sandboxes that have gone.
//!
//! A holder has no row. It exits when its pipe closes, and Docker then removes it with its volumes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bollard::models::{ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig};
use bollard::query_parameters::{ListContainersOptions, RemoveContainerOptions};
use cairn_shared::sync::lock;
use futures::FutureExt;
use tokio::io::AsyncReadExt;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::container::{AGENT_USER, DEPLOYMENT_LABEL, SUPERVISOR};
use super::daemon::Daemon;
use super::layers::mounted_volume;
use super::{labelled, relay};
use crate::model::ContainerSettings;
use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::Pipe;
use crate::support::error::ErrorKind;

const HOLDER_LABEL: &str = "cairn.holder";
const SANDBOXES_PER_HOLDER: usize = 12;
const REPLACE_AFTER_USE: Duration = Duration::from_secs(30);
const KEEP_UNUSED: Duration = Duration::from_secs(3600);
const START_TIMEOUT: Duration = Duration::from_secs(120);
const MEMORY_BYTES: i64 = 32 << 20;

/// What a holder is started from: an image, and the sizes of a workspace and a home.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape(String, [u64; 2]);

pub struct Holders {
    deployment: String,
    current: Mutex<HashMap<Shape, Holder>>,
}

struct Holder {
    pipe: Arc<std::sync::Mutex<Box<dyn Pipe>>>,
    unused: Vec<[String; 2]>,
    started: Instant,
    first_used: Option<Instant>,
}

/// The paths on the host of two empty tmpfs volumes, for a workspace and a home. They last at least as long as this.
pub struct Uppers {
    pub paths: [String; 2],
    _holder: Arc<std::sync::Mutex<Box<dyn Pipe>>>,
}

impl Holder {
    /// A running holder sends nothing after its first byte, so a read that ends shows that it has gone.
    fn has_room(&self) -> bool {
        !self.unused.is_empty() && lock(&self.pipe).read_u8().now_or_never().is_none()
    }
}

impl Shape {
    pub fn new(image: &str, settings: &ContainerSettings) -> Self {
        Self(image.to_owned(), [settings.workspace_size.0, settings.home_size.0])
    }
}

impl Holders {
    pub fn new(deployment: &str) -> Self {
        Self { deployment: deployment.to_owned(), current: Mutex::default() }
    }

    pub async fn take(&self, daemon: &Daemon, shape: &Shape) -> Result<Uppers, SandboxError> {
        let mut current = self.current.lock().await;
        if !current.get(shape).is_some_and(Holder::has_room) {
            current.insert(shape.clone(), self.start(daemon, shape).await?);
        }
        let take = |holder: &mut Holder| {
            holder.first_used.get_or_insert_with(Instant::now);
            Some(Uppers { paths: holder.unused.pop()?, _holder: holder.pipe.clone() })
        };
        current.get_mut(shape).and_then(take).ok_or_else(no_volumes)
    }

    /// Starts a holder unless there is one, so that the next sandbox need not wait for it.
    pub async fn make_ready(&self, daemon: &Daemon, shape: &Shape) -> Result<(), SandboxError> {
        if self.current.lock().await.contains_key(shape) {
            return Ok(());
        }
        self.replace(daemon, shape).await
    }

    /// Lets go of a holder that may have been removed from outside.
    pub async fn discard(&self, shape: &Shape) {
        self.current.lock().await.remove(shape);
    }

    /// Replaces the holders that have been used, and lets go of those that nobody needs.
    pub async fn renew(&self, daemon: &Daemon) -> Result<(), SandboxError> {
        let is_due = |it: &Holder| !it.has_room() || it.first_used.is_some_and(|it| it.elapsed() > REPLACE_AFTER_USE);
        let due: Vec<Shape> = {
            let mut current = self.current.lock().await;
            current.retain(|_, holder| holder.started.elapsed() < KEEP_UNUSED);
            current.iter().filter(|(_, holder)| is_due(holder)).map(|(shape, _)| shape.clone()).collect()
        };
        for shape in due {
            if let Err(error) = self.replace(daemon, &shape).await {
                self.discard(&shape).await;
                return Err(error);
            }
        }
        Ok(())
    }

    async fn replace(&self, daemon: &Daemon, shape: &Shape) -> Result<(), SandboxError> {
        let holder = self.start(daemon, shape).await?;
        self.current.lock().await.insert(shape.clone(), holder);
        Ok(())
    }

    /// Removes the holders that were created and never started, as after a crash.
    pub async fn remove_leaked(&self, daemon: &Daemon) -> Result<(), SandboxError> {
        let filters = labelled(HOLDER_LABEL, &self.deployment);
        let listed =
            daemon.api.list_containers(Some(ListContainersOptions { all: true, filters, ..Default::default() }));
        let cutoff = jiff::Timestamp::now().as_second().saturating_sub_unsigned(START_TIMEOUT.as_secs());
        for container in listed.await.map_err(|error| daemon.error("list containers", error))? {
            if container.created.is_some_and(|created| created < cutoff) {
                // Without `force`, Docker refuses to remove one that is running.
                let options = RemoveContainerOptions { force: false, v: true, link: false };
                let _ = daemon.api.remove_container(&container.id.unwrap_or_default(), Some(options)).await;
            }
        }
        Ok(())
    }

    async fn start(&self, daemon: &Daemon, shape: &Shape) -> Result<Holder, SandboxError> {
        let created = daemon.api.create_container(None, self.describe(shape)).await;
        let id = created.map_err(|error| daemon.error("create a container", error))?.id;
        let mut pipe = relay::attach(daemon, &id).await?;
        daemon.api.start_container(&id, None).await.map_err(|error| daemon.error("start a container", error))?;
        let found = daemon.api.inspect_container(&id, None).await;
        let mounts = found.map_err(|error| daemon.error("inspect a container", error))?.mounts.unwrap_or_default();
        let on_host = |path: String| mounts.iter().find(|it| it.destination == Some(path.clone()))?.source.clone();
        let pair = |number| Some([on_host(mount_path(number, 0))?, on_host(mount_path(number, 1))?]);
        match (timeout(START_TIMEOUT, pipe.read_u8()).await, (0..SANDBOXES_PER_HOLDER).map(pair).collect()) {
            (Ok(Ok(_)), Some(unused)) => {
                Ok(Holder { pipe: Arc::new(pipe.into()), unused, started: Instant::now(), first_used: None })
            }
            _ => Err(no_volumes()),
        }
    }

    fn describe(&self, Shape(image, sizes): &Shape) -> ContainerCreateBody {
        let labels = HashMap::from([DEPLOYMENT_LABEL, HOLDER_LABEL].map(|it| (it.to_owned(), self.deployment.clone())));
        let volumes = (0..SANDBOXES_PER_HOLDER).flat_map(|number| (0..sizes.len()).map(move |root| (number, root)));
        let tmpfs = |(number, root): (usize, usize)| {
            let options = format!("size={},nr_inodes=0,uid=1000,gid=1000", sizes[root]);
            mounted_volume(None, &mount_path(number, root), "tmpfs", options, labels.clone())
        };
        let paths = volumes.clone().map(|(number, root)| mount_path(number, root));
        let host_config = HostConfig {
            auto_remove: Some(true),
            readonly_rootfs: Some(true),
            cap_drop: Some(vec!["ALL".to_owned()]),
            security_opt: Some(vec!["no-new-privileges".to_owned()]),
            memory: Some(MEMORY_BYTES),
            network_mode: Some("none".to_owned()),
            log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
            mounts: Some(volumes.map(tmpfs).collect()),
            ..Default::default()
        };
        ContainerCreateBody {
            image: Some(image.clone()),
            entrypoint: Some(vec![SUPERVISOR.to_owned(), "hold".to_owned()]),
            cmd: Some(paths.collect()),
            user: Some(AGENT_USER.to_owned()),
            open_stdin: Some(true),
            stdin_once: Some(true),
            network_disabled: Some(true),
            healthcheck: Some(HealthConfig { test: Some(vec!["NONE".to_owned()]), ..Default::default() }),
            labels: Some(labels),
            host_config: Some(host_config),
            ..Default::default()
        }
    }
}

fn no_volumes() -> SandboxError {
    SandboxErrorKind::ProviderRefused.because("Docker could not mount tmpfs volumes for overlays")
}

/// In `/dev`, which is a tmpfs, so that no folder has to be made in the image's file system.
fn mount_path(number: usize, root: usize) -> String {
    format!("/dev/upper/{number}-{root}")
}
