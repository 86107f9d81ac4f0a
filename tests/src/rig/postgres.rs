//! A private Postgres server on loopback.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::{tool, until};

/// Postgres refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Postgres {
    folder: TempDir,
    port: u16,
    server: Option<Child>,
}

/// PgBouncer. It stops when it is dropped.
pub struct Pooler {
    pub url: String,
    _process: tokio::process::Child,
    _folder: TempDir,
}

impl Postgres {
    pub async fn start() -> Self {
        let folder = new_folder();
        let mut cluster = tar::Archive::new(empty_cluster().await);
        cluster.set_preserve_ownerships(geteuid().is_root());
        cluster.unpack(folder.path()).unwrap();
        let mut postgres = Self { folder, port: super::replica::free_port(), server: None };
        postgres.resume().await;
        postgres
    }

    pub fn url(&self) -> String {
        format!("postgres://cairn@127.0.0.1:{}/postgres?sslmode=disable", self.port)
    }

    pub async fn connect(&self) -> PgConnection {
        PgConnection::connect(&self.url()).await.unwrap()
    }

    /// `mode` is `session` or `transaction`.
    pub async fn pooler(&self, mode: &str) -> Pooler {
        let (folder, port) = (new_folder(), super::replica::free_port());
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=cairn\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = any\npool_mode = {mode}\ndefault_pool_size = 100\nserver_login_retry = 1\n",
            self.port
        );
        std::fs::write(folder.path().join("pgbouncer.ini"), settings).unwrap();
        let mut command = tokio::process::Command::new(tool("pgbouncer"));
        command.arg("pgbouncer.ini").current_dir(folder.path()).env_clear().stderr(Stdio::null()).kill_on_drop(true);
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        let process = command.spawn().unwrap();
        until("PgBouncer to start", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        Pooler {
            url: self.url().replace(&self.port.to_string(), &port.to_string()),
            _process: process,
            _folder: folder,
        }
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
        let mut server = command("postgres", self.folder.path());
        server.args(["-p", &self.port.to_string(), "-h", "127.0.0.1", "-k", "", "-N", "200"]).stderr(Stdio::null());
        // Tests crash processes but never the kernel, so `fsync` changes nothing for them. The benchmark must pay for it.
        if !cfg!(feature = "bench") {
            server.args(["-c", "fsync=off"]);
        }
        self.server = Some(server.spawn().unwrap());
        until("Postgres to start", async || PgConnection::connect(&self.url()).await.is_ok()).await;
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A tar archive of the `data` folder that `initdb` makes. Unpacking it is much quicker than running `initdb` again.
async fn empty_cluster() -> &'static [u8] {
    static ARCHIVE: OnceCell<Vec<u8>> = OnceCell::const_new();
    let make = async || {
        let folder = new_folder();
        let mut initdb = command("initdb", folder.path());
        initdb.args(["--no-sync", "--auth=trust", "--username=cairn", "--encoding=UTF8", "--no-locale"]);
        // Dozens of tests unpack and remove the cluster, so it is cut to a quarter of its size. The benchmark's is not.
        let is_small = !cfg!(feature = "bench");
        initdb.args(is_small.then_some("--wal-segsize=1"));
        let made = tokio::process::Command::from(initdb).output().await.unwrap();
        assert!(made.status.success(), "initdb: {}", String::from_utf8_lossy(&made.stderr));
        // These folders are the two template databases, which only `CREATE DATABASE` reads.
        for template in ["data/base/1", "data/base/4"].into_iter().filter(|_| is_small) {
            std::fs::remove_dir_all(folder.path().join(template)).unwrap();
        }
        // The test node passes its pods' connections on to loopback.
        std::fs::write(folder.path().join("data/pg_hba.conf"), "host all all all trust\n").unwrap();
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_dir_all("data", folder.path().join("data")).unwrap();
        archive.into_inner().unwrap()
    };
    ARCHIVE.get_or_init(make).await
}

/// A temporary folder that belongs to the user that Postgres runs as.
fn new_folder() -> TempDir {
    let folder = TempDir::with_prefix("cairn-postgres-").unwrap();
    if geteuid().is_root() {
        std::os::unix::fs::chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
    }
    folder
}

/// One of Postgres's programs, set to work on `data` in `folder`.
fn command(program: &str, folder: &Path) -> Command {
    let mut command = Command::new(tool("initdb").canonicalize().unwrap().with_file_name(program));
    command.env_clear().arg("-D").arg(folder.join("data")).current_dir(folder);
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}
