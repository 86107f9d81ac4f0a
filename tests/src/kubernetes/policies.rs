//! A stand-in for a network plugin's policy engine, which the test node lacks.
//!
//! It reads one namespace's real NetworkPolicies and enforces them with iptables, a moment after each pod starts. It knows
//! label selectors, namespaces by name, address ranges and numbered ports.

use std::fmt::Write;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{Selector, SelectorExt};
use kube::{Api, Client, Config, ResourceExt};
use tokio_util::task::AbortOnDropHandle;

use super::{node_folder, run};

/// Enforces nothing once it is dropped.
pub struct PolicyEngine {
    chains: [String; 2],
    _task: AbortOnDropHandle<()>,
}

/// The peers and the ports of one rule. `None` stands for any.
type Rule = (Option<Vec<NetworkPolicyPeer>>, Option<Vec<NetworkPolicyPort>>);

impl PolicyEngine {
    pub async fn start(namespace: &str) -> Self {
        let _ = cairn_shared::identity::crypto().install_default();
        let file = Kubeconfig::read_from(node_folder().join("kubeconfig")).unwrap();
        let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
        config.proxy_url = None;
        let (client, namespace) = (Client::try_from(config).unwrap(), namespace.to_owned());
        let (pods, policies) = (Api::<Pod>::all(client.clone()), Api::<NetworkPolicy>::namespaced(client, &namespace));

        let chains = ["out", "in"].map(|way| format!("{way}-{:08x}", rand::random::<u32>()));
        let [out, into] = chains.clone();
        // As with real plugins, the node itself can always reach a pod.
        restore(&format!(":{out} -\n:{into} -\n-I FORWARD -j {out}\n-I INPUT -j {out}\n-I FORWARD -j {into}\n")).await;
        let task = tokio::spawn(async move {
            let (all, mut applied) = (ListParams::default(), String::new());
            loop {
                let (pods, policies) = (pods.list(&all).await.unwrap().items, policies.list(&all).await.unwrap().items);
                let specs: Vec<_> = policies.into_iter().filter_map(|policy| policy.spec).collect();
                let rules =
                    chain(&out, true, &namespace, &pods, &specs) + &chain(&into, false, &namespace, &pods, &specs);
                if rules != applied {
                    restore(&rules).await;
                    applied = rules;
                }
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        });
        Self { chains, _task: AbortOnDropHandle::new(task) }
    }
}

impl Drop for PolicyEngine {
    fn drop(&mut self) {
        for chain in &self.chains {
            let _ = std::process::Command::new("iptables").args(["--flush", chain]).status();
        }
    }
}

async fn restore(rules: &str) {
    run("iptables-restore", &["--noflush", "--wait"], &format!("*filter\n{rules}COMMIT\n")).await.unwrap();
}

fn chain(name: &str, is_egress: bool, namespace: &str, pods: &[Pod], specs: &[NetworkPolicySpec]) -> String {
    let (own, other, kind) = if is_egress { ("-s", "-d", "Egress") } else { ("-d", "-s", "Ingress") };
    let mut chain = format!(":{name} -\n-A {name} -m conntrack --ctstate ESTABLISHED -j RETURN\n");
    for (pod, address) in with_addresses(pods).filter(|(pod, _)| pod.namespace().unwrap() == namespace) {
        let applies = |spec: &&NetworkPolicySpec| {
            selects(&spec.pod_selector, pod) && spec.policy_types.iter().flatten().any(|it| it == kind)
        };
        let rules = |spec: &NetworkPolicySpec| -> Vec<Rule> {
            let outward = spec.egress.iter().flatten().map(|rule| (rule.to.clone(), rule.ports.clone()));
            let inward = spec.ingress.iter().flatten().map(|rule| (rule.from.clone(), rule.ports.clone()));
            if is_egress { outward.collect() } else { inward.collect() }
        };
        for (peers, ports) in specs.iter().filter(applies).flat_map(rules) {
            let any = || vec![String::new()];
            let peers = peers
                .map_or_else(any, |peers| peers.iter().flat_map(|it| matches(it, other, namespace, pods)).collect());
            let port = |it: &NetworkPolicyPort| {
                format!("-p {} --dport {}", it.protocol.as_ref().unwrap(), serde_json::json!(it.port))
            };
            for port in ports.map_or_else(any, |ports| ports.iter().map(port).collect()) {
                peers
                    .iter()
                    .for_each(|peer| writeln!(chain, "-A {name} {own} {address} {port} {peer} -j RETURN").unwrap());
            }
        }
        if specs.iter().any(|spec| applies(&spec)) {
            writeln!(chain, "-A {name} {own} {address} -j DROP").unwrap();
        }
    }
    chain
}

/// The iptables conditions that each let some of a peer through. `side` is `-s` or `-d`.
fn matches(peer: &NetworkPolicyPeer, side: &str, namespace: &str, pods: &[Pod]) -> Vec<String> {
    if let Some(block) = &peer.ip_block {
        let option = if side == "-s" { "--src-range" } else { "--dst-range" };
        let exceptions = block.except.iter().flatten().map(|range| {
            let (first, bits) = range.split_once('/').unwrap();
            let hosts = u32::MAX.checked_shr(bits.parse().unwrap()).unwrap_or(0);
            let last = first.parse::<std::net::Ipv4Addr>().unwrap().to_bits() | hosts;
            format!(" -m iprange ! {option} {first}-{}", std::net::Ipv4Addr::from_bits(last))
        });
        return vec![format!("{side} {}{}", block.cidr, exceptions.collect::<String>())];
    }
    let named =
        peer.namespace_selector.as_ref().map(|it| &*it.match_labels.as_ref().unwrap()["kubernetes.io/metadata.name"]);
    let is_peer =
        |pod: &Pod| pod.namespace().unwrap() == named.unwrap_or(namespace) && selects(&peer.pod_selector, pod);
    with_addresses(pods).filter(|(pod, _)| is_peer(pod)).map(|(_, address)| format!("{side} {address}")).collect()
}

fn selects(selector: &Option<LabelSelector>, pod: &Pod) -> bool {
    Selector::try_from(selector.clone().unwrap_or_default()).unwrap().matches(pod.labels())
}

fn with_addresses(pods: &[Pod]) -> impl Iterator<Item = (&Pod, &String)> {
    pods.iter().filter_map(|pod| Some((pod, pod.status.as_ref()?.pod_ip.as_ref()?)))
}
