//! A git host on loopback: the real `git http-backend`, behind a check of the token.

use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::web::{Authority, Reply, Visit, WebServer, reply};

/// It accepts pushes from whoever has the token, so only the gateway stands between an agent and one.
pub struct GitServer {
    pub web: WebServer,
    root: TempDir,
    is_down: Arc<AtomicBool>,
}

impl GitServer {
    /// With a token, every repository is private.
    pub async fn start(token: Option<&str>, tls: Option<&Authority>) -> Self {
        Self::start_with(token.as_slice(), tls, |_| None).await
    }

    /// It takes any of `tokens`. `api` sees each request first, and answers those that are not git's.
    pub async fn start_with(
        tokens: &[&str],
        tls: Option<&Authority>,
        api: impl Fn(&Visit) -> Option<Reply> + Send + Sync + 'static,
    ) -> Self {
        let (root, is_down) = (TempDir::new().unwrap(), Arc::new(AtomicBool::new(false)));
        let expected: Vec<_> = tokens.iter().map(|token| format!("Basic {}", Self::credentials(token))).collect();
        let (served, down) = (root.path().join("served"), is_down.clone());
        let web = WebServer::start_with(tls, move |visit| {
            let given = visit.header("authorization");
            let refusal = if down.load(Ordering::SeqCst) {
                Some(reply(503, &[], "down"))
            } else if let Some(answer) = api(&visit) {
                Some(answer)
            } else if !expected.is_empty() && !expected.iter().any(|good| given == Some(good)) {
                // As careless as a server can be: it quotes what it was given.
                let encoded = given.unwrap_or_default().trim_start_matches("Basic ");
                let quoted = [encoded.as_bytes(), b" ", &BASE64_STANDARD.decode(encoded).unwrap_or_default()].concat();
                Some(reply(401, &[("www-authenticate", "Basic"), ("content-type", "text/plain")], quoted))
            } else {
                None
            };
            let served = served.clone();
            async move { if let Some(refusal) = refusal { refusal } else { backend(&served, visit).await } }
        });
        Self { web: web.await, root, is_down }
    }

    /// A token as it travels.
    pub fn credentials(token: &str) -> String {
        BASE64_STANDARD.encode(format!("x-access-token:{token}"))
    }

    /// `name` is a path such as `acme/app.git`.
    pub fn url(&self, name: &str) -> String {
        format!("{}/{name}", self.web.url())
    }

    /// Makes an empty repository whose default branch is `trunk`.
    pub async fn create(&self, name: &str) {
        std::fs::create_dir_all(self.folder(name)).unwrap();
        self.git(name, &["init", "--quiet", "--bare", "--initial-branch=trunk"]).await;
    }

    /// Commits one file to a branch, which starts from `trunk` if it is new. Returns the commit's id.
    pub async fn commit(&self, name: &str, branch: &str, file: &str, content: &str) -> String {
        let (tree, remote) = (TempDir::new().unwrap(), self.folder(name).display().to_string());
        let script = r#"git init --quiet && { git pull --quiet "$1" "$2" || git pull --quiet "$1" trunk || true; } &&
            printf %s "$4" > "$3" && git add . && git commit --quiet --message "Write $3" &&
            git push --quiet "$1" "HEAD:refs/heads/$2" && git rev-parse HEAD"#;
        let mut shell = clean("sh", tree.path());
        succeeded(shell.args(["-c", script, "sh", &remote, branch, file, content]).output().await.unwrap())
    }

    /// Runs git in the served repository.
    pub async fn git(&self, name: &str, arguments: &[&str]) -> String {
        succeeded(clean("git", &self.folder(name)).args(arguments).output().await.unwrap())
    }

    pub fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, Ordering::SeqCst);
    }

    pub fn folder(&self, name: &str) -> PathBuf {
        self.root.path().join("served").join(name)
    }
}

/// A command that none of the host's git settings or proxies reach.
pub fn clean(program: &str, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(folder).kill_on_drop(true);
    command.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_TERMINAL_PROMPT", "0"), ("EMAIL", "test@example.invalid")]);
    command.envs([("GIT_AUTHOR_NAME", "Test"), ("GIT_COMMITTER_NAME", "Test")]);
    command
}

fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

async fn backend(root: &Path, visit: Visit) -> Reply {
    let (path, query) = visit.target.split_once('?').unwrap_or((&visit.target, ""));
    let mut command = clean("git", Path::new("/"));
    command.arg("http-backend").env("GIT_PROJECT_ROOT", root).env("CONTENT_LENGTH", visit.body.len().to_string());
    command.envs([("GIT_HTTP_EXPORT_ALL", "1"), ("REMOTE_USER", "owner"), ("REQUEST_METHOD", visit.method.as_str())]);
    command.envs([("PATH_INFO", path), ("QUERY_STRING", query)]);
    for (variable, header) in [
        ("CONTENT_TYPE", "content-type"),
        ("HTTP_CONTENT_ENCODING", "content-encoding"),
        ("GIT_PROTOCOL", "git-protocol"),
    ] {
        command.envs(visit.header(header).map(|value| (variable, value)));
    }
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let (_, output) = tokio::join!(async move { input.write_all(&visit.body).await }, child.wait_with_output());
    let mut head = output.unwrap().stdout;
    let body = head.split_off(head.windows(4).position(|window| window == b"\r\n\r\n").unwrap() + 4);
    let head = String::from_utf8(head).unwrap();
    let headers: Vec<_> = head.lines().filter_map(|line| line.split_once(": ")).collect();
    let status = headers.iter().find(|(name, _)| *name == "Status").map_or(200, |(_, text)| text[..3].parse().unwrap());
    reply(status, &headers, body)
}
