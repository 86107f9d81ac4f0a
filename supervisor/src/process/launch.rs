//! The `launch` mode of the binary, which every child runs first to set itself up before it executes the real program.
//!
//! A `pre_exec` hook cannot do this. The supervisor is not dumpable, and a forked child stays so until it executes a
//! program, which keeps it from writing its own `oom_score_adj`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

pub const LAUNCH_MODE: &str = "launch";

/// Takes a working directory, a program and its arguments, and executes the program in a new Unix session. It returns
/// only on failure.
pub fn launch(mut arguments: impl Iterator<Item = OsString>) -> io::Error {
    let (Some(folder), Some(program)) = (arguments.next(), arguments.next()) else {
        return io::Error::other("launch takes a folder and a program");
    };
    // Have the out-of-memory killer pick the agent's processes first, so that the supervisor survives to report it.
    // Some kernels lack this file.
    fs::write("/proc/self/oom_score_adj", "1000").ok();
    super::harden::restore_signals();
    let error = match rustix::process::setsid() {
        Ok(_) => {
            // If standard input is a terminal, make it the session's, so that Ctrl-C and job control work.
            rustix::process::ioctl_tiocsctty(io::stdin()).ok();
            Command::new(&program).args(arguments).current_dir(&folder).exec()
        }
        Err(error) => error.into(),
    };
    io::Error::new(error.kind(), format!("cannot run {} in {}: {error}", program.display(), folder.display()))
}
