//! What a cluster can do to a pod, each with its reason and its remedy.

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_tests::kubernetes::{apply, kubectl, least_values, node_folder, render, run};
use cairn_tests::rig::{GATE, until};
use cairn_tests::web::{Authority, WebServer, reply};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::*;
use crate::harnesses::assert_has;

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn a_pod_that_cannot_start_says_why() {
    let agents = "kubernetes.start_timeout = '20s'
        agents.elsewhere = { harness = 'shell', pod.node_selector.pool = 'absent' }
        agents.unpulled = { harness = 'shell', image = '127.0.0.1:1/absent:1' }
        agents.unfit = { harness = 'shell', image = 'cairn-test:pause' }
        agents.classless = { harness = 'shell', pod.runtime_class = 'absent' }
        agents.greedy = { harness = 'shell', memory = '40GiB' }";
    let (namespace, rig) = without_proof(Setup::default().config(agents)).await;
    namespace.kubectl("create quota small --hard=limits.memory=32Gi").await;
    let is_counted =
        async || namespace.kubectl("get quota small --output=jsonpath={.status.used}").await.contains("memory");
    until("the quota to count", is_counted).await;
    let cases = [
        ("elsewhere", "sandbox_unschedulable", "didn't match Pod's node affinity/selector"),
        ("unpulled", "image_missing", "pod.pull_secrets"),
        ("unfit", "image_incompatible", "cairn image build"),
        ("classless", "provider_refused", "RuntimeClass \"absent\" not found"),
        ("greedy", "sandbox_quota_exceeded", "raise the namespace's ResourceQuota"),
    ];
    let check = async |(agent, reason, words)| assert_has(rig.turn(agent, agent, "true").await.failed(reason), words);
    futures::future::join_all(cases.map(check)).await;
    namespace.until_none("cairn.role").await;
    rig.finish().await;
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn a_pod_that_waits_for_a_node_holds_up_no_other_and_goes_with_an_interrupted_doctor() {
    let namespace = Namespace::enforced().await;
    let setup = Setup::default().config("agents.absent = { harness = 'shell', pod.node_selector.pool = 'absent' }");
    let rig = namespace.host(setup).await.start().await;
    let mut doctor = rig.command(&["doctor", "--config", rig.config_file.to_str().unwrap()]);
    doctor.env("KUBECONFIG", node_folder().join("kubeconfig")).stdout(std::process::Stdio::null());
    let mut doctor = doctor.spawn().unwrap();
    namespace.pod().await;
    kill_process(Pid::from_raw(doctor.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    assert_eq!(doctor.wait().await.unwrap().code(), Some(130));
    namespace.until_none("cairn.role").await;

    // The quota has room for these two sandboxes, and does not count the pods of the proof.
    let mut values = least_values();
    values["sandboxes"] = json!({ "image": "b", "namespace": namespace.name, "quota": { "pods": 2 } });
    apply(&render(&values, &["--show-only=templates/sandboxes.yaml"]).await.unwrap()).await;
    let waiting = rig.begin("absent", "waiting", "true").await;
    namespace.pod().await;
    assert_eq!(rig.shell("s", "echo proved").await, "proved");
    assert!(rig.run(&waiting.run).await.error.is_none());
    rig.cancel(&waiting.run).await;
    rig.finish().await;
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn a_missing_right_is_named_and_doctor_lists_them_all() {
    let (namespace, mut rig) = without_proof(Setup::default()).await;
    namespace.kubectl("create role partial --verb=get,list,create,delete --resource=pods").await;
    namespace.kubectl("create rolebinding partial --role=partial --user=cairn").await;
    let (real, kubeconfig) =
        (std::fs::read_to_string(node_folder().join("kubeconfig")).unwrap(), rig.folder().join("kubeconfig"));
    std::fs::write(&kubeconfig, real.replace("\n  user:\n", "\n  user:\n    as: cairn\n")).unwrap();
    rig.restart_with(|setup| setup.config("kubernetes.direct = false").env("KUBECONFIG", kubeconfig.to_str().unwrap()))
        .await;
    assert_has(rig.turn("shell", "s", "true").await.failed("provider_refused"), "cannot watch resource \"pods\"");
    assert_has(&doctor(&rig, &kubeconfig).await.1, "may not watch pods, get pods/portforward, create pods/portforward");
    namespace.until_none("cairn.role").await;
    rig.finish().await;
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn a_pod_that_a_webhook_has_weakened_is_given_to_no_agent() {
    let (authority, (namespace, rig)) = (Authority::generate(), without_proof(Setup::default()).await);
    let patch =
        json!([{ "op": "remove", "path": "/spec/containers/0/securityContext/readOnlyRootFilesystem" }]).to_string();
    let webhook = WebServer::start_with(Some(&authority), move |visit| {
        let mut review: Value = serde_json::from_slice(&visit.body).unwrap();
        let uid = review["request"]["uid"].clone();
        review["response"] =
            json!({ "uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(&patch) });
        std::future::ready(reply(200, &[("content-type", "application/json")], review.to_string()))
    });
    let webhook = webhook.await;
    let hook = json!({
        "name": "weaken.cairn.test", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": { "url": webhook.url(), "caBundle": BASE64_STANDARD.encode(&authority.pem) },
        "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": namespace.name } },
        "rules": [{ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"] }],
    });
    let (version, kind) = ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
    apply(
        &json!({ "apiVersion": version, "kind": kind, "metadata": { "name": namespace.name }, "webhooks": [hook] })
            .to_string(),
    )
    .await;
    let trial = ["-n", &namespace.name, "run", "trial", "--image=a", "--dry-run=server"];
    until("the webhook to be used", async || run("kubectl", &trial, "").await.is_err() && !webhook.visits().is_empty())
        .await;

    assert_has(rig.turn("shell", "s", "true").await.failed("sandbox_insecure"), "without a read-only root");
    kubectl(&format!("delete mutatingwebhookconfiguration {}", namespace.name)).await;
    rig.finish().await;
}

/// What `kubectl drain` does to each pod of a node.
async fn evict(namespace: &Namespace, grace_seconds: u32) {
    let (name, options) = (namespace.pod().await, json!({ "gracePeriodSeconds": grace_seconds }));
    let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name }, "deleteOptions": options });
    let path = format!("/api/v1/namespaces/{}/pods/{name}/eviction", namespace.name);
    run("kubectl", &["create", "--raw", &path, "--filename=-"], &eviction.to_string()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn on_a_drained_node_a_turn_ends_in_time_or_is_salvaged() {
    let (namespace, rig) = without_proof(Setup::default()).await;
    let mut watch = rig.begin("shell", "s", &format!("echo first >file; echo begun; {GATE}")).await;
    watch.until_text("begun").await;
    evict(&namespace, 600).await;
    namespace.open_gate().await;
    watch.end().await.completed();

    let mut watch = rig.begin("shell", "s", "echo second >>file; echo begun; sleep 600").await;
    watch.until_text("begun").await;
    evict(&namespace, 35).await;
    let turn = watch.end().await;
    assert_has(turn.failed("sandbox_evicted"), "its node is being drained");
    assert_eq!(turn.run.generation, 2);
    rig.recover(&turn.run).await.unwrap();
    assert_eq!(rig.shell("s", "cat file").await, "first\nsecond");
    rig.finish().await;
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn running_out_of_memory_or_disk_is_named_and_the_session_goes_on() {
    let agents =
        "agents.shell.memory = '96MiB'\nagents.disk = { harness = 'shell', storage = 'disk', workspace_size = '8MiB' }";
    let (_namespace, rig) = without_proof(Setup::default().config(agents)).await;
    let check = async |(agent, script, reason, words)| {
        rig.turn(agent, agent, "echo kept >file").await.completed();
        assert_has(rig.turn(agent, agent, script).await.failed(reason), words);
        assert_eq!(rig.turn(agent, agent, "cat file").await.completed().run.answer, "kept\n");
    };
    tokio::join!(
        check(("shell", "head -c 200M /dev/zero >/tmp/full", "out_of_memory", "memory")),
        check(("disk", "head -c 20M /dev/urandom >full; sleep 600", "sandbox_evicted", "exceeds the limit")),
    );
    rig.finish().await;
}
