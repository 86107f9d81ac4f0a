//! Runs the programs that a build needs, and keeps their output for when they fail.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use cairn_shared::Failure;

use super::{cannot, failed};

/// How many of a failed program's last lines of output are shown.
const LAST_LINES: usize = 12;

/// The daemon that every `docker` command is sent to.
pub static HOST: OnceLock<String> = OnceLock::new();

pub fn docker<const N: usize>(arguments: [&str; N]) -> Command {
    let mut command = Command::new("docker");
    command.args(arguments).envs(HOST.get().map(|host| ("DOCKER_HOST", host))).env_remove("DOCKER_CONTEXT");
    command
}

pub trait Run {
    fn output_text(&mut self) -> Result<String, Failure>;

    fn output_to(&mut self, file: &Path) -> Result<(), Failure>;
}

impl Run for Command {
    fn output_text(&mut self) -> Result<String, Failure> {
        let first = self.get_args().next().map(Path::new).and_then(Path::file_name).unwrap_or_default();
        let name = format!("{} {}", self.get_program().display(), first.display());
        let output = self.output().map_err(|error| failed(format!("cannot run `{name}`: {error}")))?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        if output.status.success() {
            return Ok(stdout.trim().to_owned());
        }
        let stderr = String::from_utf8_lossy(&output.stderr);
        // Docker's older builder prints the cause on stdout.
        let cause = if name == "docker build" { stdout + stderr } else { stderr };
        let lines: Vec<&str> = cause.lines().filter(|line| !line.trim().is_empty()).collect();
        let last = &lines[lines.len().saturating_sub(LAST_LINES)..];
        let separator = if last.len() > 1 { "\n  " } else { " " };
        Err(failed(format!("`{name}` failed:{separator}{}", last.join(separator))))
    }

    fn output_to(&mut self, file: &Path) -> Result<(), Failure> {
        self.stdout(File::create(file).map_err(cannot("create", file))?).output_text().map(drop)
    }
}
