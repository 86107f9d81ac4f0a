//! The calls that Cairn makes of a cluster, and the conversion of their errors.

use std::net::IpAddr;
use std::time::Duration;

use cairn_shared::handshake::POD_PORT;
use cairn_shared::proto::supervisor::v1::{Claim, ClaimReply};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, PostParams};
use kube::client::UpgradeConnectionError;
use kube::config::KubeConfigOptions;
use kube::{Api, Client};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::pod::{self, Order};
use super::status::{Stage, Status};
use super::watch::Pods;
use super::{admitted, greeting};
use crate::config::KubernetesConfig;
use crate::sandbox::{SandboxError, SandboxErrorKind};
use crate::support::backoff::Backoff;
use crate::support::error::ErrorKind;
use crate::support::{Pipe, tcp, tls};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a pod's node has to confirm that it has stopped it.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Cluster {
    pub pods: Pods,
    api: Api<Pod>,
    namespace: String,
    deployment: String,
    is_direct: bool,
    start_timeout: Duration,
}

impl Cluster {
    /// Makes no call but the watch's. A kubeconfig's current context is never used, since it is often another cluster's.
    pub async fn open(config: &KubernetesConfig, deployment: &str) -> Result<Self, SandboxError> {
        let unusable = |what: &str| SandboxErrorKind::Misconfigured.because(format!("cannot use {what}"));
        let namespace =
            config.namespace.clone().ok_or_else(|| unusable("Kubernetes").with_remedy("set kubernetes.namespace"))?;
        let mut settings = match config.context.clone() {
            None => kube::Config::incluster().map_err(|error| {
                unusable("a pod's service account")
                    .caused_by(error)
                    .with_remedy("outside a cluster, set kubernetes.context")
            })?,
            context => kube::Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() })
                .await
                .map_err(|error| {
                    unusable("kubernetes.context")
                        .caused_by(error)
                        .with_remedy("check its name, and the file in KUBECONFIG")
                })?,
        };
        (settings.connect_timeout, settings.default_retry) = (Some(CONNECT_TIMEOUT), false);
        // A kubeconfig may have a program to run for its credentials.
        let client = tokio::task::spawn_blocking(|| Client::try_from(settings)).await?;
        let api = Api::namespaced(
            client.map_err(|error| unusable("the cluster's credentials").caused_by(error))?,
            &namespace,
        );
        Ok(Self {
            pods: Pods::watch(api.clone(), deployment),
            api,
            namespace,
            deployment: deployment.to_owned(),
            is_direct: config.direct.unwrap_or(config.context.is_none()),
            start_timeout: config.start_timeout.0,
        })
    }

    /// Fails with all the rights that are missing.
    pub async fn check(&self) -> Result<String, SandboxError> {
        let (client, namespace, mut missing) = (self.api.clone().into_client(), &self.namespace, Vec::new());
        let version = call("read its version", client.apiserver_version()).await?.git_version;
        let forwarding = ["get", "create"].map(|verb| (verb, "portforward")).into_iter().filter(|_| !self.is_direct);
        for (verb, part) in
            ["get", "list", "watch", "create", "delete"].map(|verb| (verb, "")).into_iter().chain(forwarding)
        {
            let right = json!({ "namespace": namespace, "verb": verb, "resource": "pods", "subresource": part });
            let review = serde_json::from_value(json!({ "spec": { "resourceAttributes": right } }))
                .map_err(SandboxError::internal)?;
            let reviews = Api::<SelfSubjectAccessReview>::all(client.clone());
            let answer = call("review a right", reviews.create(&PostParams::default(), &review)).await?;
            if !answer.status.is_some_and(|status| status.allowed) {
                missing.push(format!("{verb} pods/{part}").trim_end_matches('/').to_owned());
            }
        }
        if !missing.is_empty() {
            let message = format!("Cairn's account may not {} in {namespace}", missing.join(", "));
            return Err(SandboxErrorKind::ProviderRefused.because(message).with_remedy(GRANT));
        }
        let way = if self.is_direct { "directly" } else { "through the API server" };
        Ok(format!("{version} grants what Cairn needs in {namespace}, whose pods are reached {way}"))
    }

    /// Makes the pod unless it exists, checks it, and waits until it runs. Returns its address.
    pub async fn start(&self, order: &Order<'_>) -> Result<IpAddr, SandboxError> {
        let wanted: Pod = serde_json::from_value(order.describe(&self.deployment)).map_err(SandboxError::internal)?;
        let (deadline, mut backoff) = (Instant::now() + self.start_timeout, Backoff::default());
        let create = async || match self.api.create(&PostParams::default(), &wanted).await {
            Err(kube::Error::Api(status)) if status.reason == "AlreadyExists" => {
                self.api.get(&pod::name(&order.id)).await
            }
            created => created,
        };
        let admitted = loop {
            match call("create a pod", create()).await {
                Err(error) if may_pass(&error) && Instant::now() < deadline => backoff.wait().await,
                created => break created?,
            }
        };
        admitted::confirm(&wanted, &admitted)?;
        self.until_running(&order.id, deadline).await
    }

    async fn until_running(&self, id: &str, deadline: Instant) -> Result<IpAddr, SandboxError> {
        let status = self.pods.until(id, deadline, |status| !matches!(status.stage, Stage::Starting(_))).await?;
        match status.map(|status| status.stage) {
            Some(Stage::Running(address)) => Ok(address),
            Some(Stage::Starting(error) | Stage::Ended(error)) => Err(error),
            None => Err(unavailable("watch pods").caused_by("it has not told of a new pod")),
        }
    }

    /// A pod runs a moment before its supervisor listens and its network is ready, so this tries for a while.
    pub async fn claim(&self, id: &str, claim: &Claim) -> Result<(ClaimReply, Box<dyn Pipe>), SandboxError> {
        let (began, mut backoff) = (Instant::now(), Backoff::default());
        let attempt = async || {
            let mut pipe = self.dial(id).await?;
            Ok::<_, SandboxError>((greeting::claim(&mut pipe, claim).await?, pipe))
        };
        loop {
            match attempt().await {
                Err(error) if error.is_transient() && began.elapsed() < CALL_TIMEOUT => backoff.wait().await,
                claimed => return claimed,
            }
        }
    }

    /// Asks the API server only about a pod that the watch has not told of.
    pub async fn status(&self, id: &str) -> Result<Status, SandboxError> {
        if let Some(status) = self.pods.get(id) {
            return Ok(status);
        }
        let found = call("get a pod", self.api.get_opt(&pod::name(id))).await?;
        Ok(found.as_ref().map_or_else(|| Status::deleted(None), Status::of))
    }

    pub async fn dial(&self, id: &str) -> Result<Box<dyn Pipe>, SandboxError> {
        let address = match self.status(id).await?.stage {
            Stage::Running(address) => address,
            // Another replica has seen it start, and this one's watch is a moment behind.
            Stage::Starting(_) => self.until_running(id, Instant::now() + CALL_TIMEOUT).await?,
            Stage::Ended(error) => return Err(error),
        };
        if !self.is_direct {
            let mut forwarder = call("forward a pod's port", self.api.portforward(&pod::name(id), &[POD_PORT])).await?;
            let stream =
                forwarder.take_stream(POD_PORT).ok_or_else(|| SandboxError::internal("no port was forwarded"))?;
            return Ok(Box::new(stream));
        }
        let connect = async {
            let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect((address, POD_PORT))).await??;
            tcp::notice_silence(&stream).map(|()| stream)
        };
        let stream = connect.await.map_err(|error| {
            SandboxErrorKind::Unreachable
                .because(format!("cannot connect to the pod at {address}"))
                .caused_by(error)
                .with_remedy("check its node, and that a network policy lets the coordinator in; or set kubernetes.direct = false")
        })?;
        Ok(Box::new(stream))
    }

    /// Returns once the pod has stopped. If its node does not say so in time, the pod is dropped from the API.
    pub async fn remove(&self, id: &str) -> Result<(), SandboxError> {
        if !self.delete(id, 1).await? {
            return Ok(());
        }
        let has_stopped = |status: &Status| status.is_being_deleted && matches!(status.stage, Stage::Ended(_));
        let status = self.pods.until(id, Instant::now() + STOP_TIMEOUT, has_stopped).await;
        if !status.is_ok_and(|status| status.as_ref().is_some_and(has_stopped)) {
            self.delete(id, 0).await?;
        }
        Ok(())
    }

    /// Returns whether there was such a pod.
    pub async fn delete(&self, id: &str, grace_seconds: u32) -> Result<bool, SandboxError> {
        let delete = async {
            match self.api.delete(&pod::name(id), &DeleteParams::default().grace_period(grace_seconds)).await {
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
                deleted => deleted.map(|_| true),
            }
        };
        call("delete a pod", delete).await
    }
}

const GRANT: &str = "bind it to a role like the Helm chart's";

/// A quota has room again once another sandbox goes.
fn may_pass(error: &SandboxError) -> bool {
    error.is_transient() || error.kind == SandboxErrorKind::QuotaExceeded
}

/// `action` completes the sentence "the cluster did not let Cairn ...".
pub async fn call<T>(action: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T, SandboxError> {
    let answer = timeout(CALL_TIMEOUT, call).await.map_err(|elapsed| unavailable(action).caused_by(elapsed))?;
    answer.map_err(|error| explain(action, error))
}

pub fn explain(action: &str, error: kube::Error) -> SandboxError {
    use SandboxErrorKind::{ProviderRefused, QuotaExceeded};
    let (code, message) = match error {
        kube::Error::Api(status) => (status.code, status.message),
        kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(code)) => {
            (code.as_u16(), code.to_string())
        }
        error if tls::is_untrusted(&error) => (401, cairn_shared::failure::chain(&error)),
        error => return unavailable(action).caused_by(error),
    };
    // A new namespace gets its default account a moment after it is made.
    let is_too_early = message.contains("error looking up service account");
    let (kind, remedy) = match code {
        _ if is_too_early || matches!(code, 409 | 410 | 429 | 500..) => return unavailable(action).caused_by(message),
        403 if message.contains("exceeded quota") => {
            (QuotaExceeded, "raise the namespace's ResourceQuota, or lower the agents' `warm`, `spare` or sizes")
        }
        403 if message.contains(" cannot ") || message == "403 Forbidden" => (ProviderRefused, GRANT),
        401 => (ProviderRefused, "check the credentials and the certificate authority of kubernetes.context"),
        _ => (
            ProviderRefused,
            "check kubernetes.namespace, the agent's `pod` table and the cluster's admission policies",
        ),
    };
    kind.because(format!("the cluster did not let Cairn {action}")).caused_by(message).with_remedy(remedy)
}

fn unavailable(action: &str) -> SandboxError {
    SandboxErrorKind::ProviderUnavailable
        .because(format!("Cairn could not {action}"))
        .with_remedy("check that the cluster's API server is up")
}
