//! A proxy in front of the emulator that records gRPC calls and injects faults. REST calls pass through.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use h2::client::SendRequest;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Request, Response};
use prost::Message as _;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::pubsub_proto as proto;
use super::{Emulator, Shared};

/// A compression flag and a length precede each gRPC message.
const PREFIX_LENGTH: usize = 5;
const WINDOW_SIZE: u32 = 16 << 20;

/// What happens to each `Publish` and `Acknowledge` call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum GrpcFault {
    #[default]
    None,
    PermissionDenied,
    ResourceExhausted,
    /// It waits until another fault is set.
    Stall,
    /// It reaches the emulator, and the connection is then closed.
    CutAfterWrite,
    /// It succeeds with an empty response, and does not reach the emulator.
    EmptyResponse,
    /// It succeeds with message IDs, and does not reach the emulator.
    #[allow(dead_code, reason = "the benchmarks use it")]
    Discard,
}

#[derive(Default)]
pub(crate) struct GrpcState {
    pub(crate) fault: GrpcFault,
    /// Of the last call.
    pub(crate) authorization: String,
    /// Of the last stream. The emulator itself ignores flow control.
    pub(crate) max_outstanding_messages: i64,
    pub(crate) delivery_count: usize,
    pub(crate) nack_count: usize,
    pub(crate) extension_count: usize,
    pub(crate) stalled_call_count: usize,
    acked_message_ids: HashSet<String>,
    message_ids_by_ack_id: HashMap<String, String>,
    cut_connections: CancellationToken,
    close_streams: CancellationToken,
}

pub(crate) struct GrpcProxy {
    pub(crate) address: String,
    pub(crate) state: Shared<GrpcState>,
    _server: JoinSet<()>,
}

impl GrpcProxy {
    pub(crate) async fn start(emulator: &Emulator) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut proxy = Self {
            address: listener.local_addr().unwrap().to_string(),
            state: Shared::default(),
            _server: JoinSet::new(),
        };
        let state = proxy.state.clone();
        let emulator_address = emulator.address.clone();
        proxy._server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let cut = state.lock().cut_connections.clone();
                let connection = serve_connection(client, emulator_address.clone(), state.clone());
                connections.spawn(cut.run_until_cancelled_owned(connection));
            }
        });
        proxy
    }

    pub(crate) fn set_fault(&self, fault: GrpcFault) {
        self.state.lock().fault = fault;
    }

    /// How many distinct messages the emulator has accepted an ack for.
    pub(crate) fn acked_count(&self) -> usize {
        self.state.lock().acked_message_ids.len()
    }

    pub(crate) fn cut_connections(&self) {
        std::mem::take(&mut self.state.lock().cut_connections).cancel();
    }

    /// Ends each open stream with the status OK.
    pub(crate) fn close_streams(&self) {
        std::mem::take(&mut self.state.lock().close_streams).cancel();
    }
}

async fn serve_connection(
    mut client: TcpStream,
    emulator_address: String,
    state: Shared<GrpcState>,
) -> Option<()> {
    let mut preface = [0; 3];
    client.peek(&mut preface).await.ok()?;
    let mut emulator = TcpStream::connect(emulator_address).await.ok()?;
    client.set_nodelay(true).and_then(|()| emulator.set_nodelay(true)).ok()?;
    if &preface != b"PRI" {
        return tokio::io::copy_bidirectional(&mut client, &mut emulator).await.ok().map(drop);
    }
    let (upstream, upstream_connection) = h2::client::handshake(emulator).await.ok()?;
    let mut server = h2::server::Builder::new();
    server.initial_window_size(WINDOW_SIZE).initial_connection_window_size(WINDOW_SIZE);
    let mut connection = server.handshake(client).await.ok()?;
    // These tasks outlive a cut connection, and end once they have closed their calls to the emulator.
    tokio::spawn(upstream_connection);
    loop {
        let (request, responder) = connection.accept().await?.ok()?;
        tokio::spawn(serve_call(request, responder, upstream.clone(), state.clone()));
    }
}

async fn serve_call(
    request: Request<RecvStream>,
    mut responder: SendResponse<Bytes>,
    upstream: SendRequest<Bytes>,
    state: Shared<GrpcState>,
) -> Option<()> {
    let (head, body) = request.into_parts();
    let method = head.uri.path().rsplit('/').next()?.to_owned();
    let mut requests = MessageReader { stream: body, buffer: BytesMut::new() };
    let first_request = requests.read_message().await?;
    let authorization = head.headers.get("authorization").and_then(|value| value.to_str().ok());
    state.lock().authorization = authorization.unwrap_or_default().into();

    let has_faults = ["Publish", "Acknowledge"].contains(&method.as_str());
    let fault = if has_faults { wait_while_stalled(&state).await } else { GrpcFault::None };
    let published =
        (method == "Publish").then(|| proto::PublishRequest::decode(first_request.clone()).unwrap());
    match (fault, published) {
        (GrpcFault::PermissionDenied, _) => return send_response(responder, None, "7"),
        (GrpcFault::ResourceExhausted, _) => return send_response(responder, None, "8"),
        (GrpcFault::EmptyResponse, _) => return send_response(responder, Some(Vec::new()), "0"),
        (GrpcFault::Discard, Some(published)) => {
            let response = proto::PublishResponse { message_ids: vec!["1".into(); published.messages.len()] };
            return send_response(responder, Some(response.encode_to_vec()), "0");
        }
        (_, Some(published)) if first_request.len() > 10_000_000 || !published.is_valid() => {
            return send_response(responder, None, "3");
        }
        _ => {}
    }

    let close = state.lock().close_streams.clone();
    let mut upstream = upstream.ready().await.ok()?;
    let (response, mut upstream_body) = upstream.send_request(Request::from_parts(head, ()), false).ok()?;
    send_message(&mut upstream_body, &first_request)?;
    let forward_requests = async {
        while let Some(message) = close.run_until_cancelled(requests.read_message()).await.flatten() {
            send_message(&mut upstream_body, &message)?;
        }
        // However the client's side ended. Emulator 0.8.20 throws on a reset, and keeps delivering to that stream.
        upstream_body.send_data(Bytes::new(), true).ok()
    };
    let forward_responses = async {
        let (head, body) = response.await.ok()?.into_parts();
        if fault == GrpcFault::CutAfterWrite {
            std::mem::take(&mut state.lock().cut_connections).cancel();
            return std::future::pending().await;
        }
        // An error is a response with the status in its head, and no body.
        let is_error = head.headers.contains_key("grpc-status");
        let mut client_body = responder.send_response(Response::from_parts(head, ()), is_error).ok();
        let mut responses = MessageReader { stream: body, buffer: BytesMut::new() };
        while let Some(message) = responses.read_message().await {
            state.lock().record_exchange(&method, &first_request, &message);
            client_body.take_if(|client_body| send_message(client_body, &message).is_none());
        }
        client_body?.send_trailers(responses.stream.trailers().await.ok()??).ok()
    };
    tokio::join!(forward_requests, forward_responses).1
}

async fn wait_while_stalled(state: &Shared<GrpcState>) -> GrpcFault {
    let read_fault = || state.lock().fault;
    if read_fault() == GrpcFault::Stall {
        state.lock().stalled_call_count += 1;
    }
    while read_fault() == GrpcFault::Stall {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    read_fault()
}

impl GrpcState {
    fn record_exchange(&mut self, method: &str, request: &[u8], response: &[u8]) {
        match method {
            "StreamingPull" => {
                let request = proto::StreamingPullRequest::decode(request).unwrap();
                self.max_outstanding_messages = request.max_outstanding_messages;
                for received in proto::StreamingPullResponse::decode(response).unwrap().received_messages {
                    self.delivery_count += 1;
                    self.message_ids_by_ack_id.insert(received.ack_id, received.message.unwrap().message_id);
                }
            }
            "Acknowledge" => {
                let ack_ids = proto::AcknowledgeRequest::decode(request).unwrap().ack_ids;
                let message_ids =
                    ack_ids.iter().filter_map(|ack_id| self.message_ids_by_ack_id.remove(ack_id));
                self.acked_message_ids.extend(message_ids);
            }
            "ModifyAckDeadline" => match proto::ModifyAckDeadlineRequest::decode(request).unwrap() {
                request if request.ack_deadline_seconds == 0 => self.nack_count += request.ack_ids.len(),
                request => self.extension_count += request.ack_ids.len(),
            },
            _ => {}
        }
    }
}

struct MessageReader {
    stream: RecvStream,
    buffer: BytesMut,
}

impl MessageReader {
    async fn read_message(&mut self) -> Option<Bytes> {
        loop {
            if let Some([_, length @ ..]) = self.buffer.first_chunk::<PREFIX_LENGTH>() {
                let end = PREFIX_LENGTH + u32::from_be_bytes(*length) as usize;
                if self.buffer.len() >= end {
                    return Some(self.buffer.split_to(end).freeze().slice(PREFIX_LENGTH..));
                }
            }
            let chunk = self.stream.data().await?.ok()?;
            self.stream.flow_control().release_capacity(chunk.len()).ok()?;
            self.buffer.extend_from_slice(&chunk);
        }
    }
}

fn send_message(stream: &mut SendStream<Bytes>, message: &[u8]) -> Option<()> {
    let length = (message.len() as u32).to_be_bytes();
    stream.send_data([&[0][..], &length, message].concat().into(), false).ok()
}

fn build_trailers(grpc_status: &str) -> HeaderMap {
    HeaderMap::from_iter([("grpc-status".parse().unwrap(), grpc_status.parse().unwrap())])
}

fn send_response(
    mut responder: SendResponse<Bytes>,
    message: Option<Vec<u8>>,
    grpc_status: &str,
) -> Option<()> {
    let head = Response::builder().header("content-type", "application/grpc").body(()).unwrap();
    let mut body = responder.send_response(head, false).ok()?;
    if let Some(message) = message {
        send_message(&mut body, &message)?;
    }
    body.send_trailers(build_trailers(grpc_status)).ok()
}
