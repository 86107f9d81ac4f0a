//! Builds paths into `/proc` that are quick to resolve.
//!
//! If the image's file system is on FUSE, as under rootless Docker, resolving any absolute path costs a round trip to
//! the FUSE daemon. A capture opens a path in `/proc` for each folder and each thread. So the supervisor makes `/proc`
//! its working directory, and uses relative paths.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, io};

const PROC: &str = "/proc";

static HAS_ENTERED: AtomicBool = AtomicBool::new(false);

/// Makes `/proc` the working directory. Nothing may change the working directory afterwards.
pub fn enter() -> io::Result<()> {
    env::set_current_dir(PROC).map(|()| HAS_ENTERED.store(true, Relaxed))
}

pub(crate) fn path(inside: impl AsRef<Path>) -> PathBuf {
    Path::new(if HAS_ENTERED.load(Relaxed) { "." } else { PROC }).join(inside)
}
