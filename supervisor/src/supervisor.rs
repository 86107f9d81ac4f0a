//! Who may give orders: the claim, mutual TLS and the epoch. Also when to give up on hearing any.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cairn_shared::failure::chain;
use cairn_shared::handshake::{self, Greeting, Purpose};
use cairn_shared::identity::{Identity, IdentityError};
use cairn_shared::proto::supervisor::v1::{Claim, ClaimReply};
use cairn_shared::{Failure, Reason};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::sandbox::Sandbox;
use crate::service;

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(30);
const UNCLAIMED_IDLE_SECONDS: u32 = 3600;

pub struct Supervisor {
    claimed: OnceLock<Claimed>,
    epoch: watch::Sender<i64>,
    silent_seconds: AtomicU32,
    pub(crate) sandbox: Sandbox,
}

struct Claimed {
    claim: Claim,
    certificate: Vec<u8>,
    acceptor: TlsAcceptor,
}

impl Supervisor {
    /// It holds no key and nothing random yet, so a snapshot of it can be cloned. There is one in a process, since it
    /// reaps every child.
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            claimed: OnceLock::new(),
            epoch: watch::Sender::new(0),
            silent_seconds: AtomicU32::new(0),
            sandbox: Sandbox::new()?,
        }))
    }

    /// The first claim wins, and repeating it gets the same answer.
    pub fn claim(&self, claim: &Claim) -> ClaimReply {
        let version = claim.version.min(handshake::VERSION.into());
        match self.certificate_for(claim) {
            Ok(server_certificate) => ClaimReply { version, server_certificate, refusal: String::new() },
            Err(refusal) => ClaimReply { version, server_certificate: Vec::new(), refusal },
        }
    }

    fn certificate_for(&self, claim: &Claim) -> Result<Vec<u8>, String> {
        if claim.version == 0 || claim.nonce.is_empty() {
            return Err("a claim needs a version and a nonce".to_owned());
        }
        let winner = match self.claimed.get() {
            Some(winner) => winner,
            None => {
                let claimed = Claimed::new(claim).map_err(|error| chain(&error))?;
                self.silent_seconds.store(0, Ordering::Relaxed);
                self.claimed.get_or_init(|| claimed)
            }
        };
        if (&winner.claim.nonce, &winner.claim.client_certificate) != (&claim.nonce, &claim.client_certificate) {
            return Err("the sandbox is already claimed".to_owned());
        }
        Ok(winner.certificate.clone())
    }

    /// Serves one byte pipe until it closes. A peer that fails the handshake is simply hung up on.
    pub async fn serve_pipe<P>(self: Arc<Self>, pipe: P, may_claim: bool)
    where
        P: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        if let Ok(Ok(connection)) = tokio::time::timeout(HANDSHAKE_PATIENCE, self.greet(pipe, may_claim)).await {
            service::serve(self, connection).await;
        }
    }

    pub(crate) async fn greet<P: AsyncRead + AsyncWrite + Unpin>(
        &self,
        mut pipe: P,
        may_claim: bool,
    ) -> io::Result<TlsStream<P>> {
        Greeting { version: handshake::VERSION, claimed: self.claimed.get().is_some() }.send(&mut pipe).await?;
        while Purpose::receive(&mut pipe).await? == Purpose::Claim {
            let claim = handshake::receive_message(&mut pipe).await?;
            let refused = || ClaimReply { refusal: "no claim is taken here".to_owned(), ..ClaimReply::default() };
            let reply = if may_claim { self.claim(&claim) } else { refused() };
            handshake::send_message(&mut pipe, &reply).await?;
        }
        self.claimed.get().ok_or(io::ErrorKind::PermissionDenied)?.acceptor.accept(pipe).await
    }

    /// Does `work` for a caller with this epoch, unless or until a higher epoch has been seen.
    pub(crate) async fn fenced<T>(
        &self,
        epoch: i64,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.silent_seconds.store(0, Ordering::Relaxed);
        self.epoch.send_if_modified(|highest| std::mem::replace(highest, epoch.max(*highest)) < epoch);
        let mut highest = self.epoch.subscribe();
        tokio::select! {
            biased;
            _ = highest.wait_for(|highest| *highest > epoch) => {
                Err(Reason::Superseded.because(format!("epoch {epoch} is over: another replica has taken the session")))
            }
            result = work => result,
        }
    }

    /// Whether it is restoring, or holds a turn that has not been parked.
    pub fn is_busy(&self) -> bool {
        self.sandbox.is_busy()
    }

    /// Resolves when no coordinator has called for long. It counts ticks, so a pause of any length counts as one.
    pub async fn unwanted(&self) {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            seconds.tick().await;
            let limit = self.claimed.get().map_or(UNCLAIMED_IDLE_SECONDS, |claimed| claimed.claim.idle_seconds);
            if self.silent_seconds.fetch_add(1, Ordering::Relaxed) >= limit.max(1) {
                return;
            }
        }
    }
}

impl Claimed {
    fn new(claim: &Claim) -> Result<Self, IdentityError> {
        let identity = Identity::generate()?;
        let acceptor = identity.acceptor(&claim.client_certificate)?;
        Ok(Self { claim: claim.clone(), certificate: identity.certificate, acceptor })
    }
}
