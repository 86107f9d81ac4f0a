//! The real LiteLLM proxy, in front of the scripted model.

use std::fs::{self, File};

use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::rig::{free_port, tool, until};

pub const KEY: &str = "sk-dummy-litellm-master-key";
/// What LiteLLM itself sends to the model.
pub const MODEL_KEY: &str = "dummy-key-behind-litellm";

/// It serves `team-claude` and `team-gpt`, until it is dropped.
pub struct LiteLlm {
    pub url: String,
    _process: Child,
    _folder: TempDir,
}

impl LiteLlm {
    pub async fn start(model_url: &str) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let alias = |name, model, base: String| json!({ "model_name": name, "litellm_params": { "model": model, "api_base": base, "api_key": MODEL_KEY } });
        let config = json!({
            "model_list": [
                alias("team-claude", "anthropic/claude-opus-5-5", model_url.to_owned()),
                alias("team-gpt", "openai/gpt-6.1-sol", format!("{model_url}/v1")),
            ],
            "general_settings": { "master_key": KEY },
        });
        let (file, log) = (folder.path().join("config.yaml"), folder.path().join("log"));
        fs::write(&file, config.to_string()).unwrap();
        let mut process = Command::new(tool("litellm"))
            .args(["--host", "127.0.0.1", "--port", &port.to_string(), "--config"])
            .arg(&file)
            .env_clear()
            .env("HOME", folder.path())
            // Otherwise it downloads these at its start. A proxy where nothing listens stops whatever else it tries.
            .envs([("LITELLM_LOCAL_MODEL_COST_MAP", "True"), ("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")])
            .envs([("HTTPS_PROXY", "http://127.0.0.1:1"), ("NO_PROXY", "127.0.0.1")])
            .current_dir(folder.path())
            .stdout(File::create(&log).unwrap())
            .stderr(File::options().append(true).open(&log).unwrap())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        until("LiteLLM", async || {
            assert!(process.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&log).unwrap());
            TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        Self { url: format!("http://127.0.0.1:{port}"), _process: process, _folder: folder }
    }
}
