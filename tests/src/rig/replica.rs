//! One `cairn serve` process, started with nothing in its environment but what the test gave it.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::{Client, Setup, TOKEN, WAIT_TIMEOUT, binary, tool, until};

pub struct Replica {
    pub address: SocketAddr,
    pub config_file: PathBuf,
    client: Client,
    process: Child,
    folder: PathBuf,
}

/// A port below the range that the kernel hands out by itself, so that it stays free across a restart.
pub fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| rand::random_range(20_000..32_000)).take(100);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).expect("a free port")
}

impl Replica {
    pub(super) async fn start(rig: &Path, setup: &Setup) -> Result<Self, String> {
        let folder = tempfile::Builder::new().prefix("replica-").tempdir_in(rig).unwrap().keep();
        let config_file = folder.join("cairn.toml");
        let mut setup = setup.clone();
        if setup.config["listen"].as_str() == Some("127.0.0.1:0") {
            setup = setup.config(&format!("listen = '127.0.0.1:{}'", free_port()));
        }
        fs::write(&config_file, setup.render()).unwrap();
        let docker_host = std::env::var_os("DOCKER_HOST").map(|host| ("DOCKER_HOST", host));
        setup.armed.iter().for_each(|(failpoint, action)| fs::write(folder.join(failpoint), action).unwrap());
        let program = setup.program.clone().unwrap_or_else(|| binary("cairn"));
        let mut command = Command::new(&program);
        if let Some(limits) = setup.descriptors {
            command = Command::new(tool("prlimit"));
            command.arg(format!("--nofile={limits}")).arg(&program);
        }
        let mut process = command
            .args(["serve", "--config"])
            .arg(&config_file)
            .env_clear()
            .envs(docker_host)
            .envs([("HOME", &folder), ("CAIRN_FAILPOINTS", &folder)])
            .envs(setup.env.iter().cloned())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(File::create(folder.join("log")).unwrap())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let Some(line) =
            timeout(WAIT_TIMEOUT, lines.next_line()).await.expect("the server neither started nor stopped").unwrap()
        else {
            assert!(!process.wait().await.unwrap().success());
            return Err(fs::read_to_string(folder.join("log")).unwrap());
        };
        let address = line.strip_prefix("listening on ").expect("the ready line").parse().unwrap();
        Ok(Self { address, config_file, client: Client::new(address, TOKEN), process, folder })
    }

    /// Writes this setup to its configuration file, which it has yet to reload.
    pub fn rewrite_config(&self, setup: &Setup) {
        fs::write(&self.config_file, setup.clone().config(&format!("listen = '{}'", self.address)).render()).unwrap();
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn pid(&self) -> u32 {
        self.process.id().expect("the replica is running")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.join("log")).unwrap()
    }

    /// The first value that the log has for a field.
    pub fn logged(&self, field: &str) -> Option<String> {
        let value =
            |line: &str| Some(serde_json::from_str::<serde_json::Value>(line).ok()?[field].as_str()?.to_owned());
        self.log().lines().find_map(value)
    }

    /// The whole reply of the metrics endpoint.
    pub async fn scrape(&self) -> String {
        let mut stream = tokio::net::TcpStream::connect(self.logged("address").unwrap()).await.unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: cairn\r\n\r\n").await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        response
    }

    /// A counter or a gauge, named with its labels.
    pub async fn metric(&self, name: &str) -> u64 {
        let metrics = self.scrape().await;
        let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
        value.unwrap_or_else(|| panic!("no {name} in {metrics}"))
    }

    /// A figure of `/proc/PID/status`, such as `Threads` or `VmHWM` (in KiB).
    pub fn status(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// The CLI, set up to talk to this replica.
    pub fn command(&self, arguments: &[&str]) -> Command {
        self.command_of(&binary("cairn"), arguments)
    }

    pub fn command_of(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().env("HOME", &self.folder).env("PATH", std::env::var_os("PATH").unwrap());
        command.env("CAIRN_SERVER", self.url()).env("CAIRN_TOKEN", TOKEN).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub async fn cli(&self, arguments: &[&str]) -> Output {
        timeout(WAIT_TIMEOUT, self.command(arguments).output()).await.expect("the CLI hangs").unwrap()
    }

    /// Runs the CLI, which must succeed, and returns its standard output.
    pub async fn cli_ok(&self, arguments: &[&str]) -> String {
        let output = self.cli(arguments).await;
        assert!(output.status.success(), "cairn {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid().cast_signed()).unwrap(), signal).unwrap();
    }

    /// `kill -9`.
    pub async fn kill(&mut self) {
        self.kill_now();
        self.exited().await;
    }

    pub(super) fn kill_now(&mut self) {
        let _ = self.process.start_kill();
    }

    /// SIGTERM, and a clean exit.
    pub async fn terminate(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.exited().await.success());
    }

    pub async fn exited(&mut self) -> ExitStatus {
        timeout(WAIT_TIMEOUT, self.process.wait()).await.expect("the replica does not exit").unwrap()
    }

    /// Arms a failpoint for one hit: `crash`, `error` or `hold`.
    pub fn arm(&self, failpoint: &str, action: &str) {
        let _ = fs::remove_file(self.hit_file(failpoint));
        fs::write(self.folder.join("arming"), action).unwrap();
        fs::rename(self.folder.join("arming"), self.folder.join(failpoint)).unwrap();
    }

    pub async fn reached(&self, failpoint: &str) {
        until(failpoint, async || self.hit_file(failpoint).exists()).await;
    }

    /// Lets a held failpoint go on.
    pub fn release(&self, failpoint: &str) {
        fs::remove_file(self.hit_file(failpoint)).unwrap();
    }

    fn hit_file(&self, failpoint: &str) -> PathBuf {
        self.folder.join(format!("{failpoint}.hit"))
    }
}

impl Deref for Replica {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
