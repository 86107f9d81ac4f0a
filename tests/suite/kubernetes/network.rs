//! The proof that a pod has no way out.

use cairn_tests::kubernetes::{NODE_ADDRESS, node_folder};
use cairn_tests::rig::until;
use cairn_tests::web::{WebServer, reply};

use super::*;
use crate::harnesses::assert_has;

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn where_policies_are_enforced_a_pod_reaches_only_what_the_gateway_allows() {
    let (namespace, server) = (Namespace::enforced().await, WebServer::start(|_| reply(200, &[], "reached")).await);
    let setup =
        Setup::default().config(&format!("agents.shell.allow_private_hosts = ['localhost:{}']", server.address.port()));
    let mut rig = namespace.host(setup).await.start().await;
    let (port, curl) = (server.address.port(), "curl -s --max-time 2");
    let script =
        format!("{curl} --noproxy '*' {NODE_ADDRESS}:{port} || echo closed; {curl} --noproxy '' localhost:{port}");
    assert_eq!(rig.shell("s", &script).await, "closed\nreached");

    // A listener that has died proves nothing, so another takes its place.
    let [first] = namespace.pods("cairn.role=listener").await.try_into().unwrap();
    namespace.kubectl(&format!("delete pod {first}")).await;
    rig.shell("other", "true").await;
    assert!(matches!(&namespace.pods("cairn.role=listener").await[..], [second] if *second != first));

    let (is_sound, report) = doctor(&rig, &node_folder().join("kubeconfig")).await;
    assert!(is_sound && report.contains("v1.34") && report.contains("starts confined"), "{report}");
    rig.terminate().await;
    namespace.until_none("cairn.role!=sandbox").await;
    rig.finish().await;
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn a_cluster_that_enforces_no_policy_is_refused_unless_that_is_accepted() {
    let (namespace, server) = (Namespace::unenforced().await, WebServer::start(|_| reply(200, &[], "reached")).await);
    let setup = Setup::default().config("agents.open = { harness = 'shell', pod.accept_open_network = true }");
    let (rig, kubeconfig) = (namespace.host(setup).await.start().await, node_folder().join("kubeconfig"));
    let script = format!("curl -s --noproxy '*' {NODE_ADDRESS}:{}", server.address.port());
    let (refused, (is_sound, report)) = tokio::join!(rig.turn("shell", "s", &script), doctor(&rig, &kubeconfig));
    assert_has(refused.failed("sandbox_insecure"), "pod.accept_open_network");
    assert!(
        !is_sound && report.contains("does not enforce") && report.contains("open has pod.accept_open_network"),
        "{report}"
    );
    assert_eq!(server.visits().len(), 0);
    assert_eq!(rig.turn("open", "s", &script).await.completed().run.answer, "reached");
    rig.finish().await;
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn a_killed_replicas_listener_and_witness_are_removed_and_a_live_ones_stay() {
    let namespace = Namespace::enforced().await;
    let mut rig = namespace.host(Setup::postgres()).await.start().await;
    let helpers = async || namespace.pods("cairn.role!=sandbox").await;
    rig.shell("s", "true").await;
    let (lasting, mut other) = (helpers().await, rig.add_replica().await);
    // A visit's sandbox is made by the replica that serves the call.
    other.exec("s", "true").await;
    assert_eq!((lasting.len(), helpers().await.len()), (2, 4));
    other.kill().await;
    until("only the live replica's pods to be left", async || helpers().await == lasting).await;
    rig.restart().await;
    namespace.until_none("cairn.role!=sandbox").await;
    rig.finish().await;
}

/// As in a namespace that denies all ingress and no egress.
#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn a_listener_that_no_pod_can_reach_proves_nothing() {
    let namespace = Namespace::enforced().await;
    namespace.kubectl("delete networkpolicy cairn-listener cairn-isolated").await;
    namespace.kubectl(r#"patch networkpolicy cairn-closed --patch={"spec":{"policyTypes":["Ingress"]}}"#).await;
    let rig = namespace.host(Setup::default()).await.start().await;
    assert_has(rig.turn("shell", "s", "true").await.failed("sandbox_insecure"), "cannot be proved");
    namespace.until_none("cairn.role").await;
    rig.finish().await;
}
