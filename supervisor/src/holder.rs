//! The `hold` mode of the binary, which readies volumes to be the upper halves of overlays.
//!
//! An overlay needs two folders on its upper file system, and Docker can mount a tmpfs but make nothing in it. It also
//! keeps one mounted only while a container has it. This is that container.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use cairn_shared::layer;

/// Makes the folders in each volume, says so, and then waits until the coordinator hangs up.
pub fn run(volumes: impl Iterator<Item = OsString>) -> io::Result<()> {
    for volume in volumes {
        [layer::UPPER, layer::WORK]
            .into_iter()
            .try_for_each(|name| std::fs::create_dir(Path::new(&volume).join(name)))?;
    }
    writeln!(io::stdout())?;
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
