//! Runs the user's own git. These functions block.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cairn_shared::{Failure, Reason};

/// No hook runs, since a project may keep its hooks among the files that an agent edits.
const SETTINGS: [&str; 5] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.safecrlf=false",
    "core.splitIndex=false",
    "merge.directoryRenames=false",
];

#[derive(Clone)]
pub struct Git {
    /// The top of the working tree.
    pub root: PathBuf,
    /// This working tree's git folder, and the one that it shares with the repository's others.
    pub folder: PathBuf,
    pub common_folder: PathBuf,
    variables: Vec<(&'static str, OsString)>,
}

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Git {
    /// For commands that need to know nothing of the repository.
    pub fn at(folder: &Path) -> Self {
        Self { root: folder.to_owned(), folder: PathBuf::new(), common_folder: PathBuf::new(), variables: Vec::new() }
    }

    pub fn around(folder: &Path) -> Result<Self, Failure> {
        let question = ["rev-parse", "--path-format=absolute", "--show-toplevel", "--git-dir", "--git-common-dir"];
        let answer = Self::at(folder).attempt(&question, b"")?;
        let paths: Vec<_> =
            answer.stdout.trim_ascii_end().split(|byte| *byte == b'\n').map(|path| PathBuf::from(os(path))).collect();
        match <[_; 3]>::try_from(paths) {
            Ok([root, folder, common_folder]) if answer.code == Some(0) => Ok(Self { root, folder, common_folder, variables: Vec::new() }),
            _ if answer.code == Some(0) => Err(too_old()),
            _ => Err(Reason::GitFailed.because(format!(
                "this needs a git checkout, and git says: {}; run it in one, or use --from and `cairn export` with a plain folder",
                answer.stderr.trim().trim_start_matches("fatal: ")
            ))),
        }
    }

    pub fn with(&self, name: &'static str, value: impl Into<OsString>) -> Self {
        let mut git = self.clone();
        git.variables.push((name, value.into()));
        git
    }

    pub fn path(&self, inside: &[u8]) -> PathBuf {
        self.root.join(os(inside))
    }

    pub fn run(&self, arguments: &[impl AsRef<OsStr>]) -> Result<Vec<u8>, Failure> {
        self.feed(arguments, b"")
    }

    /// Its output, trimmed.
    pub fn text(&self, arguments: &[&str]) -> Result<String, Failure> {
        Ok(String::from_utf8_lossy(&self.run(arguments)?).trim().to_owned())
    }

    /// The id that `name` stands for, if there is such an object.
    pub fn resolve(&self, name: &str) -> Option<String> {
        self.text(&["rev-parse", "--quiet", "--verify", "--end-of-options", name]).ok()
    }

    /// `None` on a detached head.
    pub fn branch(&self) -> Option<String> {
        Some(self.text(&["symbolic-ref", "--quiet", "HEAD"]).ok()?.strip_prefix("refs/heads/")?.to_owned())
    }

    pub fn feed(&self, arguments: &[impl AsRef<OsStr>], input: &[u8]) -> Result<Vec<u8>, Failure> {
        self.attempt(arguments, input)?.unless_failed(arguments, &[0])
    }

    /// Fails only if git cannot be run.
    pub fn attempt(&self, arguments: &[impl AsRef<OsStr>], input: &[u8]) -> Result<Outcome, Failure> {
        let mut command = Command::new("git");
        command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting])).args(arguments).current_dir(&self.root);
        command.env("GIT_OPTIONAL_LOCKS", "0").envs(self.variables.iter().cloned());
        let cannot_run = |error: io::Error| Reason::GitFailed.because(format!("cannot run git: {error}; install it"));
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(cannot_run)?;
        let stdin = child.stdin.take();
        let finished = std::thread::scope(|scope| {
            // If git stops reading, its own error says why.
            scope.spawn(move || stdin.map(|mut stdin| stdin.write_all(input)));
            child.wait_with_output()
        });
        let finished = finished.map_err(cannot_run)?;
        Ok(Outcome {
            code: finished.status.code(),
            stdout: finished.stdout,
            stderr: String::from_utf8_lossy(&finished.stderr).into(),
        })
    }
}

impl Outcome {
    pub fn unless_failed(self, arguments: &[impl AsRef<OsStr>], good_codes: &[i32]) -> Result<Vec<u8>, Failure> {
        if self.code.is_some_and(|code| good_codes.contains(&code)) {
            return Ok(self.stdout);
        }
        let command = arguments.first().map(|command| command.as_ref().to_string_lossy()).unwrap_or_default();
        // git's code for an option that it does not know.
        Err(if self.code == Some(129) {
            too_old()
        } else {
            Reason::GitFailed.because(format!("git {command} failed: {:.2000}", self.stderr.trim()))
        })
    }
}

fn too_old() -> Failure {
    Reason::GitFailed.because("this needs git 2.38 or newer; upgrade it")
}

pub fn os(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}

/// The items of what git prints with `-z`.
pub fn records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|record| !record.is_empty())
}

/// Items as git reads them with `-z`.
pub fn terminated<P: AsRef<[u8]>>(items: impl IntoIterator<Item = P>) -> Vec<u8> {
    items.into_iter().flat_map(|item| [item.as_ref(), b"\0"].concat()).collect()
}

/// A closure for `map_err`, for the files that Cairn itself keeps while it works.
pub fn scratch_error(error: io::Error) -> Failure {
    Reason::FileError
        .because(format!("cannot write a temporary file: {error}; check TMPDIR, and that the disk has room"))
}
