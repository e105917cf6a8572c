//! Serving, and the steps of a shutdown.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{App, AppState, StartError};
use crate::delivery::SinkHandle;
use crate::ingress::push::{self, Listening};

/// Cloud Run kills an instance 10 s after SIGTERM. What is not stored by now gets a 503.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(5500);
/// Connections that are still open by now are cut.
const CONNECTION_DRAIN_TIMEOUT: Duration = Duration::from_secs(6);
const SERVER_EXIT_TIMEOUT: Duration = Duration::from_millis(1700);
const WORKER_EXIT_TIMEOUT: Duration = Duration::from_millis(200);

/// A receiver that has its port.
pub(crate) struct Server {
    state: Arc<AppState>,
    push: Listening,
    admin: Option<Listening>,
    stop_listening: CancellationToken,
}

impl App {
    /// Ends the sinks of a command that does not serve.
    pub(crate) async fn close(&self) {
        self.state.for_each_sink(SinkHandle::abort);
        self.state.join_workers().await;
    }

    /// Binds the push port and the admin port.
    pub(crate) fn listen(&self) -> Result<Server, StartError> {
        let stop_listening = CancellationToken::new();
        let push = push::listen(
            &self.state.pipeline,
            &self.state.server,
            stop_listening.clone().cancelled_owned(),
            CONNECTION_DRAIN_TIMEOUT,
        )
        .map_err(|error| StartError::Listen { address: self.state.server.listen, error })?;
        let address = self.state.admin.listen;
        let admin = match super::admin::listen(&self.state) {
            Err(error) if self.state.admin.is_required => return Err(StartError::Listen { address, error }),
            admin => admin
                .inspect_err(|error| {
                    tracing::warn!(
                        event = "admin_port_unavailable",
                        "cannot listen on {address}: {error}; continuing with no admin port. Set admin.listen"
                    )
                })
                .ok(),
        };
        Ok(Server { state: Arc::clone(&self.state), push, admin, stop_listening })
    }
}

impl Server {
    /// The push port's address.
    pub(crate) fn address(&self) -> SocketAddr {
        self.push.address
    }

    /// The admin port's address, unless the default one was taken.
    pub(crate) fn admin_address(&self) -> Option<SocketAddr> {
        self.admin.as_ref().map(|admin| admin.address)
    }

    /// Serves until `stop`, and then drains.
    pub(crate) async fn run(self, stop: impl Future<Output = ()>) -> io::Result<()> {
        let Self { state, push, admin, stop_listening } = self;
        let admin = admin.map(|admin| {
            let handle = admin.server.handle();
            tokio::spawn(admin.server);
            handle
        });
        state.pull_supervisor.start(&state.pipeline);
        let mut server = pin!(async {
            tokio::try_join!(push.server, state.pull_supervisor.wait_until_drained().map(Ok)).map(drop)
        });
        let shutdown = async {
            stop.await;
            tracing::info!(event = "shutdown_started", "shutting down");
            // The balancer must see this before the port closes, or what it sends meanwhile is nacked.
            state.pipeline.fail_readiness();
            state.pull_supervisor.stop();
            sleep(state.server.shutdown_delay).await;
            state.for_each_sink(SinkHandle::flush);
            stop_listening.cancel();
            sleep(DRAIN_TIMEOUT).await;
        };
        let ended = tokio::select! {
            ended = &mut server => Some(ended),
            () = shutdown => None,
        };
        state.pipeline.limiter.close();
        state.for_each_sink(SinkHandle::abort);
        let result = match ended {
            Some(result) => result,
            // Pub/Sub may not be answering the last acks.
            None => timeout(SERVER_EXIT_TIMEOUT, server).await.unwrap_or(Ok(())),
        };
        tokio::join!(state.join_workers(), state.pipeline.telemetry.flush());
        if let Some(handle) = admin {
            // The stop is sent by the call. Nobody needs to wait for it.
            drop(handle.stop(false));
        }
        result
    }
}

impl AppState {
    /// Waits for each sink's flush. The sinks must have been aborted.
    async fn join_workers(&self) {
        self.workers.close();
        let _ = timeout(WORKER_EXIT_TIMEOUT, self.workers.wait()).await;
    }

    fn for_each_sink(&self, action: fn(&SinkHandle)) {
        let retired: Vec<_> = self.retired.lock().iter().filter_map(Weak::upgrade).collect();
        for snapshot in retired.into_iter().chain([self.pipeline.snapshot()]) {
            snapshot.sinks.values().for_each(|sink| action(sink));
        }
    }
}
