//! Reads how a pod stands, and why, from what Kubernetes says of it.

use std::net::IpAddr;
use std::time::SystemTime;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::pod::{REPLICA_LABEL, ROLE_LABEL, Role};
use crate::model::ReplicaId;
use crate::sandbox::provider::Eviction;
use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::error::ErrorKind;

const IMAGE_FAULTS: [&str; 4] = ["ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"];
const FINAL_IMAGE_FAULTS: [&str; 6] =
    ["InvalidImageName", "ErrImageNeverPull", "not found", "manifest unknown", "denied", "nauthorized"];

#[derive(Clone)]
pub struct Status {
    pub stage: Stage,
    pub eviction: Option<Eviction>,
    pub is_being_deleted: bool,
    pub is_sandbox: bool,
    /// Whose listener or witness it is.
    pub replica: Option<ReplicaId>,
    pub created_at: SystemTime,
}

#[derive(Clone)]
pub enum Stage {
    /// With the error to give if it never gets further.
    Starting(SandboxError),
    Running(IpAddr),
    /// It has stopped, or will never start.
    Ended(SandboxError),
}

impl Status {
    pub fn of(pod: &Pod) -> Self {
        let (facts, status) = (&pod.metadata, pod.status.clone().unwrap_or_default());
        let time = |time: &Option<Time>| time.as_ref().map(|Time(time)| SystemTime::from(*time));
        let (disruption, deleted_at) = (disruption(&status), time(&facts.deletion_timestamp));
        let (stage, eviction) = match (stage(&status), disruption) {
            (Stage::Ended(_), Some(error)) => {
                (Stage::Ended(error.clone()), Some(Eviction { error, ends_at: SystemTime::UNIX_EPOCH }))
            }
            (Stage::Ended(error), None) => (Stage::Ended(error), None),
            (stage, disruption) => {
                let error = disruption.unwrap_or_else(|| evicted("somebody has deleted it", "send the prompt again"));
                (stage, deleted_at.map(|ends_at| Eviction { error, ends_at }))
            }
        };
        let label = |name| facts.labels.as_ref()?.get(name);
        Self {
            stage,
            eviction,
            is_being_deleted: deleted_at.is_some(),
            is_sandbox: label(ROLE_LABEL).is_some_and(|role| role == Role::Sandbox.name()),
            replica: label(REPLICA_LABEL).and_then(|id| id.parse().ok()).map(ReplicaId),
            created_at: time(&facts.creation_timestamp).unwrap_or_else(SystemTime::now),
        }
    }

    /// For a pod that no longer exists. `last` is how it last stood, if that is known.
    pub fn deleted(last: Option<Self>) -> Self {
        let (stage, eviction) = last.map(|last| (last.stage, last.eviction)).unzip();
        let ended = stage.filter(|stage| matches!(stage, Stage::Ended(_)));
        Self {
            eviction: eviction.flatten().filter(|_| ended.is_some()),
            stage: ended.unwrap_or_else(|| Stage::Ended(SandboxError::lost("its pod was deleted"))),
            is_being_deleted: true,
            is_sandbox: true,
            replica: None,
            created_at: SystemTime::UNIX_EPOCH,
        }
    }
}

fn stage(status: &PodStatus) -> Stage {
    let state = |it: &Option<Vec<ContainerStatus>>| it.as_ref()?.first()?.state.clone();
    let [init, main] =
        [&status.init_container_statuses, &status.container_statuses].map(|it| state(it).unwrap_or_default());
    let failed_init = init.terminated.filter(|ended| ended.exit_code != 0);
    if let Some(ended) = main.terminated.as_ref().or(failed_init.as_ref()) {
        return Stage::Ended(match (ended.reason.as_deref(), ended.exit_code) {
            (Some("OOMKilled"), _) => SandboxError::out_of_memory(),
            // The supervisor does not know the mode, or there is none.
            (Some("StartError"), _) | (_, 2) => SandboxErrorKind::ImageIncompatible
                .because("the image has no cairn-supervisor that can run in a pod")
                .with_remedy("rebuild it with this release's `cairn image build`, and push it under a new tag"),
            _ => SandboxError::lost("its pod has stopped"),
        });
    }
    let said =
        |reason: &Option<String>, message: &Option<String>| message.clone().or(reason.clone()).unwrap_or_default();
    if matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")) {
        return Stage::Ended(SandboxError::lost(&format!(
            "its pod has stopped: {}",
            said(&status.reason, &status.message)
        )));
    }
    if let Some(address) =
        status.pod_ip.as_ref().and_then(|address| address.parse().ok()).filter(|_| main.running.is_some())
    {
        return Stage::Running(address);
    }
    let waiting = init.waiting.or(main.waiting).unwrap_or_default();
    if let Some(reason) = waiting.reason.as_deref().filter(|reason| IMAGE_FAULTS.contains(reason)) {
        let complaint = said(&waiting.reason, &waiting.message);
        let error =
            SandboxErrorKind::ImageMissing.because(format!("the node cannot pull the image: {complaint}")).with_remedy(
                "push it to a registry that the nodes reach, and check the agent's `image` and `pod.pull_secrets`",
            );
        // The kubelet tries again, which helps if the registry was only busy or away.
        let is_final = FINAL_IMAGE_FAULTS.iter().any(|words| reason == *words || complaint.contains(words));
        return if is_final { Stage::Ended(error) } else { Stage::Starting(error) };
    }
    Stage::Starting(
        match status.conditions.iter().flatten().find(|it| it.type_ == "PodScheduled" && it.status == "False") {
            Some(unscheduled) => SandboxErrorKind::Unschedulable
                .because(format!("no node can take the pod: {}", said(&unscheduled.reason, &unscheduled.message)))
                .with_remedy(
                    "add a node, or check the agent's `pod` table for its requests, node selector and tolerations",
                ),
            None => SandboxErrorKind::ProviderRefused
                .because(format!("the pod did not start in time: {}", said(&waiting.reason, &waiting.message)))
                .with_remedy("see the namespace's events, or raise kubernetes.start_timeout"),
        },
    )
}

/// Why the cluster has chosen to end the pod, if it has.
fn disruption(status: &PodStatus) -> Option<SandboxError> {
    if status.reason.as_deref() == Some("Evicted") {
        let remedy =
            "if a volume was full, raise its size; if the node was short of memory, raise `pod.memory_request`";
        return Some(evicted(status.message.as_deref().unwrap_or_default().trim_end_matches([' ', '.']), remedy));
    }
    let target = status.conditions.iter().flatten().find(|it| it.type_ == "DisruptionTarget" && it.status == "True")?;
    let why = match target.reason.as_deref() {
        Some("EvictionByEvictionAPI") => "its node is being drained",
        _ => target.message.as_deref().unwrap_or("the cluster needs its node"),
    };
    Some(evicted(why, "send the prompt again, and the session goes on in a new pod"))
}

fn evicted(why: &str, remedy: &str) -> SandboxError {
    SandboxErrorKind::Evicted.because(format!("the sandbox's pod was evicted: {why}")).with_remedy(remedy)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pull_is_given_up_only_if_trying_again_cannot_help() {
        for (reason, message, is_final) in [
            ("ErrImagePull", "pull QPS exceeded", false),
            ("ImagePullBackOff", "429 Too Many Requests", false),
            ("ErrImagePull", "registry.example.org/a:1: not found", true),
            ("ErrImagePull", "401 Unauthorized", true),
            ("InvalidImageName", "", true),
        ] {
            let status =
                json!({ "containerStatuses": [{ "state": { "waiting": { "reason": reason, "message": message } } }] });
            match stage(&serde_json::from_value(status).unwrap()) {
                Stage::Ended(error) if is_final => assert_eq!(error.kind, SandboxErrorKind::ImageMissing),
                Stage::Starting(error) if !is_final => assert_eq!(error.kind, SandboxErrorKind::ImageMissing),
                _ => panic!("{reason}: {message}"),
            }
        }
    }
}
