//! Opens connections to hosts that a sandbox chooses. The proxy, `web_fetch` and webhooks connect only
//! through here.
//!
//! A name that the agent's settings do not allow is never looked up, since a DNS query can itself leak data. An allowed
//! one is looked up once, all its addresses are checked, and one of those is dialled, which defeats DNS rebinding.
//! With `ask_hosts`, a person can allow a name too, and only then is it looked up.

mod address;
mod policy;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use cairn_shared::failure::chain;
use cairn_shared::limits::KIB;
use cairn_shared::request::Answer;
use futures::future::select_ok;
use http::StatusCode;
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Body;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;
use url::Host;

use self::policy::Refusal;
pub use self::policy::{Destination, Policy};
use super::message::Rejection;
use super::notice::{HostRefusal, Notices};
use crate::support::Pipe;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long one address has to itself before the next is tried beside it.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);
/// The most DNS lookups that one run may have at once. Each takes a thread, and cannot be cancelled.
const MAX_LOOKUPS: usize = 4;
const MAX_ADDRESSES_TRIED: u32 = 8;
const MAX_HEADER_BYTES: usize = 128 * KIB;

/// DNS and TCP, as a trait so that tests can replace them.
#[async_trait]
pub trait Network: Send + Sync {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>>;
    async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Pipe>>;
}

pub struct SystemNetwork;

#[async_trait]
impl Network for SystemNetwork {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect())
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Pipe>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }
}

pub struct Egress {
    policy: Policy,
    network: Arc<dyn Network>,
    notices: Arc<Notices>,
    lookups: Arc<Semaphore>,
    questions: OnceLock<mpsc::Sender<HostQuestion>>,
}

/// Asks whether the agent may connect to a host. Dropping it unanswered refuses the host as unlisted.
pub struct HostQuestion {
    pub host: String,
    pub port: u16,
    pub reply: oneshot::Sender<Answer>,
}

impl Egress {
    pub fn new(policy: Policy, network: Arc<dyn Network>, notices: Arc<Notices>) -> Self {
        Self { policy, network, notices, lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)), questions: OnceLock::new() }
    }

    /// Only the first caller gets the questions.
    pub fn questions(&self) -> mpsc::Receiver<HostQuestion> {
        let (sender, questions) = mpsc::channel(1);
        self.questions.get_or_init(|| sender);
        questions
    }

    /// Connects to `destination` if the policy allows it. A refusal is also reported as an event of the run.
    pub async fn open(&self, destination: &Destination) -> Result<Box<dyn Pipe>, Rejection> {
        let Refusal { message, remedy } = match self.admit(destination).await {
            Ok(addresses) => return self.dial(&addresses, destination).await,
            Err(refusal) => refusal,
        };
        let advice =
            if remedy.is_empty() { String::new() } else { format!("; an operator can allow it with {remedy}") };
        let rejection = Rejection::new(StatusCode::FORBIDDEN, format!("{message}{advice}"));
        let (host, port) = (destination.host.to_string(), destination.port);
        self.notices.refusal(HostRefusal { host, port, message, remedy }).await;
        Err(rejection)
    }

    /// Resolves `destination` and checks it against the policy. On success there is at least one address.
    pub async fn admit(&self, destination: &Destination) -> Result<Vec<IpAddr>, Refusal> {
        let permission = match self.policy.check_name(destination) {
            Err(unlisted) if self.policy.may_ask_about(destination) => {
                self.ask(destination).await.unwrap_or(Err(unlisted))
            }
            listed => listed,
        };
        let addresses = match &destination.host {
            Host::Ipv4(address) => vec![IpAddr::V4(*address)],
            Host::Ipv6(address) => vec![IpAddr::V6(*address)],
            Host::Domain(_) if permission.is_err() => return permission.map(|()| Vec::new()),
            Host::Domain(name) => timeout(LOOKUP_TIMEOUT, self.look_up(name)).await.ok().flatten().unwrap_or_default(),
        };
        self.policy.check_addresses(destination, &addresses).and(permission).map(|()| addresses)
    }

    /// Waits for a person's decision. `None` if nobody can be asked.
    async fn ask(&self, destination: &Destination) -> Option<Result<(), Refusal>> {
        let (reply, answer) = oneshot::channel();
        let question = HostQuestion { host: destination.host.to_string(), port: destination.port, reply };
        self.questions.get()?.send(question).await.ok()?;
        let answer = answer.await.ok()?;
        let message = format!("the user did not allow {destination}. {}", answer.text()).trim_end().to_owned();
        Some(if answer.is_yes() { Ok(()) } else { Err(Refusal { message, remedy: String::new() }) })
    }

    async fn look_up(&self, name: &str) -> Option<Vec<IpAddr>> {
        let (slot, network, name) = (self.lookups.clone().acquire_owned().await, self.network.clone(), name.to_owned());
        // A task, so that the slot stays taken for as long as the resolver's thread does.
        let lookup = tokio::spawn(async move {
            let _slot = slot;
            network.resolve(&name).await
        });
        lookup.await.ok()?.ok()
    }

    async fn dial(&self, addresses: &[IpAddr], destination: &Destination) -> Result<Box<dyn Pipe>, Rejection> {
        let attempts = (0..MAX_ADDRESSES_TRIED).zip(addresses).map(|(index, address)| {
            Box::pin(async move {
                if index > 0 {
                    tokio::time::sleep(NEXT_ADDRESS_DELAY * index).await;
                }
                self.network.connect(SocketAddr::new(*address, destination.port)).await
            })
        });
        let attempts: Vec<_> = attempts.collect();
        match timeout(CONNECT_TIMEOUT, select_ok(attempts)).await {
            Ok(Ok((pipe, _))) => Ok(pipe),
            Ok(Err(error)) => Err(unreachable(destination, &error)),
            Err(elapsed) => Err(unreachable(destination, &elapsed)),
        }
    }
}

pub async fn encrypt(plain: Box<dyn Pipe>, to: &Destination, tls: &TlsConnector) -> Result<Box<dyn Pipe>, Rejection> {
    let name = match &to.host {
        Host::Domain(name) => ServerName::try_from(name.clone()).map_err(|error| unreachable(to, &error))?,
        Host::Ipv4(address) => (*address).into(),
        Host::Ipv6(address) => (*address).into(),
    };
    Ok(Box::new(tls.connect(name, plain).await.map_err(|error| unreachable(to, &error))?))
}

/// Sends one request over a connection, which lives as long as the response's body.
pub async fn exchange<B>(
    connection: Box<dyn Pipe>,
    destination: &Destination,
    request: http::Request<B>,
) -> Result<http::Response<UnsyncBoxBody<Bytes, hyper::Error>>, Rejection>
where
    B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    let broken = |error: hyper::Error| unreachable(destination, &error);
    let handshake = http1::Builder::new().max_buf_size(MAX_HEADER_BYTES).handshake(TokioIo::new(connection));
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    let driver = AbortOnDropHandle::new(tokio::spawn(connection));
    let response = sender.send_request(request).await.map_err(broken)?;
    let keep_driving = move |frame| {
        let _ = &driver;
        frame
    };
    Ok(response.map(|body| body.map_frame(keep_driving).boxed_unsync()))
}

pub fn unreachable(destination: &Destination, error: &dyn std::error::Error) -> Rejection {
    Rejection::new(StatusCode::BAD_GATEWAY, format!("cannot reach {destination}: {}", chain(error)))
}
