//! Agents with a `setup` script, whose sessions start from a base.

mod builds;
mod sessions;
mod storage;

use cairn_tests::git::GitServer;
use cairn_tests::rig::v1::{Build, GetEnvironmentRequest, RunState};
use cairn_tests::rig::{Client, Rig, Setup};

const APP: &str = "acme/app.git";
/// Stands for an install: it fails on a broken lock file, and makes a megabyte that no other build has.
const INSTALL: &str = "echo installing; ! grep -q broken lock || exit 7; mkdir deps; cp lock deps/version
    head -c 1M /dev/urandom > deps/data; echo tool > ~/tool";

/// The `shell` agent has a repository with the files `lock` and `readme`, and `INSTALL` as its set-up script.
async fn prepared(setup: Setup) -> (Rig, GitServer) {
    let server = GitServer::start(None, None).await;
    server.create(APP).await;
    server.commit(APP, "trunk", "lock", "1").await;
    server.commit(APP, "trunk", "readme", "first").await;
    let settings = format!("repository.url = '{}'\nsetup = '''{INSTALL}'''\nsetup_files = ['lock']", server.url(APP));
    let setup = setup.config(&format!("docker.layer_threshold = '512KiB'\n[agents.shell]\n{settings}"));
    (setup.start().await, server)
}

/// Oldest first.
async fn builds(client: &Client) -> Vec<Build> {
    let reply = client.environments().get_environment(GetEnvironmentRequest { name: "shell".into() }).await;
    reply.unwrap().into_inner().environment.unwrap().builds.into_iter().rev().collect()
}

async fn outcomes(client: &Client) -> Vec<RunState> {
    builds(client).await.iter().map(Build::state).collect()
}
