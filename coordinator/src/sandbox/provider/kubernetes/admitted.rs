//! Checks that the pod that was admitted has every protection that was asked for. A cluster's webhooks and policies can
//! change anything on the way.

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, SecurityContext, Volume};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::error::ErrorKind;

pub fn confirm(wanted: &Pod, admitted: &Pod) -> Result<(), SandboxError> {
    let [asked, given] = [wanted, admitted].map(|pod| pod.spec.clone().unwrap_or_default());
    let (ours, theirs) = (containers(&asked), containers(&given));
    let each = |holds: &dyn Fn(&Container, &Container) -> bool| ours.iter().zip(&theirs).all(|(a, b)| holds(a, b));
    let secured = |holds: fn(SecurityContext, SecurityContext) -> bool| {
        each(&|a, b| {
            holds(a.security_context.clone().unwrap_or_default(), b.security_context.clone().unwrap_or_default())
        })
    };
    let limit = |container: &Container, name: &str| amount(container.resources.as_ref()?.limits.as_ref()?.get(name)?);
    let volumes = |spec: &PodSpec| spec.volumes.iter().flatten().map(bounds).collect::<Vec<_>>();
    let has_label =
        |(name, value)| admitted.metadata.labels.as_ref().is_some_and(|labels| labels.get(name) == Some(value));
    let runs_nothing_else = |it: &Container| {
        it.lifecycle.is_none()
            && [&it.liveness_probe, &it.readiness_probe, &it.startup_probe].iter().all(|it| it.is_none())
    };
    let shared_namespaces = [given.host_network, given.host_pid, given.host_ipc, given.share_process_namespace];

    let protections = [
        ("only its own containers", ours.len() == theirs.len()),
        (
            "the supervisor as its only program",
            each(&|a, b| (&a.command, &a.args) == (&b.command, &b.args) && runs_nothing_else(b)),
        ),
        ("uid 1000", secured(|a, b| (a.run_as_user, a.run_as_group) == (b.run_as_user, b.run_as_group))),
        ("a read-only root", secured(|_, b| b.read_only_root_filesystem == Some(true))),
        (
            "an unprivileged mode",
            secured(|_, b| b.privileged != Some(true) && b.allow_privilege_escalation == Some(false)),
        ),
        ("all capabilities dropped", secured(|a, b| a.capabilities == b.capabilities)),
        (
            "its system call filter",
            secured(|_, b| b.seccomp_profile.is_some_and(|profile| profile.type_ != "Unconfined")),
        ),
        ("its CPU limit", each(&|a, b| limit(a, "cpu") == limit(b, "cpu"))),
        ("its memory limit", each(&|a, b| limit(a, "memory") == limit(b, "memory"))),
        (
            "only its own bounded volumes",
            volumes(&asked) == volumes(&given) && each(&|a, b| a.volume_mounts == b.volume_mounts),
        ),
        ("the service account's token left out", given.automount_service_account_token == Some(false)),
        ("service links left out", given.enable_service_links == Some(false)),
        ("its own namespaces", !shared_namespaces.contains(&Some(true))),
        ("restarts turned off", given.restart_policy == asked.restart_policy),
        (
            "its runtime class",
            asked.runtime_class_name.is_none() || given.runtime_class_name == asked.runtime_class_name,
        ),
        ("its labels", wanted.metadata.labels.iter().flatten().all(has_label)),
    ];
    let missing: Vec<_> = protections.iter().filter(|(_, holds)| !holds).map(|(name, _)| *name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(SandboxErrorKind::Insecure
        .because(format!("the cluster admitted the pod without {}, so no agent was given it", missing.join(", ")))
        .with_remedy("exempt the namespace from the webhook or the policy that changes its pods"))
}

fn containers(spec: &PodSpec) -> Vec<&Container> {
    spec.containers.iter().chain(spec.init_containers.iter().flatten()).collect()
}

/// `None` for a volume that is not a bounded `emptyDir`.
fn bounds(volume: &Volume) -> Option<(String, Option<String>, f64)> {
    let folder = volume.empty_dir.as_ref()?;
    Some((volume.name.clone(), folder.medium.clone(), amount(folder.size_limit.as_ref()?)?))
}

/// In thousandths. The API server rewrites a quantity in its shortest form, such as `2` for `2000m`.
fn amount(Quantity(text): &Quantity) -> Option<f64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let scale = match &text[number.len()..] {
        "m" => 1.0,
        "" => 1e3,
        suffix => {
            let power = (1..).zip("KMGTPE".chars()).find(|(_, letter)| suffix.to_uppercase().starts_with(*letter))?.0;
            1e3 * if suffix.ends_with('i') { 1024_f64 } else { 1000_f64 }.powi(power)
        }
    };
    Some((number.parse::<f64>().ok()? * scale).round())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::pod::Order;
    use super::*;
    use crate::config::AgentFile;
    use crate::model::PodSettings;

    #[test]
    fn each_protection_is_missed_by_name_and_harmless_changes_pass() {
        let agent = AgentFile::default().parse().unwrap();
        let pod = PodSettings { runtime_class: Some("gvisor".into()), ..PodSettings::default() };
        let wanted =
            Order::new("a".into(), &Default::default(), agent.provider.container().unwrap(), &pod).describe("d");
        let (container, context) = ("/spec/containers/0", "/spec/containers/0/securityContext");
        let limits = "/spec/containers/0/resources/limits";
        for (within, key, value, missing) in [
            (limits, "memory", json!("4Gi"), ""),
            (limits, "cpu", json!("2"), ""),
            (container, "image", json!("mirror.example.org/cairn-sandbox"), ""),
            ("/metadata/labels", "team", json!("a"), ""),
            ("/spec", "initContainers", json!([{ "name": "a" }, { "name": "proxy" }]), "own containers"),
            (container, "command", json!(["sh"]), "only program"),
            (container, "livenessProbe", json!({}), "only program"),
            (context, "runAsUser", json!(0), "uid 1000"),
            (context, "readOnlyRootFilesystem", Value::Null, "read-only root"),
            (context, "privileged", json!(true), "unprivileged"),
            ("/spec/containers/0/securityContext/capabilities", "add", json!(["NET_RAW"]), "capabilities"),
            (context, "seccompProfile", json!({ "type": "Unconfined" }), "system call filter"),
            (limits, "cpu", Value::Null, "CPU limit"),
            (limits, "memory", json!("4G"), "memory limit"),
            ("/spec/volumes/0", "emptyDir", json!({}), "bounded volumes"),
            (container, "volumeMounts", json!([]), "bounded volumes"),
            ("/spec", "automountServiceAccountToken", json!(true), "token"),
            ("/spec", "enableServiceLinks", Value::Null, "service links"),
            ("/spec", "shareProcessNamespace", json!(true), "namespaces"),
            ("/spec", "restartPolicy", json!("Always"), "restarts"),
            ("/spec", "runtimeClassName", Value::Null, "runtime class"),
            ("/metadata/labels", "cairn.network", json!("isolated"), "labels"),
        ] {
            let mut admitted = wanted.clone();
            let table = admitted.pointer_mut(within).unwrap().as_object_mut().unwrap();
            table.insert(key.to_owned(), value);
            table.retain(|_, value| !value.is_null());
            let [wanted, admitted] = [wanted.clone(), admitted].map(|pod| serde_json::from_value(pod).unwrap());
            let refusal = confirm(&wanted, &admitted).err().map(|error| error.to_string()).unwrap_or_default();
            assert!(refusal.contains(missing) && refusal.is_empty() == missing.is_empty(), "{key}: {refusal}");
        }
    }
}
