//! How a layer is laid out. The supervisor fills and opens it, and the Docker provider mounts it.
//!
//! ```text
//! SECRET/workspace, SECRET/home   the files
//! SECRET/index                    a `LayerIndex`
//! locked/files -> ../SECRET       what the overlays are mounted from
//! ```
//!
//! A sandbox has the whole layer mounted read-only as well, so that Docker will not prune it, and so that the supervisor
//! can check it without the cost of going through an overlay. The agent must not get in there, since the layer may be
//! from another fork. So the top folder cannot be listed, and only the daemon can enter `locked`, which keeps the secret
//! out of the mount table.

/// Where a sandbox has its layer.
pub const MOUNT: &str = "/opt/cairn/layer";
pub const LOCKED: &str = "locked";
pub const FILES: &str = "files";
pub const ROOTS: [&str; 2] = ["workspace", "home"];
/// The overlay's options without which renaming a folder fails, or a write separates hard links.
pub const OPTIONS: [&str; 2] = ["redirect_dir", "index"];
/// The two folders on an overlay's upper file system.
pub const UPPER: &str = "upper";
pub const WORK: &str = "work";
