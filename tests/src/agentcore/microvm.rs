//! A session's microVM from boot to end. It is a container of the real image, with its default command and user.

use std::net::SocketAddr;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use http::{Method, Request};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout};
use tokio_tungstenite::{WebSocketStream, client_async_with_config};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::api::Refusal;
use super::{Ending, Event, Platform, tunnel};

const LABEL: &str = "cairn.emulator";
const ADDRESS_FORMAT: &str = "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}";
const BOOT_TIMEOUT: Duration = Duration::from_secs(120);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const PING_INTERVAL: Duration = Duration::from_millis(400);
const FAILED_PINGS: u32 = 3;

pub enum Slot {
    /// Starting or stopping.
    Changing,
    Running(Arc<MicroVm>),
}

pub struct MicroVm {
    container: String,
    address: SocketAddr,
    booted: Instant,
    last_active: Mutex<Instant>,
    pub ended: CancellationToken,
}

#[derive(Deserialize)]
struct Health {
    status: Status,
    time_of_last_update: Option<u64>,
}

#[derive(Deserialize, PartialEq)]
enum Status {
    Healthy,
    HealthyBusy,
}

/// The Docker network of one emulator's containers. It has no route out.
pub struct Network(String);

impl Platform {
    /// Says nothing of whether the session had a microVM before.
    pub(super) async fn find_or_boot(self: &Arc<Self>, session: &str) -> Result<Arc<MicroVm>, Refusal> {
        {
            let sessions = &mut self.state().sessions;
            match sessions.get(session) {
                Some(Slot::Running(microvm)) => return Ok(microvm.clone()),
                Some(Slot::Changing) => return Err(conflict()),
                None => sessions.insert(session.to_owned(), Slot::Changing),
            };
        }
        let booted = self.spawn(self.clone().boot(session.to_owned())).await;
        booted.ok().flatten().flatten().ok_or_else(Refusal::masked)
    }

    async fn boot(self: Arc<Self>, session: String) -> Option<Arc<MicroVm>> {
        sleep(self.limits().boot_delay).await;
        let microvm = match MicroVm::boot(&self.image, &self.network).await {
            Ok(microvm) => Arc::new(microvm),
            Err(error) => {
                eprintln!("the emulator cannot boot {}: {error:#}", self.image);
                self.state().sessions.remove(&session);
                return None;
            }
        };
        self.state().sessions.insert(session.clone(), Slot::Running(microvm.clone()));
        self.record(Event::Booted(session.clone()));
        let (platform, watched) = (self.clone(), microvm.clone());
        self.spawn(async move {
            let ending = watched.ended.run_until_cancelled(platform.watch(&watched)).await?;
            platform.end(&session, ending).await.ok()
        });
        Some(microvm)
    }

    /// Pings until the microVM is due to end.
    async fn watch(&self, microvm: &MicroVm) -> Ending {
        let (mut failures, mut last_update) = (0, None);
        while microvm.booted.elapsed() < self.limits().lifetime {
            match microvm.ping().await {
                Err(_) if failures + 1 == FAILED_PINGS => return Ending::Unhealthy,
                Err(_) => failures += 1,
                Ok(Health { status, time_of_last_update: update }) => {
                    // A time that stands still idles even a busy session out, and one that moves keeps any alive.
                    if update.map_or(status == Status::HealthyBusy, |update| Some(update) != last_update) {
                        microvm.touch();
                    }
                    (failures, last_update) = (0, update);
                    if microvm.last_active.lock().unwrap().elapsed() > self.limits().idle {
                        return Ending::Idle;
                    }
                }
            }
            sleep(PING_INTERVAL).await;
        }
        Ending::Lifetime
    }

    pub(super) async fn end(self: &Arc<Self>, session: &str, ending: Ending) -> Result<(), Refusal> {
        let microvm = match self.state().sessions.get_mut(session).map(|slot| std::mem::replace(slot, Slot::Changing)) {
            Some(Slot::Running(microvm)) => microvm,
            Some(Slot::Changing) => return Err(conflict()),
            None => return Err(Refusal(404, "No such session".to_owned())),
        };
        let (platform, session) = (self.clone(), session.to_owned());
        let teardown = self.spawn(async move {
            microvm.ended.cancel();
            remove_container(&microvm.container).await;
            sleep(platform.limits().stop_delay).await;
            platform.state().sessions.remove(&session);
            platform.record(Event::Ended(session, ending));
        });
        teardown.await.map(drop).map_err(|error| Refusal(500, error.to_string()))
    }
}

impl MicroVm {
    async fn boot(image: &str, Network(network): &Network) -> Result<Self> {
        // With `--init` the supervisor is not PID 1.
        let label = format!("--label={LABEL}={network}");
        let container =
            docker(&["run", "--detach", "--init", "--pull=never", "--network", network, &label, image]).await?;
        let ready =
            timeout(BOOT_TIMEOUT, Self::wait_until_healthy(&container)).await.unwrap_or_else(|late| bail!(late));
        if ready.is_err() {
            remove_container(&container).await;
        }
        ready
    }

    async fn wait_until_healthy(container: &str) -> Result<Self> {
        loop {
            // A container that has exited has no address.
            let ip = docker(&["inspect", ADDRESS_FORMAT, container]).await?;
            let microvm = Self {
                container: container.to_owned(),
                address: SocketAddr::new(ip.parse()?, 8080),
                booted: Instant::now(),
                last_active: Mutex::new(Instant::now()),
                ended: CancellationToken::new(),
            };
            if microvm.ping().await.is_ok() {
                return Ok(microvm);
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Restarts the idle timer.
    pub fn touch(&self) {
        *self.last_active.lock().unwrap() = Instant::now();
    }

    async fn ping(&self) -> Result<Health> {
        Ok(serde_json::from_slice(&self.request(Method::GET, "/ping", Bytes::new()).await?)?)
    }

    /// The body of an answer with status 200.
    pub async fn request(&self, method: Method, path: &str, body: Bytes) -> Result<Bytes> {
        let request = Request::builder().method(method).uri(path).header("host", "localhost").body(Full::new(body))?;
        let exchange = async {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(self.dial().await?)).await?;
            tokio::spawn(connection);
            let response = sender.send_request(request).await?;
            ensure!(response.status() == 200, "the container answered {}", response.status());
            Ok(response.into_body().collect().await?.to_bytes())
        };
        timeout(REQUEST_TIMEOUT, exchange).await?
    }

    pub async fn open_websocket(&self) -> Result<WebSocketStream<TcpStream>> {
        let opening = client_async_with_config("ws://localhost/ws", self.dial().await?, Some(tunnel::config()));
        Ok(timeout(REQUEST_TIMEOUT, opening).await??.0)
    }

    async fn dial(&self) -> Result<TcpStream> {
        let socket = timeout(Duration::from_secs(3), TcpStream::connect(self.address)).await??;
        socket.set_nodelay(true)?;
        Ok(socket)
    }
}

impl Network {
    pub async fn create() -> Result<Self> {
        let name = format!("cairn-emulator-{}", Uuid::new_v4().simple());
        docker(&["network", "create", "--internal", &name]).await?;
        Ok(Self(name))
    }

    /// With its containers. It blocks, since it runs in `drop`.
    pub fn remove(&self) {
        let run = |arguments: &[&str]| std::process::Command::new("docker").args(arguments).output();
        // A container that was being made at the first try is found by the next.
        for _ in 0..3 {
            let Ok(listed) = run(&["ps", "--all", "--quiet", &format!("--filter=label={LABEL}={}", self.0)]) else {
                return;
            };
            for container in String::from_utf8_lossy(&listed.stdout).lines() {
                let _ = run(&["rm", "--force", container]);
            }
            if run(&["network", "rm", &self.0]).is_ok_and(|removed| removed.status.success()) {
                return;
            }
        }
    }
}

fn conflict() -> Refusal {
    Refusal(409, "The session is starting or stopping".to_owned())
}

async fn remove_container(container: &str) {
    if let Err(error) = docker(&["rm", "--force", container]).await {
        eprintln!("the emulator cannot remove {container}: {error:#}");
    }
}

async fn docker(arguments: &[&str]) -> Result<String> {
    let output = Command::new("docker").args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await?;
    ensure!(output.status.success(), "docker {}: {}", arguments[0], String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}
