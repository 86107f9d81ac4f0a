//! What a sandbox's pod looks like. It passes Pod Security's `restricted` level.

use std::time::Duration;

use cairn_shared::handshake::{POD_PORT, POD_SUBFOLDER, claim_digest};
use cairn_shared::proto::supervisor::v1::Claim;
use serde_json::{Value, json};

use crate::model::{ContainerSettings, PodSettings, ReplicaId, Toleration, WorkspaceStorage};
use crate::support::units::Size;

pub const DEPLOYMENT_LABEL: &str = "cairn.deployment";
pub const ROLE_LABEL: &str = "cairn.role";
pub const REPLICA_LABEL: &str = "cairn.replica";
/// The chart's network policies select pods by it.
const NETWORK_LABEL: &str = "cairn.network";
const NAME_PREFIX: &str = "cairn-";
const SUPERVISOR: &str = "/usr/local/bin/cairn-supervisor";
/// How long Kubernetes lets an evicted sandbox live, for its turn to end or be salvaged.
const GRACE_SECONDS: u32 = 60;
/// Kubernetes ends a listener or a witness after this, in case no replica is left to remove it.
pub const HELPER_LIFETIME: Duration = Duration::from_secs(3600);
const HELPER_MEMORY: Size = Size::mib(64);

/// `seal.rs` explains the last two.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Sandbox,
    Listener,
    Witness,
}

pub struct Order<'a> {
    pub id: String,
    pub claim_digest: String,
    pub role: Role,
    /// Whose listener or witness it is. Those of `cairn doctor` are no replica's.
    pub replica: Option<ReplicaId>,
    pub container: &'a ContainerSettings,
    pub pod: &'a PodSettings,
}

pub fn name(id: &str) -> String {
    format!("{NAME_PREFIX}{id}")
}

pub fn id_in(name: &str) -> Option<&str> {
    name.strip_prefix(NAME_PREFIX)
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox",
            Self::Listener => "listener",
            Self::Witness => "witness",
        }
    }
}

impl<'a> Order<'a> {
    pub fn new(id: String, claim: &Claim, container: &'a ContainerSettings, pod: &'a PodSettings) -> Self {
        Self { id, claim_digest: claim_digest(claim), role: Role::Sandbox, replica: None, container, pod }
    }

    pub fn describe(&self, deployment: &str) -> Value {
        let (pod, is_sandbox) = (self.pod, self.role == Role::Sandbox);
        let network = if is_sandbox { &self.container.network } else { "isolated" };
        let mut labels = json!(pod.labels);
        for (label, value) in [(DEPLOYMENT_LABEL, deployment), (ROLE_LABEL, self.role.name()), (NETWORK_LABEL, network)]
        {
            labels[label] = value.into();
        }
        if let Some(replica) = self.replica {
            labels[REPLICA_LABEL] = replica.to_string().into();
        }
        labels["sidecar.istio.io/inject"] = "false".into();
        let toleration = |Toleration { key, value, effect }: &Toleration| json!({ "key": key, "operator": if value.is_some() { "Equal" } else { "Exists" }, "value": value, "effect": effect });
        let mut supervisor = self.container("sandbox", &["pod", &self.claim_digest]);
        supervisor["ports"] = json!([{ "name": "supervisor", "containerPort": POD_PORT }]);
        let mut spec = json!({
            "containers": [supervisor],
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            // The agent sees the same host name in every sandbox of its session.
            "hostname": "sandbox",
            "terminationGracePeriodSeconds": if is_sandbox { GRACE_SECONDS } else { 1 },
            "activeDeadlineSeconds": (!is_sandbox).then_some(HELPER_LIFETIME.as_secs()),
            "runtimeClassName": pod.runtime_class,
            "nodeSelector": pod.node_selector,
            "tolerations": pod.tolerations.iter().map(toleration).collect::<Value>(),
            "imagePullSecrets": pod.pull_secrets.iter().map(|name| json!({ "name": name })).collect::<Value>(),
        });
        if is_sandbox {
            self.add_volumes(&mut spec);
        }
        if network == "none" {
            // A lookup then fails at once, instead of waiting for a server that the policy hides.
            (spec["dnsPolicy"], spec["dnsConfig"]) = ("None".into(), json!({ "nameservers": ["127.0.0.1"] }));
        }
        // The last two ask autoscalers not to evict it just to save a node.
        let annotations = json!({
            "linkerd.io/inject": "disabled",
            "cluster-autoscaler.kubernetes.io/safe-to-evict": (!is_sandbox).to_string(),
            "karpenter.sh/do-not-disrupt": is_sandbox.to_string(),
        });
        json!({ "metadata": { "name": name(&self.id), "labels": labels, "annotations": annotations }, "spec": spec })
    }

    fn container(&self, name: &str, arguments: &[&str]) -> Value {
        let (cpus, memory) = match self.role {
            Role::Sandbox => (self.container.cpus, self.container.memory),
            Role::Listener | Role::Witness => (0.25, HELPER_MEMORY),
        };
        let resources = |cpus: f64, memory: Size| json!({ "cpu": format!("{:.0}m", cpus * 1000.0), "memory": memory.0.to_string() });
        json!({
            "name": name,
            "image": self.container.image,
            "command": [SUPERVISOR],
            "args": arguments,
            "workingDir": "/",
            // This is a file on the node that anyone may write to without limit, so it goes where the agent cannot reach.
            "terminationMessagePath": "/opt/cairn/closed/termination-log",
            "resources": {
                "limits": resources(cpus, memory),
                "requests": resources(self.pod.cpu_request.min(cpus), self.pod.memory_request.min(memory)),
            },
            "securityContext": {
                "runAsUser": 1000,
                "runAsGroup": 1000,
                "runAsNonRoot": true,
                "readOnlyRootFilesystem": true,
                "allowPrivilegeEscalation": false,
                "capabilities": { "drop": ["ALL"] },
                "seccompProfile": { "type": "RuntimeDefault" },
            },
        })
    }

    /// The agent owns the first three folders, which takes an init container. The supervisor's `pod.rs` says why.
    fn add_volumes(&self, spec: &mut Value) {
        let ContainerSettings { storage, workspace_size, home_size, state_size, tmp_size, .. } = *self.container;
        let owned = [
            ("workspace", "/workspace", workspace_size),
            ("home", "/home/agent", home_size),
            ("state", "/state", state_size),
        ];
        let shared = [("tmp", "/tmp", tmp_size), ("shm", "/dev/shm", tmp_size)];
        let volume = |name: &str, size: Size, storage| {
            let medium = (storage == WorkspaceStorage::Tmpfs).then_some("Memory");
            json!({ "name": name, "emptyDir": { "medium": medium, "sizeLimit": size.0.to_string() } })
        };
        let mount = |(name, path, _): (&str, &str, Size), within: Option<&str>| json!({ "name": name, "mountPath": path, "subPath": within });

        let mut init = self.container("folders", &[&["pod-folders"][..], &owned.map(|(_, path, _)| path)].concat());
        init["volumeMounts"] = json!(owned.map(|folder| mount(folder, None)));
        spec["initContainers"] = json!([init]);
        let mounts = owned.map(|folder| mount(folder, Some(POD_SUBFOLDER))).into_iter();
        spec["containers"][0]["volumeMounts"] = mounts.chain(shared.map(|folder| mount(folder, None))).collect();
        let volumes = owned.map(|(name, _, size)| volume(name, size, storage)).into_iter();
        spec["volumes"] =
            volumes.chain(shared.map(|(name, _, size)| volume(name, size, WorkspaceStorage::Tmpfs))).collect();
    }
}
