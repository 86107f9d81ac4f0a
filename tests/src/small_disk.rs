//! A file system that is easy to fill, and that needs no privilege: a tmpfs in a mount namespace of its own.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

/// Goes away on drop.
pub struct SmallDisk {
    /// Reaches into the namespace from any process of this user.
    pub path: PathBuf,
    _holder: Child,
    _mount_point: TempDir,
}

impl SmallDisk {
    pub async fn mount(bytes: usize) -> Result<Self> {
        let mount_point = TempDir::new()?;
        let mut holder = Command::new("unshare")
            .args([
                "--map-root-user",
                "--mount",
                "sh",
                "-c",
                r#"mount -t tmpfs -o "size=$0" tmpfs "$1" && echo && cat"#,
            ])
            .arg(bytes.to_string())
            .arg(mount_point.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("cannot run unshare")?;
        let is_mounted = holder.stdout.as_mut().context("no stdout")?.read_u8().await.is_ok();
        ensure!(is_mounted, "cannot mount a tmpfs; this test needs user namespaces");
        let path = format!("/proc/{}/root{}", holder.id().context("no pid")?, mount_point.path().display()).into();
        Ok(Self { path, _holder: holder, _mount_point: mount_point })
    }
}
