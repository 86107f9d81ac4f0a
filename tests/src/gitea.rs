//! A real Gitea, in a temporary folder and on a free loopback port.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::git::clean;
use crate::rig::{tool, until};

/// Stops on drop. It has one user, `acme`, with a private repository `app` whose default branch is `trunk`.
pub struct Gitea {
    pub origin: String,
    pub read_token: String,
    pub write_token: String,
    _process: Child,
    folder: TempDir,
}

impl Gitea {
    pub async fn start() -> Self {
        let (folder, port) =
            (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
        let (root, origin) = (folder.path().display(), format!("http://127.0.0.1:{port}"));
        let settings = format!(
            "I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true\nWORK_PATH = {root}\n\
             [server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {port}\nROOT_URL = {origin}/\nDISABLE_SSH = true\n\
             OFFLINE_MODE = true\nLFS_START_SERVER = true\n\
             [database]\nDB_TYPE = sqlite3\nPATH = {root}/gitea.db\nSQLITE_JOURNAL_MODE = WAL\nSQLITE_TIMEOUT = 60000\n\
             [security]\nINSTALL_LOCK = true\n[oauth2]\nENABLED = false\n[cron.update_checker]\nENABLED = false\n\
             [indexer]\nISSUE_INDEXER_TYPE = db\n[log]\nLEVEL = warn\n"
        );
        fs::write(folder.path().join("app.ini"), settings).unwrap();
        let run = async |arguments: &str| {
            let output = command(&folder, arguments).output().await.unwrap();
            assert!(output.status.success(), "gitea {arguments}: {output:?}");
            String::from_utf8(output.stdout).unwrap()
        };
        run("migrate").await;
        run("admin user create --username acme --password a-long-password --email acme@example.invalid --must-change-password=false").await;
        let token = async |name, scopes| {
            let printed =
                run(&format!("admin user generate-access-token --raw -u acme -t {name} --scopes {scopes}")).await;
            // Gitea logs to the same stream, and its warning about a slow query comes after the token.
            let token = printed.lines().find(|line| line.len() == 40 && hex::decode(line).is_ok());
            token.unwrap_or_else(|| panic!("Gitea printed no token: {printed}")).to_owned()
        };
        let (read_token, write_token) =
            (token("read", "read:repository").await, token("write", "write:repository,write:issue,write:user").await);
        let log = File::create(folder.path().join("web.log")).unwrap();
        let process = command(&folder, "web").stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let gitea = Self { origin, read_token, write_token, _process: process, folder };
        until("Gitea to start", async || gitea.call("GET", "/version", Value::Null).await.is_some()).await;
        gitea
            .call("POST", "/user/repos", json!({ "name": "app", "private": true, "default_branch": "trunk" }))
            .await
            .unwrap();
        gitea
    }

    pub fn url(&self) -> String {
        format!("{}/acme/app", self.origin)
    }

    /// The URL as a person's remote may have it.
    pub fn url_with_token(&self) -> String {
        self.url().replace("://", &format!("://acme:{}@", self.write_token))
    }

    /// Calls the API below the repository, which must succeed.
    pub async fn api(&self, method: &str, path: &str, body: Value) -> Value {
        let answer = self.call(method, &format!("/repos/acme/app{path}"), body).await;
        answer.unwrap_or_else(|| {
            panic!("{method} {path}: {}", fs::read_to_string(self.folder.path().join("web.log")).unwrap())
        })
    }

    async fn call(&self, method: &str, path: &str, body: Value) -> Option<Value> {
        let mut curl = clean("curl", self.folder.path());
        curl.args([
            "--silent",
            "--fail",
            "--request",
            method,
            "--oauth2-bearer",
            &self.write_token,
            &format!("{}/api/v1{path}", self.origin),
        ]);
        if !body.is_null() {
            curl.args(["--header", "content-type: application/json", "--data", &body.to_string()]);
        }
        let output = curl.output().await.unwrap();
        output.status.success().then(|| serde_json::from_slice(&output.stdout).unwrap_or_default())
    }
}

fn command(folder: &TempDir, arguments: &str) -> Command {
    let mut command = clean(tool("gitea").to_str().unwrap(), folder.path());
    command
        .env("HOME", folder.path())
        .arg("--config")
        .arg(folder.path().join("app.ini"))
        .args(arguments.split(' '))
        .stdin(Stdio::null());
    command
}
