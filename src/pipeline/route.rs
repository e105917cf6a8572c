//! A route, joined to its opened sinks.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::status::RouteStatus;
use super::{RouteSettings, SchemaResolver};
use crate::admission::RouteQuota;
use crate::delivery::SinkHandle;
use crate::message::Message;
use crate::telemetry::RouteInstruments;

/// A queue wait above this fraction of the ack deadline causes periodic early nacks.
const EARLY_NACK_FRACTION: f64 = 0.3;
const EARLY_NACK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Route {
    pub(crate) settings: RouteSettings,
    pub(crate) sinks: Vec<Arc<SinkHandle>>,
    pub(crate) quarantine: Option<Arc<SinkHandle>>,
    /// Present if the route fetches schema revisions.
    pub(crate) schema_resolver: Option<SchemaResolver>,
    pub(crate) status: Arc<RouteStatus>,
    pub(crate) instruments: RouteInstruments,
    pub(crate) quota: RouteQuota,
    pub(crate) last_early_nack: Mutex<Option<Instant>>,
}

impl Route {
    pub(crate) fn name(&self) -> &str {
        &self.settings.name
    }

    /// The ack deadline, less a margin for the network round trip.
    pub(crate) fn request_timeout(&self) -> Duration {
        let deadline = self.settings.ack_deadline;
        deadline - (deadline / 10).clamp(Duration::from_millis(300), Duration::from_secs(3))
    }

    /// Whether to refuse a message that could still be stored, to keep Pub/Sub's window from overshooting.
    ///
    /// The window grows with every ack. Left alone it outgrows the deadline, and the burst of nacks that
    /// follows pauses the subscription for a minute. One nack a second shrinks it at the cost of half a second.
    pub(super) fn should_nack_early(&self, message: &Message, wait: Duration, now: Instant) -> bool {
        if wait <= self.settings.ack_deadline.mul_f64(EARLY_NACK_FRACTION)
            || self.settings.pull.is_some()
            || message.delivery_attempt.is_some_and(|attempt| attempt > 1)
        {
            return false;
        }
        let mut last = self.last_early_nack.lock();
        let is_due = last.is_none_or(|last| now - last >= EARLY_NACK_INTERVAL);
        if is_due {
            *last = Some(now);
        }
        is_due
    }
}
