//! JSON over HTTP, the console, the Python SDK and the MCP server.
//!
//! Their real clients are driven from Python. So each test here sets a deployment up, and then runs one function of the
//! Python file beside its own.

mod browser;
mod connect;
mod mcp_server;
mod overview;
mod sdk;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use cairn_tests::git::clean;
use cairn_tests::gitea::Gitea;
use cairn_tests::rig::{Rig, Setup, TOKEN, WAIT_TIMEOUT, binary, tool};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;

/// A Python function that is running.
pub struct Script {
    child: Child,
    cues: Lines<BufReader<ChildStdout>>,
    log: PathBuf,
}

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// Python, in an empty home folder, set up for the rig's first replica and with `cairn` on its PATH.
pub fn python(rig: &Rig) -> Command {
    let home = tempfile::tempdir_in(rig.folder()).unwrap().keep();
    let inherited = std::env::var_os("PATH").unwrap();
    let path = [binary("cairn").parent().unwrap().to_owned()].into_iter().chain(std::env::split_paths(&inherited));
    let modules = [checkout().join("tests/suite/clients"), checkout().join("clients/python/src")];
    let mut command = Command::new(tool("cairn-python"));
    command.env_clear().current_dir(&home).envs([("HOME", &home), ("TMPDIR", &rig.folder().to_owned())]);
    command.env("PATH", std::env::join_paths(path).unwrap()).env("PYTHONPATH", std::env::join_paths(modules).unwrap());
    command.envs([("CAIRN_SERVER", &*rig.url()), ("CAIRN_TOKEN", TOKEN), ("PYTHONDONTWRITEBYTECODE", "1")]);
    command.kill_on_drop(true);
    command
}

impl Script {
    /// `function` is written as `module.name`.
    fn start(rig: &Rig, function: &str, arguments: &[&str]) -> Self {
        Self::start_in(python(rig), rig, function, arguments)
    }

    pub fn start_in(mut command: Command, rig: &Rig, function: &str, arguments: &[&str]) -> Self {
        let (module, log) = (function.split_once('.').unwrap().0, rig.folder().join(format!("{function}.log")));
        command.args(["-c", &format!("import sys, {module}; {function}(*sys.argv[1:])")]).args(arguments);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&log).unwrap());
        let mut child = command.spawn().unwrap();
        Self { cues: BufReader::new(child.stdout.take().unwrap()).lines(), child, log }
    }

    async fn run(rig: &Rig, function: &str, arguments: &[&str]) {
        Self::start(rig, function, arguments).finish().await;
    }

    /// Waits until the function calls `cue(name)`, and keeps it there until `work` is done.
    pub async fn on_cue(&mut self, name: &str, work: impl Future<Output = ()>) {
        let cue = timeout(3 * WAIT_TIMEOUT, self.cues.next_line()).await.expect("the script hangs").unwrap();
        assert_eq!(cue.as_deref(), Some(name), "{}", fs::read_to_string(&self.log).unwrap());
        work.await;
        self.child.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Closes its standard input, and waits for it to succeed. Returns the line that it printed after its cues.
    pub async fn finish(mut self) -> Option<String> {
        let status = timeout(5 * WAIT_TIMEOUT, self.child.wait()).await.expect("the script hangs").unwrap();
        assert!(status.success(), "{}", fs::read_to_string(&self.log).unwrap());
        timeout(WAIT_TIMEOUT, self.cues.next_line()).await.expect("its output stays open").unwrap()
    }
}

/// Its branches `trunk` and `topic` have `total.py`.
pub async fn gitea_with_branches() -> Gitea {
    let (gitea, folder) = (Gitea::start().await, tempfile::tempdir().unwrap());
    let script = format!(
        "git init -q -b trunk; git config user.name Test; git config user.email test@example.invalid
         printf 'def total(prices):\\n    return 0\\n' >total.py; git add -A; git commit -qm First
         git switch -qc topic; echo topic >TOPIC; git add -A; git commit -qm Topic; git push -q {} trunk topic",
        gitea.url_with_token()
    );
    assert!(clean("bash", folder.path()).args(["-ec", &script]).status().await.unwrap().success());
    gitea
}

/// Every agent starts from that repository, and may publish there.
async fn with_repository(setup: Setup) -> (Gitea, Rig) {
    let gitea = gitea_with_branches().await;
    let repository =
        format!("repository = {{ url = '{}', token_env = 'READ', write_token_env = 'WRITE' }}", gitea.url());
    let setup = setup.every_agent(&repository).envs([("READ", &*gitea.read_token), ("WRITE", &gitea.write_token)]);
    (gitea, setup.start().await)
}
