//! A stand-in for every pod's supervisor. It runs nothing: each turn is at once 20 pieces of text and a new file of 4 KiB.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};

use cairn_shared::format::{self, Body, Conversation, Digest, Entry, Kind, Link, Roots, Sink, build_directory};
use cairn_shared::handshake::{self, Capability, Greeting, POD_PORT, Purpose};
use cairn_shared::identity::Identity;
use cairn_shared::proto::supervisor::v1::supervisor_service_server::{SupervisorService, SupervisorServiceServer};
use cairn_shared::proto::supervisor::v1::*;
use cairn_shared::proto::v1::{Event, StopReason, Text, event};
use futures::stream::Pending;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};

const TRANSCRIPT: &str = "conversation.jsonl";

type Claimed = Arc<Mutex<HashMap<IpAddr, TlsAcceptor>>>;
type Reply<T> = Result<Response<T>, Status>;

/// It listens on every address, so it runs only in the test node's network, which has no way in.
pub async fn serve() -> AbortOnDropHandle<()> {
    cairn_tests::kubernetes::node_folder();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let (listener, claimed) = (TcpListener::bind((Ipv4Addr::UNSPECIFIED, POD_PORT)).await.unwrap(), Claimed::default());
    AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((pipe, _)) = listener.accept().await {
            tokio::spawn(answer(pipe, claimed.clone()));
        }
    }))
}

async fn answer(mut pipe: TcpStream, claimed: Claimed) -> anyhow::Result<()> {
    pipe.set_nodelay(true)?;
    let (pod, version) = (pipe.local_addr()?.ip(), handshake::VERSION);
    let is_claimed = claimed.lock().unwrap().contains_key(&pod);
    Greeting { version, claimed: is_claimed }.send(&mut pipe).await?;
    while Purpose::receive(&mut pipe).await? == Purpose::Claim {
        let (claim, identity): (Claim, _) = (handshake::receive_message(&mut pipe).await?, Identity::generate()?);
        claimed.lock().unwrap().insert(pod, identity.acceptor(&claim.client_certificate)?);
        let reply =
            ClaimReply { version: version.into(), server_certificate: identity.certificate, ..Default::default() };
        handshake::send_message(&mut pipe, &reply).await?;
    }
    let acceptor = claimed.lock().unwrap()[&pod].clone();
    let (pipe, service) = (TokioIo::new(acceptor.accept(pipe).await?), SupervisorServiceServer::new(Service));
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    Ok(server.serve_connection(pipe, TowerToHyperService::new(service)).await?)
}

#[derive(Default)]
struct Objects(Mutex<Vec<Object>>);

impl Sink for Objects {
    fn put(&self, kind: Kind, digest: Digest, content: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap().push(format::Object::seal(kind, digest, content).into());
        Ok(())
    }
}

impl Objects {
    /// `file` is the name of the root's only file, and the seed of its content.
    fn root(&self, file: Option<(&str, u64)>) -> Entry {
        let file = file.map(|(name, seed)| {
            let content = format!("\"{}\"\n", hex::encode(cairn_tests::files::noise(seed, 2046)));
            let digest = Digest::of(Kind::Chunk, content.as_bytes());
            self.put(Kind::Chunk, digest, content.as_bytes()).unwrap();
            Entry {
                name: name.into(),
                body: Body::File(Some(Link::chunk(digest, content.len()))),
                ..Roots::empty_root()
            }
        });
        Entry { body: Body::Directory(build_directory(self, file).unwrap()), ..Roots::empty_root() }
    }
}

struct Service;

#[tonic::async_trait]
impl SupervisorService for Service {
    type TunnelStream = Pending<Result<TunnelResponse, Status>>;

    async fn ping(&self, _: Request<PingRequest>) -> Reply<PingResponse> {
        Ok(PingResponse { capabilities: Capability::ALL.map(|it| it.name().to_owned()).into() }.into())
    }

    async fn read_events(&self, request: Request<ReadEventsRequest>) -> Reply<ReadEventsResponse> {
        let text = Text { delta: "Some words of an answer. ".into(), ..Text::default() };
        let events = vec![Event { kind: Some(event::Kind::Text(text)), ..Event::default() }; 4];
        let [harness, harness_version, native_id, transcript] = ["shell", "1", "one", TRANSCRIPT].map(str::to_owned);
        let conversation = Some(Conversation { harness, harness_version, native_id, transcript });
        let outcome = Outcome { stop_reason: StopReason::EndTurn.into(), conversation, ..Outcome::default() };
        Ok(ReadEventsResponse { events, outcome: (request.get_ref().after >= 16).then_some(outcome) }.into())
    }

    async fn read_capture(&self, _: Request<ReadCaptureRequest>) -> Reply<ReadCaptureResponse> {
        let objects = Objects::default();
        let [workspace, home, native] =
            [Some(("file", rand::random())), None, Some((TRANSCRIPT, 0))].map(|file| objects.root(file));
        let captured = Captured { roots: Some((&Roots { workspace, home, native }).into()), ..Captured::default() };
        Ok(ReadCaptureResponse { objects: objects.0.into_inner().unwrap(), captured: Some(captured) }.into())
    }

    async fn tunnel(&self, _: Request<Streaming<TunnelRequest>>) -> Reply<Self::TunnelStream> {
        Ok(futures::stream::pending().into())
    }

    async fn restore(&self, _: Request<RestoreRequest>) -> Reply<RestoreResponse> {
        Ok(RestoreResponse::default().into())
    }

    async fn prepare(&self, _: Request<PrepareRequest>) -> Reply<PrepareResponse> {
        Ok(PrepareResponse {}.into())
    }

    async fn start(&self, _: Request<StartRequest>) -> Reply<StartResponse> {
        Ok(StartResponse {}.into())
    }

    async fn park(&self, _: Request<ParkRequest>) -> Reply<ParkResponse> {
        Ok(ParkResponse::default().into())
    }

    async fn send_input(&self, _: Request<SendInputRequest>) -> Reply<SendInputResponse> {
        Err(Status::unimplemented("not simulated"))
    }

    async fn abort(&self, _: Request<AbortRequest>) -> Reply<AbortResponse> {
        Err(Status::unimplemented("not simulated"))
    }

    async fn start_visit(&self, _: Request<StartVisitRequest>) -> Reply<StartVisitResponse> {
        Err(Status::unimplemented("not simulated"))
    }

    async fn write_visit(&self, _: Request<WriteVisitRequest>) -> Reply<WriteVisitResponse> {
        Err(Status::unimplemented("not simulated"))
    }

    async fn read_visit(&self, _: Request<ReadVisitRequest>) -> Reply<ReadVisitResponse> {
        Err(Status::unimplemented("not simulated"))
    }
}
