//! The network that a container joins: none, the isolated bridge, or one that the operator has made.

use std::collections::HashMap;

use bollard::models::{Ipam, IpamConfig, NetworkCreateRequest, NetworkInspect};

use super::daemon::{Daemon, NOT_FOUND, status};
use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::error::ErrorKind;

const NONE: &str = "none";
const ISOLATED: &str = "isolated";
const INTER_CONTAINER_OPTION: &str = "com.docker.network.bridge.enable_icc";

/// Docker's name for an agent's `network`. Deployments that choose the same subnet share one bridge.
pub fn name(setting: &str, subnet: &str) -> String {
    match setting {
        ISOLATED => format!("cairn-isolated-{}", subnet.replace('/', "-")),
        other => other.to_owned(),
    }
}

/// Checks the network, making it first if it is Cairn's own, and returns the container's network mode.
pub async fn prepare(daemon: &Daemon, setting: &str, subnet: &str) -> Result<String, SandboxError> {
    let name = name(setting, subnet);
    match setting {
        NONE => {}
        ISOLATED if daemon.engine.is_podman => {
            let message = "Podman cannot keep the containers of one network apart, as \"isolated\" must";
            return Err(SandboxErrorKind::ProviderRefused
                .because(message)
                .with_remedy("use \"none\" with allow_hosts, or name a network"));
        }
        ISOLATED => confirm_isolated(&name, &find_or_make(daemon, &name, subnet).await?, subnet)?,
        _ => confirm_named(&name, find(daemon, &name).await?)?,
    }
    Ok(name)
}

async fn find(daemon: &Daemon, name: &str) -> Result<Option<NetworkInspect>, SandboxError> {
    match daemon.api.inspect_network(name, None).await {
        Ok(network) => Ok(Some(network)),
        Err(error) if status(&error) == Some(NOT_FOUND) => Ok(None),
        Err(error) => Err(daemon.error(&format!("inspect the network {name}"), error)),
    }
}

async fn find_or_make(daemon: &Daemon, name: &str, subnet: &str) -> Result<NetworkInspect, SandboxError> {
    // Older daemons let two networks be made under one name at once.
    static MAKING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _alone = MAKING.lock().await;
    if let Some(network) = find(daemon, name).await? {
        return Ok(network);
    }
    let pool = IpamConfig { subnet: Some(subnet.to_owned()), ..Default::default() };
    let request = NetworkCreateRequest {
        name: name.to_owned(),
        driver: Some("bridge".to_owned()),
        enable_ipv6: Some(false),
        ipam: Some(Ipam { config: Some(vec![pool]), ..Default::default() }),
        options: Some(HashMap::from([(INTER_CONTAINER_OPTION.to_owned(), "false".to_owned())])),
        ..Default::default()
    };
    // Another replica may win the race to make it, which is as good.
    let made = daemon.api.create_network(request).await;
    find(daemon, name).await?.ok_or_else(|| {
        let cause = made.map_or_else(|error| error.to_string(), |_| "it was removed at once".to_owned());
        SandboxErrorKind::ProviderRefused.because(format!(
            "Docker could not make the isolated network on {subnet} ({cause}); \
             set docker.isolated_subnet to an IPv4 range that is free"
        ))
    })
}

fn confirm_isolated(name: &str, network: &NetworkInspect, subnet: &str) -> Result<(), SandboxError> {
    let pools = network.ipam.iter().flat_map(|ipam| ipam.config.iter().flatten());
    let between_containers = network.options.as_ref().and_then(|options| options.get(INTER_CONTAINER_OPTION));
    let fault = if network.driver.as_deref() != Some("bridge") {
        "is not a bridge"
    } else if between_containers.is_none_or(|allowed| allowed != "false") {
        "lets containers reach each other"
    } else if network.enable_ipv6 == Some(true) {
        "has IPv6, over which containers could reach each other"
    } else if !pools.map(|pool| pool.subnet.as_deref()).eq([Some(subnet)]) {
        "is not on docker.isolated_subnet"
    } else {
        return Ok(());
    };
    Err(SandboxErrorKind::Insecure.because(format!(
        "the Docker network {name} {fault}; remove it with `docker network rm {name}`, and Cairn will make it anew"
    )))
}

fn confirm_named(name: &str, network: Option<NetworkInspect>) -> Result<(), SandboxError> {
    match network {
        None => Err(SandboxErrorKind::ProviderRefused.because(format!(
            "Docker has no network {name}; make it with `docker network create {name}`, or change the agent's `network`"
        ))),
        // The configuration refuses the name `host`, but that network also has an id.
        Some(network) if network.driver.as_deref() == Some("host") => Err(SandboxErrorKind::Insecure
            .because(format!("the Docker network {name} is the host's own; use \"isolated\" or a bridge"))),
        Some(_) => Ok(()),
    }
}
