//! The Kubernetes provider and the Helm chart. Most of these need the test node, so `make test-kubernetes` runs them.

mod chart;
mod faults;
mod installed;
mod network;
mod pods;

use cairn_tests::kubernetes::Namespace;
use cairn_tests::rig::{ANTHROPIC_KEY, OPENAI_KEY, Rig, Setup};

/// For a test that is not about the network, and so need not wait for its proof.
async fn without_proof(setup: Setup) -> (Namespace, Rig) {
    let namespace = Namespace::unenforced().await;
    let rig = namespace.host(setup.every_agent("pod.accept_open_network = true")).await.start().await;
    (namespace, rig)
}

/// Whether `cairn doctor` passes, and what it prints.
async fn doctor(rig: &Rig, kubeconfig: &std::path::Path) -> (bool, String) {
    let mut command = rig.command(&["doctor", "--config", rig.config_file.to_str().unwrap()]);
    command.envs([("ANTHROPIC_API_KEY", ANTHROPIC_KEY), ("OPENAI_API_KEY", OPENAI_KEY)]);
    let output = command.env("KUBECONFIG", kubeconfig).output().await.unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}
