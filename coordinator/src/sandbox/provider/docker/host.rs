//! Finds the daemon's socket, by one rule for the server and for `cairn image build`.

use std::path::PathBuf;
use std::{env, fs};

use serde_json::Value;
use sha2::{Digest, Sha256};

pub const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";

/// The first of `docker.host`, `DOCKER_HOST`, the Docker CLI's context if that is a local socket, and the usual socket.
/// It reads files, so it blocks.
pub fn find_host(configured: Option<String>) -> String {
    let of_context = || host_of_context().filter(|host| host.starts_with("unix://"));
    configured.or_else(|| variable("DOCKER_HOST")).or_else(of_context).unwrap_or_else(|| DEFAULT_HOST.to_owned())
}

fn host_of_context() -> Option<String> {
    let folder = variable("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker")))?;
    let read = |file: &str, field: &str| {
        let content: Value = serde_json::from_slice(&fs::read(folder.join(file)).ok()?).ok()?;
        Some(content.pointer(field)?.as_str()?.to_owned())
    };
    let context = variable("DOCKER_CONTEXT").or_else(|| read("config.json", "/currentContext"))?;
    read(&format!("contexts/meta/{}/meta.json", hex::encode(Sha256::digest(context))), "/Endpoints/docker/Host")
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
