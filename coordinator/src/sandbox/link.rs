//! A connection to one supervisor that outlasts any one pipe.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_shared::failure::chain;
use cairn_shared::handshake::Capability;
use cairn_shared::identity::Identity;
use cairn_shared::limits::{SUPERVISOR_MESSAGE_BYTES, SUPERVISOR_WINDOW_BYTES, truncate};
use cairn_shared::proto::supervisor::v1::PingRequest;
use cairn_shared::proto::supervisor::v1::supervisor_service_client::SupervisorServiceClient;
use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use hyper_util::rt::TokioIo;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use crate::provider::{Address, Condition, Pipe, Provider, out_of_memory};
use crate::time::backoff;

pub type Client = SupervisorServiceClient<Channel>;

/// Enough for any call that does not wait for work: those that poll return within 5 seconds.
pub const QUICK: Duration = Duration::from_secs(60);
/// For a checkout, or for writing out the last of a restore. It is less than a supervisor waits to be wanted.
pub const SLOW: Duration = Duration::from_secs(20 * 60);
/// How long a sandbox may be out of reach before it is given up.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often a call that is waiting asks the provider whether the sandbox is paused or gone.
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// Too short for another replica to have taken a turn and paused the sandbox.
const JUST_NOW: Duration = Duration::from_millis(50);

pub struct Link {
    pub address: Address,
    pub provider: Arc<dyn Provider>,
    /// When this replica last resumed it, unless it has paused it since. Held while doing either.
    pub resumed_at: tokio::sync::Mutex<Option<Instant>>,
    identity: Identity,
    server_certificate: Vec<u8>,
    client: tokio::sync::Mutex<Option<Arc<Client>>>,
    capabilities: OnceCell<Vec<&'static str>>,
}

impl Link {
    pub fn new(address: Address, provider: Arc<dyn Provider>, identity: Identity, server_certificate: Vec<u8>) -> Self {
        Self {
            address,
            provider,
            identity,
            server_certificate,
            resumed_at: Default::default(),
            client: Default::default(),
            capabilities: OnceCell::new(),
        }
    }

    /// The supervisor is asked once.
    pub async fn has(&self, capability: Capability, epoch: i64) -> Result<bool, Failure> {
        let ask = async || {
            let announced =
                self.call(QUICK, |mut client| async move { client.ping(PingRequest { epoch }).await }).await?;
            let known = Capability::ALL.map(Capability::name).into_iter();
            Ok::<_, Failure>(known.filter(|name| announced.capabilities.iter().any(|other| other == name)).collect())
        };
        Ok(self.capabilities.get_or_try_init(ask).await?.contains(&capability.name()))
    }

    /// Makes a call that can be repeated, on a new pipe if need be, until it is answered or the sandbox is given up.
    pub async fn call<T, F>(&self, limit: Duration, call: impl Fn(Client) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (begun, mut failures, mut first_failure) = (Instant::now(), 0, None);
        loop {
            let started = Instant::now();
            let failure = tokio::select! {
                answer = self.call_once(limit, &call) => match answer {
                    Err(failure) if may_heal(&failure) => failure,
                    answer => return answer,
                },
                gone = self.watch() => return Err(gone),
            };
            self.look().await?;
            // A pipe that lasted a while and was then cut is a new fault, not more of the last one.
            if started.elapsed() > PATIENCE {
                (failures, first_failure) = (0, None);
            }
            if first_failure.get_or_insert(Instant::now()).elapsed() > PATIENCE || begun.elapsed() > limit + PATIENCE {
                return Err(failure);
            }
            tracing::debug!(%failure, "reconnecting to the sandbox");
            sleep(backoff(failures)).await;
            failures += 1;
        }
    }

    pub async fn call_once<T, F>(&self, limit: Duration, call: impl FnOnce(Client) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let client = self.client().await?;
        let failure = match timeout(limit, call(Client::clone(&client))).await {
            Ok(Ok(response)) => return Ok(response.into_inner()),
            Ok(Err(status)) => match Failure::from_status(&status) {
                Some(refusal) => return Err(from_sandbox(refusal.reason, refusal.message)),
                None => {
                    Reason::SandboxUnreachable.because(format!("the pipe to the sandbox was cut: {}", status.message()))
                }
            },
            Err(_) => Reason::SandboxUnreachable.because("the sandbox does not answer"),
        };
        self.client.lock().await.take_if(|current| Arc::ptr_eq(current, &client));
        Err(failure)
    }

    /// If this fails, the next call looks again, and can tell why a sandbox is gone.
    pub async fn resume(&self) {
        let mut resumed_at = self.resumed_at.lock().await;
        if resumed_at.is_none_or(|time| time.elapsed() > JUST_NOW) {
            let resumed = self.provider.resume(&self.address).await;
            *resumed_at =
                resumed.inspect_err(|failure| tracing::debug!(%failure, "cannot resume")).ok().map(|()| Instant::now());
        }
    }

    pub fn resume_soon(self: &Arc<Self>) {
        let link = self.clone();
        tokio::spawn(async move { link.resume().await });
    }

    pub fn has_pipe(&self) -> bool {
        self.client.try_lock().is_ok_and(|client| client.is_some())
    }

    /// Uses the pipe that the claim left open.
    pub async fn adopt(&self, pipe: Box<dyn Pipe>) {
        *self.client.lock().await = self.secure(pipe).await.ok();
    }

    pub async fn disconnect(&self) {
        *self.client.lock().await = None;
    }

    async fn client(&self) -> Result<Arc<Client>, Failure> {
        let mut current = self.client.lock().await;
        if let Some(client) = &*current {
            return Ok(client.clone());
        }
        let client = self.secure(self.provider.connect(&self.address).await?).await?;
        Ok(current.insert(client).clone())
    }

    async fn secure(&self, pipe: Box<dyn Pipe>) -> Result<Arc<Client>, Failure> {
        let unreachable =
            |cause: String| Reason::SandboxUnreachable.because(format!("cannot reach the sandbox: {cause}"));
        let handshake = timeout(PATIENCE, self.identity.connect(&self.server_certificate, pipe)).await;
        let stream = handshake.map_err(|elapsed| unreachable(elapsed.to_string()))?.map_err(|error| {
            match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => lost("something else now answers in its place"),
                _ => unreachable(chain(&error)),
            }
        })?;
        // The channel gets this one pipe. Reconnecting is done here, where its failures can be told apart.
        let stream = Arc::new(Mutex::new(Some(TokioIo::new(stream))));
        let connector = tower::service_fn(move |_| {
            let stream = lock(&stream).take();
            std::future::ready(stream.ok_or(std::io::Error::from(std::io::ErrorKind::BrokenPipe)))
        });
        let channel = Endpoint::from_static("http://supervisor")
            .initial_stream_window_size(SUPERVISOR_WINDOW_BYTES / 2)
            .initial_connection_window_size(4 * SUPERVISOR_WINDOW_BYTES)
            .max_frame_size(1 << 18)
            .connect_with_connector(connector)
            .await
            .map_err(|error| unreachable(chain(&error)))?;
        Ok(Arc::new(Client::new(channel).max_decoding_message_size(SUPERVISOR_MESSAGE_BYTES)))
    }

    async fn watch(&self) -> Failure {
        loop {
            sleep(LOOK_EVERY).await;
            if let Err(gone) = self.look().await {
                return gone;
            }
        }
    }

    /// Fails if the sandbox is gone. A former owner may have paused it, which no fence can prevent, so this resumes it.
    async fn look(&self) -> Result<(), Failure> {
        match self.provider.condition(&self.address).await {
            Ok(Condition::Gone { out_of_memory: true }) => Err(out_of_memory()),
            Ok(Condition::Gone { out_of_memory: false }) => Err(lost("it was stopped or removed")),
            Ok(Condition::Paused) => self.provider.resume(&self.address).await.or(Ok(())),
            Ok(Condition::Running) | Err(_) => Ok(()),
        }
    }
}

fn may_heal(failure: &Failure) -> bool {
    matches!(failure.reason, Reason::SandboxUnreachable | Reason::ProviderUnavailable)
}

pub fn lost(why: &str) -> Failure {
    Reason::SandboxLost.because(format!("the sandbox is lost: {why}; send the prompt again, and the head is restored"))
}

/// A sandbox may report only what can go wrong inside one, since some reasons steer the coordinator.
pub fn from_sandbox(reason: Reason, mut message: String) -> Failure {
    use Reason::*;
    truncate(&mut message, 4096);
    match reason {
        AttachmentInvalid | AttachmentsTooLarge | CheckoutFailed | CheckpointInvalid | CheckpointTooLarge
        | CommitNotFound | HarnessCrashed | ModelError | ModelKeyRejected | ModelUnavailable | NativeStateMissing
        | ObjectDamaged | ObjectMissing | OutOfMemory | OutputInvalid | OutputTooLarge | SandboxLost | SandboxStale
        | ScriptFailed | Superseded | TurnTimeout | WorkspaceFull => reason.because(message),
        _ => HarnessFailed.because(message),
    }
}
