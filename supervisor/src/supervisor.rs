//! Decides which callers the supervisor obeys, and when it exits for lack of any.
//!
//! The first coordinator to claim the sandbox supplies the only client certificate that mutual TLS will accept. Every
//! replica can use that certificate, so each call also carries the epoch of its caller's lease, and is refused once the
//! supervisor has seen a higher one.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cairn_shared::failure::chain;
use cairn_shared::handshake::{self, Greeting, Purpose};
use cairn_shared::identity::{Identity, IdentityError};
use cairn_shared::proto::supervisor::v1::{Claim, ClaimReply, Probe, ProbeReply};
use cairn_shared::{Failure, Reason};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::pod;
use crate::sandbox::Sandbox;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an unclaimed supervisor waits before it exits. A claim brings its own limit.
const UNCLAIMED_IDLE_SECONDS: u32 = 3600;

pub struct Supervisor {
    claimed: OnceLock<Claimed>,
    /// The highest epoch that any call has carried.
    epoch: watch::Sender<i64>,
    seconds_since_call: AtomicU32,
    pub(crate) sandbox: Sandbox,
}

struct Claimed {
    claim: Claim,
    certificate: Vec<u8>,
    acceptor: TlsAcceptor,
}

impl Supervisor {
    /// A new supervisor holds no key or other random state, so a snapshot of it is safe to clone. Create only one in a
    /// process, because it reaps all of the process's children.
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            claimed: OnceLock::new(),
            epoch: watch::Sender::new(0),
            seconds_since_call: AtomicU32::new(0),
            sandbox: Sandbox::new()?,
        }))
    }

    /// Answers a claim. The first one wins, a repeat of it gets the same answer, and any other is refused.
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
                self.seconds_since_call.store(0, Ordering::Relaxed);
                self.claimed.get_or_init(|| claimed)
            }
        };
        if (&winner.claim.nonce, &winner.claim.client_certificate) != (&claim.nonce, &claim.client_certificate) {
            return Err("the sandbox is already claimed".to_owned());
        }
        Ok(winner.certificate.clone())
    }

    /// Runs the handshake on a new byte pipe: the greeting, a claim and probes if the peer sends them, and then mutual
    /// TLS. `may_claim` says which claims this pipe accepts.
    pub(crate) async fn authenticate<P: AsyncRead + AsyncWrite + Unpin>(
        &self,
        pipe: P,
        may_claim: impl Fn(&Claim) -> bool,
    ) -> io::Result<TlsStream<P>> {
        tokio::time::timeout(HANDSHAKE_TIMEOUT, self.handshake(pipe, may_claim)).await?
    }

    async fn handshake<P: AsyncRead + AsyncWrite + Unpin>(
        &self,
        mut pipe: P,
        may_claim: impl Fn(&Claim) -> bool,
    ) -> io::Result<TlsStream<P>> {
        Greeting { version: handshake::VERSION, claimed: self.claimed.get().is_some() }.send(&mut pipe).await?;
        let mut has_claimed = false;
        loop {
            match Purpose::receive(&mut pipe).await? {
                Purpose::Claim => {
                    let claim = handshake::receive_message(&mut pipe).await?;
                    let refusal = "this connection does not accept claims like this one".to_owned();
                    let reply = if may_claim(&claim) {
                        self.claim(&claim)
                    } else {
                        ClaimReply { refusal, ..ClaimReply::default() }
                    };
                    has_claimed = reply.refusal.is_empty();
                    handshake::send_message(&mut pipe, &reply).await?;
                }
                Purpose::Probe if has_claimed => {
                    let Probe { address } = handshake::receive_message(&mut pipe).await?;
                    let reached = pod::can_reach(address.parse().map_err(io::Error::other)?).await;
                    handshake::send_message(&mut pipe, &ProbeReply { reached }).await?;
                }
                Purpose::Probe => return Err(io::ErrorKind::PermissionDenied.into()),
                Purpose::Tls => break,
            }
        }
        self.claimed.get().ok_or(io::ErrorKind::PermissionDenied)?.acceptor.accept(pipe).await
    }

    /// Runs `work` for a caller with this epoch. It fails with `superseded` if a higher epoch has been seen, and is
    /// cancelled with the same failure if one arrives while it runs.
    pub(crate) async fn fenced<T>(
        &self,
        epoch: i64,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.seconds_since_call.store(0, Ordering::Relaxed);
        self.epoch.send_if_modified(|highest| std::mem::replace(highest, epoch.max(*highest)) < epoch);
        let mut highest = self.epoch.subscribe();
        tokio::select! {
            biased;
            _ = highest.wait_for(|highest| *highest > epoch) => {
                let message = format!("epoch {epoch} is out of date, because the session's lease has a newer holder");
                Err(Reason::Superseded.because(message))
            }
            result = work => result,
        }
    }

    /// Whether a restore is running, or a turn has begun and the coordinator has not yet called `Park` after it.
    pub fn is_busy(&self) -> bool {
        self.sandbox.is_busy()
    }

    /// Resolves when no coordinator has called for the idle limit. It counts one-second ticks instead of reading the
    /// clock, so that any time for which the sandbox was paused counts as a single second.
    pub async fn idle_timeout(&self) {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            seconds.tick().await;
            let limit = self.claimed.get().map_or(UNCLAIMED_IDLE_SECONDS, |claimed| claimed.claim.idle_seconds);
            if self.seconds_since_call.fetch_add(1, Ordering::Relaxed) >= limit.max(1) {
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
