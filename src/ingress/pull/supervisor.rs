//! The streams of the pull routes. Where a push would be refused, a pulled message waits, and spends no attempt.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::{Disposition, End, Pull, PullError, Pulled, restart_until_stopped};
use crate::gcp::Access;
use crate::message::{Nack, Reason, ResourceName};
use crate::pipeline::{FlowControl, Pipeline};

/// Without a retry policy an unusable message is redelivered at once. The delay also lets later messages of its
/// ordering key arrive, so that they are nacked with it.
const NACK_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct PullSupervisor {
    /// `None` while the receiver is not serving.
    streams: Mutex<Option<BTreeMap<StreamKey, RunningStream>>>,
    tasks: TaskTracker,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StreamKey {
    route: String,
    subscription: ResourceName,
    /// Below `pull.parallelism`.
    index: usize,
}

struct RunningStream {
    stream: Arc<Stream>,
    /// Stops the stream when this leaves the map.
    _stop_guard: DropGuard,
}

#[derive(PartialEq, Eq)]
struct Stream {
    route: String,
    subscription: ResourceName,
    access: Access,
    flow: FlowControl,
}

impl PullSupervisor {
    pub(crate) fn start(&self, pipeline: &Arc<Pipeline>) {
        *self.streams.lock() = Some(BTreeMap::new());
        self.reconcile(pipeline);
    }

    /// Starts and stops streams to match the configuration. One that has not changed goes on.
    pub(crate) fn reconcile(&self, pipeline: &Arc<Pipeline>) {
        let snapshot = pipeline.snapshot();
        let mut streams = self.streams.lock();
        let Some(streams) = streams.as_mut() else { return };
        let mut previous = std::mem::take(streams);
        let pubsub = &snapshot.pubsub;
        for route in snapshot.router.routes().iter().map(|route| &route.settings) {
            let Some(pull) = &route.pull else { continue };
            for subscription in pubsub.pulled_by(route).unwrap_or_default() {
                let route = route.name.clone();
                let access = pubsub.access.clone();
                let stream = Arc::new(Stream { route, subscription, access, flow: pull.flow });
                for index in 0..pull.parallelism {
                    let key = StreamKey {
                        route: stream.route.clone(),
                        subscription: stream.subscription.clone(),
                        index,
                    };
                    let unchanged = previous.remove(&key).filter(|running| running.stream == stream);
                    let running = unchanged.unwrap_or_else(|| {
                        let stop = CancellationToken::new();
                        self.tasks.spawn(Arc::clone(&stream).run(Arc::clone(pipeline), stop.clone()));
                        RunningStream { stream: Arc::clone(&stream), _stop_guard: stop.drop_guard() }
                    });
                    streams.insert(key, running);
                }
            }
        }
    }

    /// No more messages are taken.
    pub(crate) fn stop(&self) {
        *self.streams.lock() = None;
        self.tasks.close();
    }

    /// Returns after [`Self::stop`], once every outstanding message is settled.
    pub(crate) async fn wait_until_drained(&self) {
        self.tasks.wait().await;
    }
}

impl Stream {
    async fn run(self: Arc<Self>, pipeline: Arc<Pipeline>, stop: CancellationToken) {
        let name = self.subscription.to_string();
        let flow = self.flow;
        let pull =
            Pull { access: &self.access, subscription: &self.subscription, flow, limit: None, stop: &stop };
        let handle = |pulled: Pulled| async {
            let stored = pipeline
                .submit_with_retry(&self.route, || pulled.to_message(&name), flow.max_lease, &stop)
                .await;
            if stored.is_err() {
                stop.run_until_cancelled(sleep(NACK_DELAY)).await;
            }
            (pulled, if stored.is_ok() { Disposition::Ack } else { Disposition::Nack })
        };
        let run_stream = || async { pull.run(handle).await.end };
        restart_until_stopped(&stop, run_stream, |result, delay| self.report_end(&pipeline, result, delay))
            .await;
    }

    fn report_end(&self, pipeline: &Pipeline, result: Result<End, PullError>, restart_delay: Duration) {
        let Self { route, subscription, .. } = self;
        let error = match result {
            // The routine renewal after pull.idle_timeout.
            Ok(End::Idle) => return,
            Ok(_) => {
                tracing::info!(
                    event = "pull_stream_closed",
                    route,
                    "Pub/Sub closed the stream of {subscription}; restarting it in {restart_delay:.1?}"
                );
                return;
            }
            Err(error) => error,
        };
        if matches!(error, PullError::Panicked) {
            tracing::error!(
                event = "pull_stream_panicked",
                route,
                "the stream of {subscription} panicked; restarting it in {restart_delay:.1?}"
            );
        }
        let nack =
            Nack::new(Reason::NoStream, "the subscription cannot be read").with_detail(error.to_string());
        if let Some(route) = pipeline.snapshot().router.named(route) {
            pipeline.record_early_nack(route, &nack, Instant::now());
        }
    }
}
