//! A private Postgres server on loopback, with its usual durability.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

use super::{tool, until};

/// Postgres refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    folder: TempDir,
    port: u16,
    server: Option<Child>,
}

impl Postgres {
    pub async fn start() -> Self {
        let folder = TempDir::with_prefix("cairn-postgres-").unwrap();
        if geteuid().is_root() {
            std::os::unix::fs::chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut postgres = Self { folder, port: super::replica::free_port(), server: None };
        let mut initdb = postgres.command("initdb");
        initdb.args(["--no-sync", "--auth=trust", "--username=cairn", "--encoding=UTF8", "--no-locale"]);
        let made = tokio::process::Command::from(initdb).output().await.unwrap();
        assert!(made.status.success(), "initdb: {}", String::from_utf8_lossy(&made.stderr));
        postgres.resume().await;
        postgres
    }

    pub fn url(&self) -> String {
        format!("postgres://cairn@127.0.0.1:{}/postgres?sslmode=disable", self.port)
    }

    pub async fn connect(&self) -> PgConnection {
        PgConnection::connect(&self.url()).await.unwrap()
    }

    /// Every row of every table, as text. Binary columns show in hexadecimal.
    pub async fn dump(&self) -> String {
        let dump = tokio::process::Command::new(tool("initdb").canonicalize().unwrap().with_file_name("pg_dump"))
            .arg(self.url())
            .output()
            .await
            .unwrap();
        assert!(dump.status.success(), "pg_dump: {}", String::from_utf8_lossy(&dump.stderr));
        String::from_utf8_lossy(&dump.stdout).into_owned()
    }

    /// Stops it as a crash would: at once, so that the next start has to recover.
    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            let _ = kill_process(Pid::from_child(&server), Signal::QUIT);
            let _ = server.wait();
        }
    }

    pub async fn resume(&mut self) {
        let mut server = self.command("postgres");
        server.args(["-p", &self.port.to_string(), "-h", "127.0.0.1", "-k", "", "-N", "200"]).stderr(Stdio::null());
        self.server = Some(server.spawn().unwrap());
        until("Postgres to start", async || PgConnection::connect(&self.url()).await.is_ok()).await;
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(tool("initdb").canonicalize().unwrap().with_file_name(program));
        command.env_clear().arg("-D").arg(self.folder.path().join("data")).current_dir(self.folder.path());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}
