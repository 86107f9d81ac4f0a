//! Each CLI with no Cairn: in the same image, on the same workspace, talking straight to the scripted model.

use std::process::Stdio;
use std::time::{Duration, Instant};

use cairn_tests::rig::{docker, image};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout, Command};

use crate::cases::USUAL;
use crate::prepared;

const CLAUDE: &str = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 DISABLE_TELEMETRY=1 DISABLE_AUTOUPDATER=1 \
    ANTHROPIC_API_KEY=dummy ANTHROPIC_BASE_URL=$MODEL exec claude -p --input-format=stream-json \
    --output-format=stream-json --verbose --include-partial-messages --permission-mode=bypassPermissions";
const CODEX: &str = r#"OPENAI_API_KEY=dummy exec codex -c model_provider=local \
    -c "model_providers.local={name='local',base_url='$MODEL/v1',env_key='OPENAI_API_KEY',wire_api='responses'}" \
    -c approval_policy=never -c sandbox_mode=danger-full-access -c web_search=disabled -c analytics.enabled=false \
    -c feedback.enabled=false -c otel.metrics_exporter=none -c check_for_update_on_startup=false \
    -c features.plugins=false -c features.apps=false -c features.goals=false -c features.shell_snapshot=false \
    app-server --listen stdio://"#;

struct Cli {
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

pub async fn turns(agent: &str, model_url: &str, prompts: &[String]) -> Vec<Duration> {
    let name = format!("cairn-bench-{:x}", rand::random::<u64>());
    let script = format!("cp -r /seed/. . && {}", if agent == "claude" { CLAUDE } else { CODEX });
    let mut process = Command::new("docker")
        .args(["run", "--interactive", "--name", &name, "--network", "host", "--workdir", "/workspace"])
        .args(["/workspace", "/home/agent", "/tmp"].map(|folder| format!("--tmpfs={folder}:exec,uid=1000,size=1g")))
        .arg(format!("--volume={}:/seed:ro", prepared(USUAL.name).display()))
        .args(["--env", &format!("MODEL={model_url}"), "--env", "HOME=/home/agent"])
        .args(["--entrypoint", "bash", image().await, "-c", &script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut cli =
        Cli { input: process.stdin.take().unwrap(), output: BufReader::new(process.stdout.take().unwrap()).lines() };

    let mut thread = Value::Null;
    if agent == "codex" {
        let hello =
            json!({"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "bench", "version": "0"}}});
        cli.ask(hello, |line| line["id"] == 1).await;
        let start = json!({"id": 2, "method": "thread/start", "params": {"cwd": "/workspace"}});
        thread = cli.ask(start, |line| line["id"] == 2).await["result"]["thread"]["id"].clone();
    }
    let mut times = Vec::new();
    for (id, prompt) in (3..).zip(prompts) {
        let content = json!([{"type": "text", "text": prompt}]);
        let began = Instant::now();
        if agent == "claude" {
            let turn = json!({"type": "user", "message": {"role": "user", "content": content}});
            assert_eq!(cli.ask(turn, |line| line["type"] == "result").await["result"], "done");
        } else {
            let turn = json!({"id": id, "method": "turn/start", "params": {"threadId": thread, "input": content}});
            let end = cli.ask(turn, |line| line["method"] == "turn/completed").await;
            assert_eq!(end["params"]["turn"]["status"], "completed");
        }
        times.push(began.elapsed());
        // As between Cairn's turns, what it does after its answer is not timed.
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    docker::remove(&name).await;
    process.wait().await.unwrap();
    times
}

impl Cli {
    async fn ask(&mut self, request: Value, is_answer: impl Fn(&Value) -> bool) -> Value {
        self.input.write_all(format!("{request}\n").as_bytes()).await.unwrap();
        loop {
            let line = serde_json::from_str(&self.output.next_line().await.unwrap().expect("the CLI ended")).unwrap();
            if is_answer(&line) {
                return line;
            }
        }
    }
}
