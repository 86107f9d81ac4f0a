//! Sessions in pods.

use anyhow::Result;
use cairn_coordinator::config::AgentFile;
use cairn_coordinator::model::{PodSettings, ProviderKind};
use cairn_coordinator::sandbox::provider::Provider;
use cairn_coordinator::sandbox::provider::kubernetes::Kubernetes;
use cairn_tests::kubernetes::{apply, node_folder, sandbox_image};
use cairn_tests::relay::Relay;
use cairn_tests::rig::{GATE, eventually, until};
use serde_json::{Value, json};

use super::*;
use crate::harnesses::assert_has;
use crate::providers::{contract, whole_turns};

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn it_keeps_the_contract_directly_and_through_the_api_server() -> Result<()> {
    let (namespace, image) = (Namespace::enforced().await, sandbox_image().await.to_owned());
    let pod = Some(PodSettings { cpu_request: 0.01, ..PodSettings::default() });
    let settings =
        AgentFile { provider: ProviderKind::Kubernetes, image, pod, ..AgentFile::default() }.parse().unwrap().provider;
    for is_direct in [true, false] {
        let [provider, peer] = [(); 2].map(|()| Kubernetes::new(&namespace.config(is_direct), "contract", None));
        contract(&provider, &peer, &settings).await?;
        tokio::join!(provider.close(), peer.close());
    }
    namespace.until_none("cairn.role").await;
    Ok(())
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn whole_turns_run_in_pods_in_memory_and_on_disk() {
    let on = async |storage: &str| {
        let (_namespace, rig) = without_proof(Setup::default().every_agent(&format!("storage = '{storage}'"))).await;
        whole_turns(&rig).await;
        rig.finish().await;
    };
    tokio::join!(on("tmpfs"), on("disk"));
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn a_pod_is_as_its_agent_asks_and_its_supervisor_cannot_be_stopped_or_impersonated() {
    apply(
        r#"{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "plain"}, "handler": "runc"}"#,
    )
    .await;
    let agent =
        "[agents.shell]\nworkspace_size = '8MiB'\n[agents.shell.pod]\nruntime_class = 'plain'\nlabels.team = 'billing'
        node_selector.'kubernetes.io/os' = 'linux'\ntolerations = [{ key = 'sandboxes' }]\npull_secrets = ['registry']";
    let (namespace, mut rig) = without_proof(Setup::default().config(agent)).await;
    let attack = r#"for signal in KILL STOP TERM; do kill -$signal 1; done; cat /proc/1/environ; ls /var/run/secrets; head -c 9M /dev/zero >full; rm full
        python3 - <<'END'
import socket
held = [socket.create_connection(("127.0.0.1", 7410)) for _ in range(500)]
with socket.create_connection(("127.0.0.1", 7410)) as claim:
    claim.sendall(b"P\0\0\0\0")
    print(claim.makefile("rb").read(8))
taker = socket.socket()
taker.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
taker.bind(("127.0.0.1", 7410))
END
        while :; do date +%N >>ticks; sleep 0.01; done >/dev/null 2>&1 &
        until [ -s ticks ]; do sleep 0.01; done"#;
    let said = rig.shell("s", &format!("exec 2>&1; {attack}")).await;
    for refusal in [
        "environ: Permission denied",
        "secrets': No such file",
        "No space left",
        r"cairn\n\x01\x01",
        "Address already in use",
    ] {
        assert_has(&said, refusal);
    }
    let name = namespace.pod().await;
    let pod: Value = serde_json::from_str(&namespace.kubectl(&format!("get pod {name} --output=json")).await).unwrap();
    let spec = &pod["spec"];
    assert_eq!(
        json!([
            spec["runtimeClassName"],
            pod["metadata"]["labels"]["team"],
            spec["nodeSelector"],
            spec["tolerations"][0],
            spec["imagePullSecrets"]
        ]),
        json!(["plain", "billing", { "kubernetes.io/os": "linux" }, { "key": "sandboxes", "operator": "Exists" }, [{ "name": "registry" }]])
    );

    // The pod is not paused, and still nothing of the agent's runs between turns.
    rig.restart().await;
    let ticks = namespace.kubectl(&format!("exec {name} -- cat /workspace/ticks")).await;
    assert_eq!(ticks.as_bytes(), rig.read("s", "ticks").await.unwrap());
    assert!(rig.turn("shell", "s", "true").await.completed().run.warm);
    rig.finish().await;
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn a_spare_holds_the_base_and_no_pod_is_leaked() {
    let setup = Setup::postgres().with_metrics().env("CAIRN_LOG", "cairn=info,cairn::engine::spares=debug");
    let (namespace, mut rig) =
        without_proof(setup.config("agents.shell = { setup = 'echo prepared >base', spare = 1 }")).await;
    rig.cli_ok(&["environment", "build", "shell"]).await;
    let has_base = async || {
        let spare = namespace.pod().await;
        cairn_tests::kubernetes::run(
            "kubectl",
            &["-n", &namespace.name, "exec", &spare, "--", "cat", "/workspace/base"],
            "",
        )
        .await
        .is_ok()
    };
    until("a spare with the base", has_base).await;
    let spare = namespace.pod().await;
    until("it to be offered", async || {
        rig.logs().rsplit("the environment").next().unwrap().contains("a spare is ready")
    })
    .await;
    assert_eq!(rig.shell("s", "cat base; touch mine").await, "prepared");
    namespace.kubectl(&format!("exec {spare} -- cat /workspace/mine")).await;

    // One pod's replica dies just after making it, and another's row is lost.
    rig.restart_with(|setup| setup.config("agents.shell.spare = 0")).await;
    rig.arm("after_create_sandbox", "crash");
    let run = rig.submit(cairn_tests::rig::submission("shell", "crashed", "true")).await.unwrap();
    rig.exited().await;
    let mut database = rig.postgres.as_ref().unwrap().connect().await;
    let forget = "DELETE FROM sandboxes WHERE session_id = (SELECT id FROM sessions WHERE name = 's')";
    assert_eq!(sqlx::query(forget).execute(&mut database).await.unwrap().rows_affected(), 1);
    rig.restart().await;
    rig.watch(&run).await.end().await.completed();
    rig.stop("crashed").await;
    namespace.until_none("cairn.role").await;
    rig.finish().await;
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn an_api_server_that_is_away_fails_no_running_turn_even_across_a_takeover() {
    let outage = async |is_direct: bool| {
        let api = Relay::to(([127, 0, 0, 1], 6443).into()).await;
        let server = format!("server: https://{}\n    tls-server-name: 10.77.0.1", api.address);
        let real = std::fs::read_to_string(node_folder().join("kubeconfig")).unwrap();
        let kubeconfig = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&kubeconfig, real.replace("server: https://10.77.0.1:6443", &server)).unwrap();
        let (namespace, mut rig) = without_proof(Setup::postgres()).await;
        let through_relay = |setup: Setup| setup.env("KUBECONFIG", kubeconfig.path().to_str().unwrap());
        rig.restart_with(|setup| through_relay(setup.config(&format!("kubernetes.direct = {is_direct}")))).await;

        let mut watch =
            rig.begin("shell", "s", &format!("echo once >>log; echo begun; {GATE}; echo going; {GATE}")).await;
        watch.until_text("begun").await;
        api.set_up(false);
        namespace.open_gate().await;
        if is_direct {
            watch.until_text("going").await;
        }
        // The successor has never seen the pod. The outage is longer than a sandbox may be unreachable.
        rig.restart().await;
        tokio::time::sleep(std::time::Duration::from_secs(40)).await;
        api.set_up(true);
        namespace.open_gate().await;
        assert_eq!(rig.watch(&watch.run).await.end().await.completed().run.generation, 1);
        assert_eq!(rig.read("s", "log").await.unwrap(), b"once\n");
        rig.finish().await;
    };
    tokio::join!(outage(true), outage(false));
}

/// This program runs again in a pod, where its roots are memory `emptyDir`s.
#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn random_histories_hold_on_memory_volumes() {
    let (namespace, image) = (Namespace::unenforced().await, sandbox_image().await);
    namespace.kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce-", namespace.name)).await;
    let roots =
        ["a", "b"].map(|machine| ["workspace", "home", "state"].map(|root| format!("{machine}/{root}"))).concat();
    let name = |root: &String| root.replace('/', "-");
    let container = |name: &str, command: Value, mounts: Value| {
        let confined =
            json!({ "runAsUser": 1000, "capabilities": { "drop": ["ALL"] }, "allowPrivilegeEscalation": false });
        let env = json!([{ "name": "CAIRN_TEST_MOUNTS", "value": "/roots" }]);
        json!([{ "name": name, "image": image, "command": command, "volumeMounts": mounts, "env": env, "securityContext": confined }])
    };
    let mounts = |within: &'static str| {
        roots
            .iter()
            .map(move |root| json!({ "name": name(root), "mountPath": format!("/roots/{root}"), "subPath": within }))
    };
    let volumes = roots.iter().map(|root| json!({ "name": name(root), "emptyDir": { "medium": "Memory" } }));
    let program = json!({ "name": "program", "hostPath": { "path": std::env::current_exe().unwrap() } });
    let spec = json!({
        "restartPolicy": "Never",
        "volumes": volumes.chain([program]).collect::<Value>(),
        "initContainers": container("folders", json!(["sh", "-c", "for root in /roots/*/*; do mkdir $root/own; done"]), mounts("").collect()),
        "containers": container(
            "histories",
            json!(["/program", "--exact", "disk::histories::on_tmpfs"]),
            mounts("own").chain([json!({ "name": "program", "mountPath": "/program" })]).collect(),
        ),
    });
    let metadata = json!({ "name": "histories", "namespace": namespace.name });
    apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }).to_string()).await;
    let ended = async || {
        Some(namespace.kubectl("get pod histories --output=jsonpath={.status.phase}").await)
            .filter(|it| it.ends_with("ed"))
    };
    eventually("the histories to end", ended).await;
    assert_has(&namespace.kubectl("logs histories").await, "test result: ok. 1 passed");
}
