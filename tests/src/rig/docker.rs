//! Looks at containers from outside, with Docker's own client.

use tokio::process::Command;

/// The path of the socket that the replicas under test use.
pub fn socket() -> String {
    std::env::var("DOCKER_HOST").map_or_else(|_| "/var/run/docker.sock".to_owned(), |host| host.replace("unix://", ""))
}

/// Runs `docker`, which must succeed, and returns what it printed.
pub async fn run(arguments: &[&str]) -> String {
    let output = Command::new("docker").args(arguments).output().await.expect("docker is installed");
    assert!(output.status.success(), "docker {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// The container may already be on its way out.
pub async fn remove(id: &str) {
    let gone = async || {
        let output = Command::new("docker").args(["rm", "--force", id]).output().await.unwrap();
        output.status.success() || String::from_utf8_lossy(&output.stderr).contains("No such container")
    };
    super::until("the container to be removed", gone).await;
}

pub async fn is_paused(id: &str) -> bool {
    run(&["inspect", "--format", "{{.State.Paused}}", id]).await == "true"
}

pub(super) async fn list(command: &[&str], deployment: &str) -> Vec<String> {
    run(&listing(command, &label(deployment))).await.lines().map(str::to_owned).collect()
}

pub(super) fn remove_deployment(deployment: &str) {
    let docker = |arguments: &[&str]| std::process::Command::new("docker").args(arguments).output();
    for (list, remove) in [(&["ps"][..], &["rm", "--force"][..]), (&["volume", "ls"], &["volume", "rm"])] {
        let ids = docker(&listing(list, &label(deployment))).map(|output| output.stdout).unwrap_or_default();
        let ids = String::from_utf8_lossy(&ids);
        if !ids.is_empty() {
            let _ = docker(&[remove, &ids.lines().collect::<Vec<_>>()].concat());
        }
    }
}

fn label(deployment: &str) -> String {
    format!("label=cairn.deployment={deployment}")
}

fn listing<'a>(command: &[&'a str], label: &'a str) -> Vec<&'a str> {
    let all: &[&str] = if command == ["ps"] { &["--all"] } else { &[] };
    [command, all, &["--quiet", "--filter", label]].concat()
}
