//! The first moments of every child.
//!
//! This is a mode of the binary, not a hook after `fork`: until it has executed a program, a child of the undumpable
//! supervisor may not write its own `oom_score_adj`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

pub const LAUNCH_MODE: &str = "launch";

/// Takes a folder, a program and its arguments, and becomes that program. It returns only if it cannot.
pub fn launch(mut arguments: impl Iterator<Item = OsString>) -> io::Error {
    let (Some(folder), Some(program)) = (arguments.next(), arguments.next()) else {
        return io::Error::other("launch takes a folder and a program");
    };
    // When memory runs out, the agent dies first and the supervisor lives to say so. Some kernels lack the file.
    fs::write("/proc/self/oom_score_adj", "1000").ok();
    super::shield::restore_signals();
    let error = match rustix::process::setsid() {
        Ok(_) => Command::new(&program).args(arguments).current_dir(&folder).exec(),
        Err(error) => error.into(),
    };
    io::Error::new(error.kind(), format!("cannot run {} in {}: {error}", program.display(), folder.display()))
}
