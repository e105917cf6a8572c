//! The actix-web server and its limits.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use actix_http::error::DispatchError;
use actix_http::{HttpService, Request};
use actix_server::GracefulShutdownSignal;
use actix_service::ServiceFactoryExt;
use actix_web::HttpResponse;
use actix_web::body::BoxBody;
use actix_web::dev::{Server, Service, ServiceFactory, fn_service};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use super::{READ_AHEAD, ServerSettings, connection, handler, tls};
use crate::delivery::tracker::run_waker_dispatcher;
use crate::pipeline::Pipeline;

/// Google's load balancer keeps connections for 600 s, and the side that closes first loses a request.
const KEEP_ALIVE: Duration = Duration::from_secs(620);
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may take to close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// Pub/Sub can open 3,000 connections at once.
const BACKLOG: u32 = 4096;
const MIN_CONNECTION_LIMIT: usize = 25_000;
/// Cloud Run uses 100.
const STREAMS_PER_CONNECTION: u32 = 256;
/// An unwrapped push can have 128,000 bytes of attributes.
const MAX_HEADER_LIST_BYTES: u32 = 192 << 10;

pub(crate) struct Listening {
    pub(crate) address: SocketAddr,
    pub(crate) server: Server,
}

/// Binds the port. The server runs while its future is polled, and drains for up to `drain` after `stop`.
pub(crate) fn listen(
    pipeline: &Arc<Pipeline>,
    settings: &ServerSettings,
    stop: impl Future<Output = ()> + Send + 'static,
    drain: Duration,
) -> io::Result<Listening> {
    let max_body = settings.max_body;
    let workers = std::thread::available_parallelism().map_or(1, usize::from);
    let builder = Server::build()
        .workers(workers)
        .max_concurrent_connections(
            MIN_CONNECTION_LIMIT.max(settings.max_requests.saturating_mul(2)).div_ceil(workers),
        )
        .shutdown_signal(stop)
        .shutdown_timeout(drain.as_secs());
    let tls = settings.tls.as_ref().map(tls::server_config).transpose()?;
    let listener = bind(settings.listen)?;
    let address = listener.local_addr()?;
    let pipeline = Arc::clone(pipeline);
    let shutdown = builder.graceful_shutdown_signal();
    let builder = match tls {
        Some(tls) => builder
            .listen("push", listener, move || http(&pipeline, max_body, &shutdown).rustls_0_23(tls.clone())),
        None => builder.listen("push", listener, move || {
            let accept = async |stream: TcpStream| {
                let accepted = timeout(HEAD_TIMEOUT, connection::accept(stream)).await;
                let (connection, protocol) = accepted.map_err(|_| DispatchError::SlowRequestTimeout)??;
                Ok((connection, protocol, None))
            };
            fn_service(accept).and_then(http(&pipeline, max_body, &shutdown))
        }),
    };
    Ok(Listening { address, server: builder?.run() })
}

fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}

/// One thread's service. It is bare: an `App` would route each request, and keep its head until it is answered.
fn http<T>(
    pipeline: &Arc<Pipeline>,
    max_body: usize,
    shutdown: &GracefulShutdownSignal,
) -> HttpService<
    T,
    impl ServiceFactory<
        Request,
        Config = (),
        Response = HttpResponse,
        Error = !,
        InitError = (),
        Future: 'static,
        Service: Service<Request, Future: 'static> + 'static,
    > + use<T>,
    BoxBody,
> {
    actix_web::rt::spawn(run_waker_dispatcher());
    let pipeline = Arc::clone(pipeline);
    let shutdown = shutdown.clone();
    HttpService::build()
        .graceful_shutdown_signal(move || {
            let shutdown = shutdown.clone();
            async move { shutdown.notified().await }
        })
        .tcp_nodelay(true)
        .keep_alive(KEEP_ALIVE)
        .client_request_timeout(HEAD_TIMEOUT)
        .client_disconnect_timeout(CLOSE_TIMEOUT)
        // A sender that has hung up has counted a nack, so its write must not start.
        .h1_allow_half_closed(false)
        .h2_max_concurrent_streams(STREAMS_PER_CONNECTION)
        .h2_max_header_list_size(MAX_HEADER_LIST_BYTES)
        .h2_initial_window_size(READ_AHEAD as u32)
        // The sum of all streams' windows, or streams that wait for memory would starve those that have it.
        .h2_initial_connection_window_size(READ_AHEAD as u32 * STREAMS_PER_CONNECTION)
        // Boxed, or HTTP/2 would copy it several times on the way to its task.
        .finish(fn_service(move |request| {
            Box::pin(handler::handle(Arc::clone(&pipeline), max_body, request))
        }))
}
