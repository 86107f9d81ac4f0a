//! A conversation moves to the stock CLI, goes on there, and comes back into another deployment.

use cairn_tests::rig::{Rig, docker, image};
use tokio::net::{TcpStream, UnixListener};
use tokio_util::task::AbortOnDropHandle;

use super::{bash, last_capture, refused, rig_that_logs_captures};

/// The container has no network, so this leads from its loopback to the scripted model's socket.
const BRIDGE: &str = r#"
import os, socket, threading
listener = socket.create_server(("127.0.0.1", 8080))
if os.fork():
    os._exit(0)
def carry(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)
    sink.shutdown(socket.SHUT_WR)
while True:
    near, far = listener.accept()[0], socket.socket(socket.AF_UNIX)
    far.connect("/model.sock")
    for ends in (near, far), (far, near):
        threading.Thread(target=carry, args=ends).start()
"#;

/// Each CLI pointed at the scripted model, and taking one prompt instead of opening its screen.
const LAPTOP: &str = r#"
    python3 -c "$BRIDGE" > /dev/null 2>&1
    export HOME=/tmp/home ANTHROPIC_BASE_URL=http://127.0.0.1:8080 ANTHROPIC_API_KEY=dummy CODEX_API_KEY=dummy
    export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
    mkdir $HOME
    claude() { command claude "$@" -p "$PROMPT"; }
    codex() { command codex exec --skip-git-repo-check "$@" -c model_providers.cairn.base_url=http://127.0.0.1:8080/v1 "$PROMPT"; }
    eval "$COMMAND"
"#;

/// Runs the command that an export printed, and returns the answer.
async fn continue_on_laptop(rig: &Rig, folder: &str, command: &str, prompt: &str) -> String {
    let socket = rig.folder().join(format!("{folder}.sock"));
    let (listener, model) = (UnixListener::bind(&socket).unwrap(), rig.model.url().replace("http://", ""));
    let _bridge = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(&model).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    }));
    let folder = rig.folder().join(folder);
    let options = [
        format!("--user={}", rustix::process::getuid().as_raw()),
        format!("--volume={0}:{0}", folder.display()),
        format!("--volume={}:/model.sock", socket.display()),
        format!("--env=BRIDGE={BRIDGE}"),
        format!("--env=COMMAND={command}"),
        format!("--env=PROMPT={prompt}"),
    ];
    let mut arguments = vec!["run", "--rm", "--network=none", "--entrypoint=timeout"];
    arguments.extend(options.iter().map(String::as_str).chain([image().await, "100", "bash", "-c", LAPTOP]));
    docker::run(&arguments).await
}

async fn there_and_back(agent: &str) {
    let (rig, other) = tokio::join!(rig_that_logs_captures(), Rig::start());
    rig.turn(agent, "s", "codeword heron\nRUN: echo notes > notes").await.completed();
    // A warm turn of a real harness needs neither a scan nor a second reading of the workspace.
    rig.turn(agent, "s", "RUN: head -c 5M /dev/urandom > large").await.completed();
    rig.turn(agent, "s", "RUN: touch notes").await.completed();
    let capture = last_capture(&rig);
    assert!(!capture.scanned && capture.read_bytes < 1 << 20, "{capture:?}");

    let command = bash(&rig, "cairn export s laptop --with-conversation").await;
    assert!(command.contains(if agent == "claude" { " claude --resume " } else { " codex resume " }), "{command}");
    let answer = continue_on_laptop(&rig, "laptop", &command, "codeword plover\nRECALL").await;
    assert!(answer.contains("RECALLED") && answer.contains("heron"), "{answer}");

    let laptop = rig.folder().join("laptop").display().to_string();
    bash(&other, &format!("cd {laptop}; echo canary > .cairn/conversation/{agent}/auth.json; echo more >> notes"))
        .await;
    refused(&other, &format!("cairn import --agent shell back {laptop}"), &["harness_mismatch"]).await;
    bash(
        &other,
        &format!(
            "cairn import --agent {agent} back {laptop}; tar -cC {laptop} . | cairn import --agent {agent} piped -"
        ),
    )
    .await;
    let recalled = other.turn(agent, "back", "RECALL").await.completed().text();
    assert!(recalled.contains("heron") && recalled.contains("plover"), "{recalled}");
    assert_eq!(bash(&other, "cairn ls back; cairn cat back notes").await, "large\nnotes\nnotes\nmore");
    let listed = bash(&other, "cairn export piped - --with-conversation | tar -t").await;
    assert!(listed.contains(".jsonl") && !listed.contains("auth.json"), "{listed}");

    let without_transcript =
        format!("find {laptop}/.cairn -name '*.jsonl' -delete; cairn import --agent {agent} broken {laptop}");
    refused(&other, &without_transcript, &["archive_invalid", "transcript"]).await;
    tokio::join!(rig.finish(), other.finish());
}

#[tokio::test]
async fn claude_continues_on_a_laptop_and_comes_back() {
    there_and_back("claude").await;
}

#[tokio::test]
async fn codex_continues_on_a_laptop_and_comes_back() {
    there_and_back("codex").await;
}

#[tokio::test]
async fn an_agent_cannot_plant_settings_where_the_stock_cli_will_look() {
    let rig = Rig::start().await;
    rig.shell("s", "mkdir .cairn; echo own > .cairn/own").await;
    bash(&rig, "cairn export s out --with-conversation; cairn import --agent shell back out").await;
    assert_eq!(rig.shell("back", "ls -A .cairn").await, "own");
    let id = |session| {
        format!("cairn export {session} - --with-conversation | tar -xO .cairn/conversation/conversation.json")
    };
    assert_eq!(bash(&rig, &id("back")).await, bash(&rig, &id("s")).await);
    for script in ["mkdir .cairn/conversation", "rm -r .cairn; ln -s /tmp .cairn"] {
        rig.shell("s", script).await;
        refused(&rig, "cairn export s never --with-conversation", &["something of its own"]).await;
    }
    rig.finish().await;
}
