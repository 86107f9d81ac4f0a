//! The way to `/proc`.
//!
//! Where the image is on FUSE, as under rootless Docker, every absolute path costs a round trip to that daemon. A
//! capture takes one such path for each folder and each thread, so the supervisor works from inside `/proc`.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, io};

const PROC: &str = "/proc";

static HAS_ENTERED: AtomicBool = AtomicBool::new(false);

/// Nothing may change the working directory afterwards.
pub fn enter() -> io::Result<()> {
    env::set_current_dir(PROC).map(|()| HAS_ENTERED.store(true, Relaxed))
}

pub(crate) fn path(inside: impl AsRef<Path>) -> PathBuf {
    Path::new(if HAS_ENTERED.load(Relaxed) { "." } else { PROC }).join(inside)
}
