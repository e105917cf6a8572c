//! One streaming pull. Google's client extends leases, batches acks and reconnects; this module decides how many
//! messages are outstanding, in what order they are processed, and which are acked.

mod acks;
mod ordering;
mod outstanding;
mod pulled;
mod restart;
mod supervisor;

use std::pin::pin;
use std::time::Duration;

use futures_util::stream::{self, FuturesUnordered, StreamExt};
use google_cloud_gax::error::rpc::Code;
use google_cloud_pubsub::client::Subscriber;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::gcp::{Access, Admin, AdminError};
use crate::message::ResourceName;
use crate::pipeline::FlowControl;
pub(crate) use acks::AckCounts;
use ordering::Job;
use outstanding::OutstandingMessages;
pub(crate) use pulled::Pulled;
use restart::restart_until_stopped;
pub(crate) use supervisor::PullSupervisor;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How often an idle stream's endpoint is tried.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// For the last acks and nacks.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// How a message is settled. A retained message is nacked when the pull ends, so it is handled only once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Disposition {
    Ack,
    /// Retained unacked. Later messages of its ordering key are processed.
    Retain,
    /// Retained unacked, as are later messages of its ordering key.
    BlockKey,
    /// Nacked at once, with the later messages of its ordering key: Pub/Sub redelivers them all, in order.
    Nack,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Stopped,
    /// It has taken `limit` messages.
    LimitReached,
    Idle,
    /// By the server, with no error.
    Closed,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PullError {
    #[error("cannot reach {endpoint}: {source}")]
    Unreachable { endpoint: String, source: ConnectError },
    #[error(transparent)]
    Refused(AdminError),
    #[error(
        "Pub/Sub did not answer the last acks and nacks within {SHUTDOWN_TIMEOUT:?}, and may deliver acked messages again"
    )]
    ShutdownTimedOut,
    #[error("the stream's task panicked")]
    Panicked,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error(transparent)]
    Tcp(std::io::Error),
    #[error("no credentials: {}", crate::net::chain(.0))]
    Credentials(#[source] google_cloud_gax::error::CredentialsError),
    #[error("{}", crate::net::chain(.0))]
    Client(#[source] google_cloud_gax::client_builder::Error),
    #[error(transparent)]
    Unavailable(AdminError),
    #[error("no answer within {CONNECT_TIMEOUT:?}")]
    TimedOut,
}

pub(crate) struct PullResult {
    pub(crate) end: Result<End, PullError>,
    pub(crate) acks: AckCounts,
}

pub(crate) struct Pull<'a> {
    pub(crate) access: &'a Access,
    pub(crate) subscription: &'a ResourceName,
    pub(crate) flow: FlowControl,
    pub(crate) limit: Option<u64>,
    pub(crate) stop: &'a CancellationToken,
}

impl Pull<'_> {
    /// Passes each message to `handle`, sequentially within an ordering key. Returns only when every received message
    /// is settled, and the acks are sent and, on an exactly-once subscription, confirmed.
    pub(crate) async fn run<F: Future<Output = (Pulled, Disposition)>>(
        &self,
        handle: impl Fn(Pulled) -> F,
    ) -> PullResult {
        let end = match self.stop.run_until_cancelled(self.connect()).await {
            Some(Ok(subscriber)) => return self.read_stream(&subscriber, handle).await,
            Some(Err(error)) => Err(error),
            None => Ok(End::Stopped),
        };
        PullResult { end, acks: AckCounts::default() }
    }

    async fn read_stream<F: Future<Output = (Pulled, Disposition)>>(
        &self,
        subscriber: &Subscriber,
        handle: impl Fn(Pulled) -> F,
    ) -> PullResult {
        let flow = self.flow;
        let stream = subscriber
            .subscribe(self.subscription)
            .set_max_outstanding_messages(
                flow.max_messages.saturating_add(flow.max_retained).try_into().unwrap_or(0_i64),
            )
            .set_max_outstanding_bytes(if flow.max_retained > 0 {
                0
            } else {
                flow.max_bytes.try_into().unwrap_or(0_i64)
            })
            .set_max_lease(flow.max_lease)
            .set_max_lease_extension(flow.lease)
            .build();
        let shutdown_token = stream.shutdown_token();
        // As a stream, a read that loses a `select!` is not begun again.
        let mut incoming =
            Box::pin(stream::unfold(stream, async |mut stream| Some((stream.next().await?, stream))));
        let start = |Job { pulled, handler }| {
            let work = handle(pulled);
            async { (work.await, handler) }
        };
        let mut outstanding = OutstandingMessages::new(self.subscription);
        let mut running = FuturesUnordered::new();
        let mut received_count = 0;
        let mut end = None;
        let mut idle = pin!(sleep(flow.idle_timeout));
        let mut stopped = pin!(self.stop.cancelled());
        let mut probe_timer = pin!(sleep(PROBE_INTERVAL));
        let end = loop {
            if let Some(end) = end.take_if(|_| running.is_empty()) {
                break end;
            }
            let has_capacity = outstanding.has_capacity(&flow);
            tokio::select! {
                biased;
                Some(()) = outstanding.acks.wait_for_confirmation() => idle.as_mut().reset(Instant::now() + flow.idle_timeout),
                Some(((pulled, disposition), handler)) = running.next() => {
                    running.extend(outstanding.settle(Job { pulled, handler }, disposition, self.stop.is_cancelled()).map(start));
                    if running.is_empty() {
                        idle.as_mut().reset(Instant::now() + flow.idle_timeout);
                    }
                }
                () = &mut stopped, if end.is_none() => end = Some(Ok(End::Stopped)),
                next = incoming.next(), if end.is_none() && has_capacity => match next {
                    Some(Ok((message, handler))) if outstanding.is_retained(&message.message_id) => outstanding.retain_redelivery(handler),
                    Some(Ok((message, handler))) => {
                        let pulled = Pulled::new(message, handler.delivery_attempt());
                        running.extend(outstanding.add(Job { pulled, handler }).map(start));
                        received_count += 1;
                        end = (Some(received_count) == self.limit).then_some(Ok(End::LimitReached));
                    }
                    Some(Err(error)) => {
                        let error = AdminError::new(&error, "pubsub.subscriptions.consume", self.subscription);
                        end = Some(Err(PullError::Refused(error)));
                    }
                    None => end = Some(Ok(End::Closed)),
                },
                () = &mut idle, if end.is_none() && running.is_empty() => end = Some(self.confirm_idle().await),
                () = &mut probe_timer, if end.is_none() && running.is_empty() => {
                    end = self.stop.run_until_cancelled(self.probe_endpoint()).await.and_then(Result::err).map(Err);
                    probe_timer.as_mut().reset(Instant::now() + PROBE_INTERVAL);
                }
            }
        };
        // Before the nacks, or Pub/Sub could redeliver those messages to this stream, which nobody reads, and hold
        // them for a whole lease. The client keeps managing leases while any handler or pending ack exists.
        drop(incoming);
        let acks = outstanding.finish().await;
        let has_timed_out = timeout(SHUTDOWN_TIMEOUT, shutdown_token.shutdown()).await.is_err();
        let may_have_lost_acks = has_timed_out && acks.acked_count > 0 && end.is_ok();
        PullResult { end: if may_have_lost_acks { Err(PullError::ShutdownTimedOut) } else { end }, acks }
    }

    async fn connect(&self) -> Result<Subscriber, PullError> {
        self.probe_endpoint().await?;
        let builder = Subscriber::builder().with_endpoint(self.access.endpoint());
        let built = builder.with_credentials(self.access.credentials()).build().await;
        built.map_err(|error| self.unreachable(ConnectError::Client(error)))
    }

    /// The client retries a connection or a token indefinitely and reports nothing, so both are probed here.
    async fn probe_endpoint(&self) -> Result<(), PullError> {
        let url = self.access.url();
        let address =
            format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(443));
        self.with_connect_timeout(async {
            TcpStream::connect(address).await.map_err(ConnectError::Tcp)?;
            let token = self.access.credentials().headers(http::Extensions::new()).await;
            token.map(drop).map_err(ConnectError::Credentials)
        })
        .await
    }

    /// An idle stream means an empty subscription only if Pub/Sub is reachable. An error response shows that it is.
    async fn confirm_idle(&self) -> Result<End, PullError> {
        let request = self.with_connect_timeout(async {
            match async { Admin::connect(self.access).await?.find(self.subscription).await }.await {
                Err(error) if error.code == Code::Unavailable => Err(ConnectError::Unavailable(error)),
                _ => Ok(End::Idle),
            }
        });
        self.stop.run_until_cancelled(request).await.unwrap_or(Ok(End::Stopped))
    }

    async fn with_connect_timeout<T>(
        &self,
        request: impl Future<Output = Result<T, ConnectError>>,
    ) -> Result<T, PullError> {
        timeout(CONNECT_TIMEOUT, request)
            .await
            .unwrap_or(Err(ConnectError::TimedOut))
            .map_err(|error| self.unreachable(error))
    }

    fn unreachable(&self, source: ConnectError) -> PullError {
        PullError::Unreachable { endpoint: self.access.endpoint().into(), source }
    }
}
