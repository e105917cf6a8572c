//! Wiring and shutdown.

mod admin;
mod metrics;
mod reload;
mod serve;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use crate::admission::ResourceLimiter;
use crate::config::{AdminSettings, Config};
pub use crate::delivery::tracker::Ack;
use crate::ingress::pull::PullSupervisor;
use crate::ingress::push::ServerSettings;
use crate::message::{Cause, Message, Nack};
use crate::pipeline::Pipeline;
use crate::pipeline::status::RecentEvents;
use crate::pipeline::{ConfigSnapshot, OpenSinkError};
use crate::settings::Environment;
use crate::telemetry::Telemetry;

/// A configuration with its sinks open.
#[derive(Clone)]
pub struct App {
    state: Arc<AppState>,
}

/// What every request shares.
pub(crate) struct AppState {
    pub(crate) server: ServerSettings,
    pub(crate) admin: AdminSettings,
    pub(crate) pipeline: Arc<Pipeline>,
    admin_token: Mutex<Option<String>>,
    pub(crate) started: Timestamp,
    /// Why the last reload failed, if it did.
    pub(crate) reload_error: Mutex<Option<String>>,
    /// Earlier snapshots, which live while requests use them.
    retired: Mutex<Vec<Weak<ConfigSnapshot>>>,
    reload_lock: tokio::sync::Mutex<()>,
    pull_supervisor: PullSupervisor,
    /// The sinks' workers.
    workers: TaskTracker,
}

/// Why the receiver could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// A sink could not be opened.
    #[error("sink \"{name}\": {cause}")]
    Sink {
        /// The sink's name.
        name: String,
        /// What it said.
        cause: Cause,
    },
    /// A port could not be bound.
    #[error("cannot listen on {address}: {error}")]
    Listen {
        /// The address that was asked for.
        address: SocketAddr,
        /// What the system said.
        error: io::Error,
    },
}

impl From<OpenSinkError> for StartError {
    fn from(OpenSinkError { name, cause }: OpenSinkError) -> Self {
        Self::Sink { name, cause }
    }
}

impl App {
    /// Opens the sinks. They run on the current runtime, which outlives the server's own threads.
    pub async fn open(config: Config) -> Result<Self, StartError> {
        Self::open_with(
            config,
            Telemetry::new(&Environment::default()).expect("with no exporter nothing can fail"),
        )
        .await
    }

    pub(crate) async fn open_with(config: Config, telemetry: Telemetry) -> Result<Self, StartError> {
        let server = config.server.clone();
        let admin = config.admin.clone();
        let limiter = ResourceLimiter::new(server.max_requests, server.max_outstanding_bytes);
        let workers = TaskTracker::new();
        let admin_token = Mutex::new(config.admin_token.clone());
        let snapshot =
            ConfigSnapshot::open(config.into_pipeline_settings(), &limiter, &workers, &telemetry, None)
                .await?;
        let state = Arc::new(AppState {
            pipeline: Arc::new(Pipeline::new(
                limiter,
                server.max_remembered_messages,
                RecentEvents::new(admin.tail),
                telemetry,
                snapshot,
            )),
            admin_token,
            server,
            admin,
            started: Timestamp::now(),
            reload_error: Mutex::default(),
            retired: Mutex::default(),
            reload_lock: tokio::sync::Mutex::default(),
            pull_supervisor: PullSupervisor::default(),
            workers,
        });
        metrics::register(&state);
        Ok(Self { state })
    }

    /// Takes a message through the named route as a push would go, with no HTTP and no token.
    pub async fn submit(&self, route: &str, message: Message) -> Result<Ack, Nack> {
        self.state.pipeline.submit(route, message).await
    }

    pub(crate) fn pipeline(&self) -> &Arc<Pipeline> {
        &self.state.pipeline
    }
}
