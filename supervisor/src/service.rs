//! The gRPC handlers. Each runs inside [`Supervisor::fenced`], which refuses a caller whose epoch is out of date.

use std::sync::Arc;

use cairn_shared::handshake::Capability;
use cairn_shared::limits::{SUPERVISOR_MESSAGE_BYTES, SUPERVISOR_WINDOW_BYTES};
use cairn_shared::proto::supervisor::v1::supervisor_service_server::{SupervisorService, SupervisorServiceServer};
use cairn_shared::proto::supervisor::v1::*;
use cairn_shared::{Failure, Reason};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::gateway;
use crate::supervisor::Supervisor;

/// The most concurrent HTTP/2 streams. It is high because each of the agent's connections to the gateway takes one.
const STREAMS: u32 = 2048;
/// The connection's flow-control window. It is far larger than a stream's, so that downloads which the agent does not
/// read cannot use it up and block other calls.
const CONNECTION_WINDOW_BYTES: u32 = 64 * SUPERVISOR_WINDOW_BYTES;
const FRAME_BYTES: u32 = 256 << 10;
const TUNNEL_MESSAGES: usize = 4;

type Reply<T> = Result<Response<T>, Status>;

/// Serves one authenticated connection until it closes or fails.
pub async fn serve(supervisor: Arc<Supervisor>, connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    let service = SupervisorServiceServer::new(Service(supervisor)).max_decoding_message_size(SUPERVISOR_MESSAGE_BYTES);
    http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(SUPERVISOR_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(STREAMS)
        .max_pending_accept_reset_streams(STREAMS as usize)
        .serve_connection(TokioIo::new(connection), TowerToHyperService::new(service))
        .await
        .ok();
}

struct Service(Arc<Supervisor>);

impl Service {
    async fn reply<T>(&self, epoch: i64, work: impl Future<Output = Result<T, Failure>>) -> Reply<T> {
        Ok(Response::new(self.0.fenced(epoch, work).await?))
    }
}

#[tonic::async_trait]
impl SupervisorService for Service {
    async fn ping(&self, request: Request<PingRequest>) -> Reply<PingResponse> {
        let capabilities = Capability::ALL.map(|capability| capability.name().to_owned()).into();
        self.reply(request.get_ref().epoch, async { Ok(PingResponse { capabilities }) }).await
    }

    async fn restore(&self, request: Request<RestoreRequest>) -> Reply<RestoreResponse> {
        let request = request.into_inner();
        self.reply(request.epoch, self.0.sandbox.restore(request)).await
    }

    async fn prepare(&self, request: Request<PrepareRequest>) -> Reply<PrepareResponse> {
        let request = request.into_inner();
        self.reply(request.epoch, async { self.0.sandbox.prepare(request).await.map(|()| PrepareResponse {}) }).await
    }

    async fn start(&self, request: Request<StartRequest>) -> Reply<StartResponse> {
        let StartRequest { epoch, run } = request.into_inner();
        self.reply(epoch, async { self.0.sandbox.turn(&run)?.start().await.map(|()| StartResponse {}) }).await
    }

    async fn read_events(&self, request: Request<ReadEventsRequest>) -> Reply<ReadEventsResponse> {
        let ReadEventsRequest { epoch, run, after, waits_for_host } = request.into_inner();
        self.reply(epoch, async {
            let turn = self.0.sandbox.turn(&run)?;
            turn.channels.requests.set_waits_for_host(waits_for_host);
            turn.channels.events.read(after).await
        })
        .await
    }

    async fn send_input(&self, request: Request<SendInputRequest>) -> Reply<SendInputResponse> {
        use send_input_request::Input;

        let SendInputRequest { epoch, run, number, input } = request.into_inner();
        self.reply(epoch, async {
            let channels = &self.0.sandbox.turn(&run)?.channels;
            let accepted = match input.ok_or_else(unknown_input)? {
                Input::Steer(text) => channels.inputs.steer(number, text),
                Input::Interrupt(_) => channels.inputs.interrupt(number),
                Input::Answer(RequestAnswer { request, answer }) => {
                    channels.requests.answer(request, answer.unwrap_or_default().try_into()?);
                    true
                }
            };
            Ok(SendInputResponse { accepted })
        })
        .await
    }

    async fn abort(&self, request: Request<AbortRequest>) -> Reply<AbortResponse> {
        let AbortRequest { epoch, run, error } = request.into_inner();
        let error = error.unwrap_or_default();
        let failure = Reason::from_name(&error.reason).unwrap_or(Reason::Internal).because(error.message);
        self.reply(epoch, async {
            Ok(AbortResponse { conversation: self.0.sandbox.turn(&run)?.abort(failure).await? })
        })
        .await
    }

    async fn start_visit(&self, request: Request<StartVisitRequest>) -> Reply<StartVisitResponse> {
        let request = request.into_inner();
        self.reply(request.epoch, async { self.0.sandbox.start_visit(request).await.map(|()| StartVisitResponse {}) })
            .await
    }

    async fn write_visit(&self, request: Request<WriteVisitRequest>) -> Reply<WriteVisitResponse> {
        let WriteVisitRequest { epoch, number, input } = request.into_inner();
        self.reply(epoch, async {
            let accepted = self.0.sandbox.visit()?.write(number, input.ok_or_else(unknown_input)?).await;
            Ok(WriteVisitResponse { accepted })
        })
        .await
    }

    async fn read_visit(&self, request: Request<ReadVisitRequest>) -> Reply<ReadVisitResponse> {
        let ReadVisitRequest { epoch, after } = request.into_inner();
        self.reply(epoch, async { self.0.sandbox.visit()?.read(after).await }).await
    }

    async fn read_capture(&self, request: Request<ReadCaptureRequest>) -> Reply<ReadCaptureResponse> {
        let ReadCaptureRequest { epoch, run, capture, after, full } = request.into_inner();
        self.reply(epoch, async { self.0.sandbox.capture(&run, &capture, full)?.read(after).await }).await
    }

    async fn park(&self, request: Request<ParkRequest>) -> Reply<ParkResponse> {
        self.reply(request.get_ref().epoch, async { Ok(ParkResponse { memory_bytes: self.0.sandbox.mark_idle() }) })
            .await
    }

    type TunnelStream = ReceiverStream<Result<TunnelResponse, Status>>;

    async fn tunnel(&self, request: Request<Streaming<TunnelRequest>>) -> Reply<Self::TunnelStream> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.ok_or_else(|| Failure::internal("the tunnel has no epoch"))?;
        let TunnelRequest { epoch, port, .. } = first;
        let (responses, stream) = mpsc::channel(TUNNEL_MESSAGES);
        let reply = self.reply(epoch, async { Ok(ReceiverStream::new(stream)) }).await?;
        let supervisor = self.0.clone();
        tokio::spawn(async move {
            let carry = async {
                let carried = match port {
                    0 => supervisor.sandbox.gateway().carry(requests, &responses).await,
                    port => gateway::carry_to_port(port, requests, &responses).await,
                };
                carried.map_err(Failure::internal)
            };
            if let Err(failure) = supervisor.fenced(epoch, carry).await {
                responses.send(Err(failure.into())).await.ok();
            }
        });
        Ok(reply)
    }
}

fn unknown_input() -> Failure {
    Failure::internal("this supervisor does not know that kind of input")
}
